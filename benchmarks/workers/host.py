"""Runs jobs over the dry run's CUDA, with the package of the first tree on the path.

Its argument is that tree's folder of bundles. It must work in earlier trees too, so it calls only
the package's public names. A request either prepares the folder, or names a job to time.
"""

import inspect
import json
import os
import shutil
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import engram_deploy as ed
from tests.null_cuda import library

FOLDER = Path(sys.argv[1])
SM = 90


def export(checkpoint: str) -> None:
    from benchmarks.encoder_model import encoder, example, tokenizer

    options = {"precision": "fp16", "verify": False}
    ed.export(checkpoint, FOLDER / "causal", **options)
    ed.export_module(encoder(), example(), FOLDER / "masked", tokenizer=tokenizer(), **options)


def build_stubs() -> dict[str, str]:
    """Returns the environment of a process that is to run on them."""
    shutil.rmtree(stubs := FOLDER / "stubs", ignore_errors=True)
    stubs.mkdir()
    library.build(stubs)
    return library.environment(stubs, SM)


@cache
def load(name: str) -> ed.Model:
    """The stubs compute nothing, so they would fail the self-check of a tree that has one."""
    checks = "self_check" in inspect.signature(ed.load).parameters
    return ed.load(FOLDER / name, "cuda", **{"self_check": False} if checks else {})


def measure(model: str, job: str, arguments: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    loaded = load(model)
    gpu.log()
    start = time.process_time()
    if job == "generate":
        loaded.generate(*arguments, **options)
    else:
        list(getattr(ed, job)(loaded, *arguments, **options))
    seconds = time.process_time() - start
    calls = Counter(line.partition(" ")[0] for line in gpu.log())
    if gpu.faults:
        sys.exit(f"CUDA would refuse this {job}: {gpu.faults[0]}")
    return {
        "seconds": seconds,
        "allocations": calls["allocate"] + calls["pin"],
        "captures": calls["capture"],
        "waits": calls["wait"],
        "launches": sum(calls[kind] for kind in library.LAUNCHES),
    }


if not Path(ed.__file__).is_relative_to(Path.cwd()):
    sys.exit(f"The package came from {ed.__file__}, and not from the tree in {Path.cwd()}.")
gpu = library.NullCuda() if "NULL_CUDA_SM" in os.environ else None
for request in map(json.loads, sys.stdin):
    print(json.dumps(globals()[request.pop("call")](**request)), flush=True)
