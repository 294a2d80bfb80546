"""Proof that a bundle equals its source, with Polygraphy."""

from engram_deploy.parity.report import Report
from engram_deploy.parity.verification import verify

__all__ = ["Report", "verify"]
