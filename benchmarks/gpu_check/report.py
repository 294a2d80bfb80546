"""The report, in Markdown. It is written anew after each result, so a run that dies leaves one."""

import shutil
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from benchmarks.gpu_check.plan import BASELINES, TOP_P, Row
from benchmarks.run import markdown_table
from engram_deploy.bench.timing import Rate
from engram_deploy.runtimes.doctor import Diagnosis

Result = Literal["passed", "failed", "skipped"]
NO_TIME = "There was no time left."
TOLERANCE = 0.25  # for the measures in `agreement`
_NAMED, _DETAIL_LETTERS, _KERNEL_LETTERS = 3, 300, 70
_REHEARSAL = (
    "**This is a rehearsal on the CPU, with tiny models and no CUDA graphs. It shows that the "
    "check runs, and says nothing about any GPU.**"
)
_METHOD = (
    "Every side runs in fp16 with random weights, from files or prompts to results on the host. "
    "The sides take turns, and a figure is the median of {rounds} rounds, with the range in "
    "brackets. Compiled PyTorch is `torch.compile` with fixed shapes, replayed as CUDA graphs. "
    f"Sampling is at temperature 1 and top-p {TOP_P}."
)
_LEGEND = (
    '"Off by" is the largest difference from eager PyTorch, over the standard deviation of its '
    "results. For `generate`, it is how far a token's logit, in the uncached model, falls below "
    f"the lowest that could be chosen. Above {TOLERANCE}, a row fails. "
    '"GPU busy" is the time in kernels and copies in one profiled run, over the median time of a '
    "run."
)


@dataclass
class Measurement:
    model: str
    title: str
    row: Row
    side: str
    rate: Rate
    error: float | None = None
    profile: dict[str, Any] | None = None  # as `kernels.summary` gives it

    @property
    def agrees(self) -> bool:
        return self.error is not None and self.error <= TOLERANCE  # a NaN does not


class Report:
    """Any thread may add to it."""

    def __init__(self, path: Path, diagnosis: Diagnosis, rehearsal: bool, rounds: int) -> None:
        self._path, self._start, self._lock = path, time.monotonic(), threading.RLock()
        self._preface = [_REHEARSAL] * rehearsal + [_machine(diagnosis)]
        self._method = _METHOD.format(rounds=rounds)
        self._outcomes: list[tuple[str, Result, str]] = []
        self._measurements: list[Measurement] = []
        self._finished = False
        path.parent.mkdir(parents=True, exist_ok=True)
        self.write()

    @property
    def passed(self) -> bool:
        results = {result for _, result, _ in self._outcomes}
        return "passed" in results and "failed" not in results

    @property
    def verdict(self) -> str:
        counts = Counter(result for _, result, _ in self._outcomes)
        word = "Passed" if self.passed else "FAILED" if counts["failed"] else "FAILED: nothing ran"
        summary = (
            f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
        )
        seconds = time.monotonic() - self._start
        return f"{word if self._finished else 'Unfinished'}. {summary}, in {seconds:.0f} s."

    def note(self, what: str, result: Result, detail: str) -> None:
        with self._lock:
            self._outcomes.append((what, result, _cell(detail, _DETAIL_LETTERS)))
            self.write()

    def add(self, measurement: Measurement) -> None:
        """Only our own agreement counts as a pass, or a run with none of our backends could."""
        label = f"{measurement.model}, {measurement.side}: {measurement.row}"
        if measurement.error is None:
            self.note(label, "skipped", "It was timed, but not compared with eager PyTorch.")
        elif not measurement.agrees:
            self.note(label, "failed", f"Its results are off by {measurement.error:.2g}.")
        elif measurement.side not in BASELINES:
            self.note(label, "passed", "")
        _, unit = measurement.row.amount
        print(f"{label}: {measurement.rate} {unit} a second", file=sys.stderr, flush=True)
        with self._lock:
            self._measurements.append(measurement)
            self.write()

    def finish(self) -> None:
        self._finished = True
        self.write()

    def write(self) -> None:
        with self._lock:
            self._path.write_text("\n\n".join(self._blocks()) + "\n", encoding="utf-8")

    def _blocks(self) -> Iterator[str]:
        yield from ("## GPU check", self.verdict, *self._preface)
        if self._measurements:
            yield from (self._method, _LEGEND)
        for title, group in groupby(self._measurements, attrgetter("title")):
            measurements = list(group)
            yield f"### {title}"
            header = ["Job", "Run by", "Speed", "Over eager", "Over compiled", "Off by"]
            yield markdown_table(header, _speeds(measurements))
            if profiles := [_profile(m, m.profile) for m in measurements if m.profile]:
                header = ["Job", "Run by", "GPU busy", "Launches", "Dearest kernels"]
                yield markdown_table(header, profiles)
        if problems := list(self._problems()):
            yield "### Failed or skipped"
            yield markdown_table(["What", "Result", "Why"], problems)

    def _problems(self) -> Iterator[list[str]]:
        """Each failure has a row. Tests that were skipped for one reason share theirs."""
        yield from ([_cell(w), r, why] for w, r, why in self._outcomes if r == "failed")
        skipped = defaultdict(list)
        for what, result, why in self._outcomes:
            if result == "skipped":
                skipped[why].append(_cell(what))
        for why, names in skipped.items():
            tests = [name for name in names if name.startswith("test_")]
            if len(tests) > _NAMED:
                names = [f"{len(tests)} tests", *(name for name in names if name not in tests)]
            yield ["; ".join(names), "skipped", why]


def _speeds(measurements: list[Measurement]) -> Iterator[list[str]]:
    rates = {(m.row, m.side): m.rate for m in measurements}
    for m in measurements:
        others = (rates.get((m.row, side)) if side != m.side else None for side in BASELINES)
        ratios = (str(m.rate.over(other)) if other else "" for other in others)
        error = "not compared" if m.error is None else f"{m.error:.0e}"
        if m.error is not None and not m.agrees:
            error = f"**{error}: WRONG**"
        yield [str(m.row), _side(m), f"{m.rate} {m.row.amount[1]}/s", *ratios, error]


def _profile(measurement: Measurement, profile: dict[str, Any]) -> list[str]:
    label = [str(measurement.row), _side(measurement)]
    if not profile["launches"]:
        return [*label, "", "", "The profiler saw none"]
    share = profile["busy"] * measurement.rate.median / measurement.row.amount[0]
    dearest = (
        f"`{_cell(name.removeprefix('void '), _KERNEL_LETTERS)}` {part:.0%}"
        for name, part in profile["dearest"]
    )
    return [*label, f"{share:.0%}", f"{profile['launches']:,}", "; ".join(dearest)]


def _side(measurement: Measurement) -> str:
    side = measurement.side
    return f"PyTorch {side}" if side in BASELINES else f"engram-deploy `{side}`"


def _machine(diagnosis: Diagnosis) -> str:
    card = "No GPU"
    if diagnosis.gpus:
        card = f"{diagnosis.gpus[0]}, with driver {_driver()} for {diagnosis.driver}"
    installed = dict(diagnosis.versions)
    if find_spec("transformers"):
        installed["transformers"] = version("transformers")
    versions = ", ".join(f"{name} {found}" for name, found in installed.items() if found)
    return " ".join([f"{card}; {diagnosis.platform}; {versions}.", *diagnosis.clashes])


def _driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "unknown"
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def _cell(text: str, letters: int | None = None) -> str:
    return " ".join(text.replace("|", "/").split())[:letters]
