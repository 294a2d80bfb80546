"""Choosing a backend. One that is asked for by name is used or refused, never swapped."""

from typing import get_args

from engram_deploy.bundle import Bundle
from engram_deploy.errors import BackendError
from engram_deploy.options import BackendName
from engram_deploy.runtimes.backend import Backend
from engram_deploy.runtimes.cpu import CpuBackend
from engram_deploy.terminal import note


def open_backend(bundle: Bundle, name: BackendName, threads: int | None) -> Backend:
    if name not in ("auto", "cpu"):
        raise BackendError(f"Unknown backend {name!r}. Choose from {get_args(BackendName)}.")
    if name == "auto":
        note("Backend: cpu")
    return CpuBackend(bundle, threads)
