"""One side of one model, in a process of its own, so that a crash or a hang loses nothing else.

Each JSON line names a method of `Side` and its arguments. The answer has a "value", an "error", or
the reason why it was "skipped".
"""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from filelock import FileLock

from benchmarks import encoder_model, scripts
from benchmarks.gpu_check.agreement import token_error, value_error
from benchmarks.gpu_check.kernels import profiled
from benchmarks.gpu_check.ours import Ours
from benchmarks.gpu_check.plan import BASELINES, COMPILED, subjects
from benchmarks.gpu_check.pytorch import Baseline
from benchmarks.models import large_checkpoint
from engram_deploy.options import BackendName

_WARM_UP_RUNS = 2  # a step may be captured only when its shape comes again


class Side:
    def __init__(self, work: str, model: str, name: str, device: str) -> None:
        self._subject, self._name, self._device = subjects(device == "cpu")[model], name, device
        self._shared = Path(work, model)
        self._own = self._shared / name
        self._own.mkdir(parents=True)
        self._runs: dict[int, Callable[[], Any]] = {}
        self._runner: Ours | Baseline

    def open(self) -> None:
        subject, name = self._subject, self._name
        source = self._checkpoint() if subject.decoder else encoder_model.encoder(**subject.encoder)
        if name in BASELINES:
            module = scripts.load(source) if subject.decoder else source
            self._runner = Baseline(subject, module, self._device, name == COMPILED)
        else:
            self._runner = Ours(subject, source, cast(BackendName, name), self._own / "bundle")

    def warm_up(self, row: int) -> None:
        self._runs[row] = self._runner.prepare(self._subject.rows[row], self._own)
        for _ in range(_WARM_UP_RUNS):
            self._runs[row]()

    def time(self, row: int) -> float:
        """It keeps the results, so that those compared are those of a timed run."""
        start = time.perf_counter()
        results = self._runs[row]()
        seconds = time.perf_counter() - start
        array = results.numpy() if torch.is_tensor(results) else np.array(results)
        np.save(self._own / "results.npy", array)
        return seconds

    def compare(self, row: int, side: str) -> float:
        """The eager side judges another's last results."""
        assert isinstance(self._runner, Baseline)
        found, own = (np.load(self._shared / name / "results.npy") for name in (side, self._name))
        if (planned := self._subject.rows[row]).job == "generate":
            return token_error(found, planned, self._runner.module)
        return value_error(found, own)

    def profile(self, row: int) -> dict[str, Any]:
        return profiled(self._runs[row], self._device, self._own / "trace.json")

    def _checkpoint(self) -> Any:
        """The first side to need it writes it."""
        assert self._subject.decoder
        folder = self._shared / "checkpoint"
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                large_checkpoint(folder.with_suffix(".new"), self._subject.decoder).rename(folder)
        return folder


def main() -> None:
    # Libraries print, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    side = Side(*sys.argv[1:])
    for request in map(json.loads, sys.stdin):
        try:
            answer = {"value": getattr(side, request.pop("call"))(**request)}
        except ModuleNotFoundError as error:
            answer = {"skipped": str(error)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
