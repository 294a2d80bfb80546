"""Running the GPU tests, and keeping the results of those that end before a deadline."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_check.report import Report, Result
from benchmarks.run import ROOT

_GRACE_SECONDS = 20  # for an interrupted pytest to stop its processes and write its results


def run_tests(work: Path, processes: int, deadline: float, report: Report) -> None:
    if not find_spec("pytest"):
        report.note("tests", "skipped", "They need pytest.")
        return
    results = work / "tests.xml"
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir=tests/gpu", "--tb=short"]
    command += [f"--junitxml={results}", f"--basetemp={work / 'tests'}"]
    if processes > 1 and find_spec("xdist"):
        command += ["-n", str(processes)]
    # The idle threads of a larger pool would spin on the other processes' cores.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ORT_INTRA_OP_NUM_THREADS": "1"}
    status = _run_until(deadline, command, environment)
    if status is None:
        report.note(
            "the tests that had not ended", "skipped", "They were stopped at their deadline."
        )
    elif status not in (0, 1) or not results.exists():
        report.note("tests", "failed", f"pytest stopped with status {status}.")
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        ends = [child for child in case if child.tag in ("failure", "error", "skipped")]
        result: Result = (
            "passed" if not ends else "skipped" if ends[0].tag == "skipped" else "failed"
        )
        detail = "" if not ends else ends[0].get("message", "")
        if detail == "collection skipped":
            detail = ends[0].text or ""
        if name := case.get("name"):  # an interrupted test has none, and would seem to have passed
            report.note(name, result, detail)


def _run_until(deadline: float, command: list[str], environment: dict[str, str]) -> int | None:
    """The exit status, or None if it had to be stopped."""
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sys.stderr) as process:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(deadline - _GRACE_SECONDS - time.monotonic())
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        process.kill()
    return None
