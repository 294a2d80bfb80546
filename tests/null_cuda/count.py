"""Counts what bundles ask of CUDA: `python -m tests.null_cuda.count BUNDLE...` prints JSON."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import engram_deploy as ed
from engram_deploy.bundle.tails import RUN_STEPS
from tests.null_cuda import library


def decode_step(gpu, bundle, rows):
    """The launches, copies and memsets of the step for the 501st token."""
    with ed.load(bundle, "cuda", self_check=False) as model, model.batch(rows, 512) as batch:
        batch.feed([[1] * 499] * rows)
        for _ in range(2):
            batch.feed([[1]] * rows)
        return gpu.last_step()


def repeated_generate(gpu, model, **options):
    """The log of a second and a third call, of which one is from another thread."""

    def generate():
        model.generate([[1] * 20, [2, 1, 3], [3, 2]], 40, stop_ids=[], **options)

    generate()
    gpu.log()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generate).result()
    generate()
    return gpu.log()


def acquisitions(lines):
    return [line for line in lines if line.startswith(("allocate", "pin", "capture"))]


def count(gpu, bundle):
    with ed.load(bundle, "cuda", self_check=False) as model:
        model.generate([[1, 2]], 1 + RUN_STEPS, stop_ids=[])
        token_bytes = library.moved(gpu.log(), "download")[-1] // RUN_STEPS
        acquired = len(acquisitions(repeated_generate(gpu, model)))
    return [len(decode_step(gpu, bundle, 1)), token_bytes, acquired]


if __name__ == "__main__" and "NULL_CUDA_SM" in os.environ:
    cuda = library.NullCuda()
    print(json.dumps([count(cuda, bundle) for bundle in sys.argv[1:]]))
    sys.exit("\n".join(cuda.faults) or 0)
elif __name__ == "__main__":  # the loader reads its path only when a process starts
    with tempfile.TemporaryDirectory() as folder:
        library.build(Path(folder))
        sys.exit(subprocess.run(sys.orig_argv, env=library.environment(folder, 80)).returncode)
