"""Passes over whole rows of any lengths, which the jobs and the server share.

Each row gets just what it would get alone, and only its result comes back from the device.
"""

from engram_deploy.runtimes.batching.results import LogProbabilities, Mean, Output, Row

__all__ = ["LogProbabilities", "Mean", "Output", "Row"]
