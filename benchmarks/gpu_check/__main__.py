"""Runs the GPU tests, times each job beside PyTorch, and writes a report in Markdown.

Each part needs only its own library. The run fails if anything failed, or if nothing ran.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import psutil

from benchmarks.gpu_check.plan import BASELINES, Row, Subject, subjects
from benchmarks.gpu_check.race import race
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.sides import Side
from benchmarks.gpu_check.suite import run_tests
from engram_deploy.runtimes.backends.device import gpu_problem
from engram_deploy.runtimes.doctor import Diagnosis, diagnose

_TESTS = "tests"
# Shares of the time, by which preparing starts nothing more, preparing ends, and timing ends.
_LAST_START, _PREPARED, _TIMED = 0.5, 0.6, 0.95


def main(arguments: list[str] | None = None) -> int:
    start, given = time.monotonic(), _options(arguments)
    diagnosis = diagnose()
    report = Report(given.report, diagnosis, given.rehearse, given.rounds)
    soft, hard, end = (start + 60 * given.minutes * s for s in (_LAST_START, _PREPARED, _TIMED))
    chosen = {name: s for name, s in subjects(given.rehearse).items() if name in given.parts}
    names = list(_usable(given, diagnosis, report)) if chosen else []
    device, processes = "cpu" if given.rehearse else "cuda", max(2, _cores() // 2)
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        sides = [Side(model, name, report) for model in chosen for name in names]
        for side in sides:
            stack.callback(side.close)
        rows = {model: _rows(model, subject, report) for model, subject in chosen.items()}
        # Exports, builds, compilation and the tests share the cores. Nothing runs during timing.
        pool, tasks = ThreadPoolExecutor(processes + (_TESTS in given.parts)), []
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # for Ctrl-C
        if _TESTS in given.parts:
            tasks.append(pool.submit(run_tests, work, processes, hard, report))
        tasks += [pool.submit(s.prepare, rows[s.model], work, device, soft, hard) for s in sides]
        for error in filter(None, (task.exception() for task in tasks)):  # it waits for each
            report.note("the check itself", "failed", repr(error))
        for model, subject in chosen.items():
            own = [side for side in sides if side.model == model]
            race(subject, own, given.rounds, end, report)
            for side in own:
                side.close()
    report.finish()
    print(f"{report.verdict} The report is in {given.report}.")
    return int(not report.passed)


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parts = [_TESTS, *subjects(rehearsal=False)]
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--report", type=Path, default=Path("out/gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10, help="what does not fit is skipped")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=["cuda", "tensorrt", "compiled"],
        help="leave out a backend, or compiled PyTorch",
    )
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models")
    given = parser.parse_args(arguments)
    known = [_TESTS, *subjects(given.rehearse)]
    if unknown := set(given.parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}; use {', '.join(known)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    given.parts = given.parts or known
    return given


def _usable(given: argparse.Namespace, diagnosis: Diagnosis, report: Report) -> Iterator[str]:
    """The sides that can run here. The report says why the others cannot."""
    if not given.rehearse and (problem := gpu_problem()):
        report.note("the benchmarks", "skipped", problem)
        return
    problems = {name: health.problem for name, health in diagnosis.backends.items()}
    if not given.rehearse:
        import torch

        if not torch.cuda.is_available():
            problems |= dict.fromkeys(BASELINES, "This PyTorch has no CUDA.")
    problems |= dict.fromkeys(given.without, "It was left out with --without.")
    for name in (*(["cpu"] if given.rehearse else ["cuda", "tensorrt"]), *BASELINES):
        if problem := problems.get(name):
            report.note(name, "skipped", problem)
        else:
            yield name


def _rows(model: str, subject: Subject, report: Report) -> dict[int, Row]:
    rows = {}
    for index, row in enumerate(subject.rows):
        if row.job == "variants" and not find_spec("pysam"):
            report.note(f"{model}: {row}", "skipped", "It needs pysam.")
        else:
            rows[index] = row
    return rows


def _cores() -> int:
    return len(psutil.Process().cpu_affinity())


if __name__ == "__main__":
    sys.exit(main())
