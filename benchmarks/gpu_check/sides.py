"""Asking a side's process for work, within a deadline, and reporting whatever goes wrong."""

import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.plan import Row
from benchmarks.gpu_check.report import NO_TIME, Report
from benchmarks.run import ROOT, Worker

_THREADS = 2  # many sides prepare at once


class Side:
    """Deadlines are times of `time.monotonic`."""

    def __init__(self, model: str, name: str, report: Report) -> None:
        self.model, self.name, self._report = model, name, report
        self.ready: set[int] = set()  # the rows that can be timed
        self._worker: Worker | None = None

    def prepare(
        self, rows: dict[int, Row], work: Path, device: str, soft: float, hard: float
    ) -> None:
        """It starts nothing after `soft`, so that the rows that are ready survive `hard`."""
        if time.monotonic() > soft:
            self._report.note(f"{self.model}, {self.name}", "skipped", NO_TIME)
            return
        self._worker = Worker(
            Path(sys.executable),
            "benchmarks.gpu_check.worker",
            *(work, self.model, self.name, device),
            cwd=ROOT,
            env={"OMP_NUM_THREADS": str(_THREADS)} | dict(os.environ),
        )
        if self.ask("", hard, call="open") is None:
            self.close()
        for index, row in rows.items() if self._worker else ():
            if time.monotonic() > soft:
                self._report.note(f"{self.model}, {self.name}: {row}", "skipped", NO_TIME)
            elif self.ask(str(row), hard, call="warm_up", row=index) is not None:
                self.ready.add(index)

    def ask(self, what: str, deadline: float, **request: Any) -> dict[str, Any] | None:
        """The answer, with its "value". If there is none, the report says why."""
        answer = self._answer(deadline, request)
        if "value" in answer:
            return answer
        label = f"{self.model}, {self.name}{': ' * bool(what)}{what}"
        if "error" in answer:
            self._report.note(label, "failed", answer["error"])
        else:
            self._report.note(label, "skipped", answer["skipped"])
        return None

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with worker:
                worker.kill()

    def _answer(self, deadline: float, request: dict[str, Any]) -> dict[str, Any]:
        if time.monotonic() >= deadline:
            return {"skipped": NO_TIME}
        if not (worker := self._worker):
            return {"skipped": "Its process had been stopped, or had crashed."}
        timer = threading.Timer(deadline - time.monotonic(), worker.kill)
        timer.start()
        try:
            return worker.ask(**request)
        except (RuntimeError, OSError):
            self.close()
            if time.monotonic() >= deadline:
                return {"skipped": "It was stopped at its deadline."}
            return {"error": "Its process crashed, or was killed for lack of memory."}
        finally:
            timer.cancel()
