"""The CPU, driven as a GPU is: with the bundle's tails, padded rows and buckets of shapes.

This checks the graphs and our own code. It says nothing of a GPU's arithmetic.
"""

from dataclasses import replace

from engram_deploy.bundle import Bundle
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.backends.cpu import CpuBackend


def like_a_gpu(path, **limits):
    backend = CpuBackend(bundle := Bundle.open(path), threads=1)
    backend.open_tails(bundle)
    backend.limits = replace(backend.limits, queues=True, **limits)
    return Model(bundle, backend, "It stands in for a GPU.")
