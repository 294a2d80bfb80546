"""The host's time for each job on a GPU that takes none, beside that of an earlier commit.

The GPU is the dry run's, so a rate is about the most that the host would let a real one reach.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.genomes import write_reads, write_sites
from benchmarks.models import checkpoint
from benchmarks.run import ROOT, Run, Worker
from engram_deploy.bench.timing import Rate

_NOW = "Now"
_WARM_UP_ROUNDS = 2  # a step may be captured only when its shape comes again
_PASS_READS, _PASS_BASES = 32, 100
Answer = dict[str, float]  # seconds, allocations, captures, waits and launches


@dataclass(frozen=True)
class Job:
    model: str
    name: str
    input: str
    count: int  # of units
    unit: str
    arguments: list[Any]
    options: dict[str, Any] = field(default_factory=dict)

    def run(self, worker: Worker) -> Answer:
        request = {"job": self.name, "arguments": self.arguments, "options": self.options}
        return worker.ask(call="measure", model=self.model, **request)

    def speed(self, rate: Rate) -> str:
        if self.unit == "steps":
            return f"{Rate.of([1e6 / steps for steps in rate.rounds])} µs a step"
        return f"{rate} {self.unit} a second"

    def waits(self, answer: Answer) -> str:
        each = f", or {answer['waits'] / self.count:.2f} a step" if self.unit == "steps" else ""
        return f"{answer['waits']:,}{each}"


def host(run: Run) -> None:
    with ExitStack() as stack:
        workers = {}
        if commit := _commit(run.beside):
            folder = run.work / "host" / commit
            earlier = _worker(run, _unpacked(commit, folder / "tree"), folder, reuse=True)
            workers[commit[:7]] = stack.enter_context(earlier)
        else:
            run.say(f"This clone has no commit {run.beside}, so only this checkout is timed.")
        current = _worker(run, ROOT, run.work / "host" / "checkout", run.reuse_bundles)
        workers[_NOW] = stack.enter_context(current)
        rows = [_rows(job, workers, run.rounds) for job in _jobs(run.work)]
        one_pass = _reads(run.work, "masked", "embed", _PASS_READS, _PASS_BASES)
        launches = [answers[-1]["launches"] for answers in _answers(one_pass, workers, 1)]
    run.table(
        "The process's CPU time, for fp16 on `cuda` over stubs that take no time:",
        ["Job", "Input", *workers, *(["Speed, now over then"] if commit else [])],
        [speeds for speeds, _ in rows],
    )
    counted = [
        f"{what}, {tree}" for what in ("Allocations", "Captures", "Waits") for tree in workers
    ]
    run.table("In a repeated job:", ["Job", "Input", *counted], [counts for _, counts in rows])
    run.table(
        f"An encoder's pass, as `embed` of {one_pass.input}:",
        ["", *workers],
        [["Launches, copies and memsets", *launches]],
    )


def _jobs(work: Path) -> Iterator[Job]:
    """Each job is large, and then so small that its fixed costs show."""
    for model, counts in ("masked", (1000, 20)), ("causal", (250, 20)):
        for count in counts:
            files = list(map(str, write_sites(work, count)))
            yield Job(model, "variants", f"{count:,} sites", count, "sites", files)
    for model in "masked", "causal":
        yield from (_reads(work, model, "embed", count) for count in (6000, 100))
    yield from (_reads(work, "causal", "score", count, 2000) for count in (250, 4))
    yield from (_reads(work, "masked", "score", count, 200) for count in (20, 1))
    sampling = {"temperature": 1.0, "top_p": 0.9}
    for kind, rows, settings in ("sampled", 32, sampling), ("greedy", 1, {}):
        for steps in 500, 50:
            options = settings | {"speculate": False, "stop_ids": []}
            label, arguments = f"{kind}, {rows} x {steps} tokens", [[[5, 6, 7]] * rows, steps]
            yield Job("causal", "generate", label, steps, "steps", arguments, options)


def _reads(work: Path, model: str, name: str, count: int, length: int = 0) -> Job:
    fasta = write_reads(work, count, length, length) if length else write_reads(work, count)
    label = f"{count:,} x {f'{length:,}' if length else '80 to 150'} bases"
    units = (count * length, "bases") if name == "score" else (count, "reads")
    return Job(model, name, label, *units, [str(fasta)])


def _rows(job: Job, workers: dict[str, Worker], rounds: int) -> tuple[list[str], list[str]]:
    """The job's row in the table of speeds, and in that of counts."""
    trees = _answers(job, workers, rounds)
    rates = [Rate.of([job.count / answer["seconds"] for answer in tree]) for tree in trees]
    label, last = [f"`{job.name}`, {job.model}", job.input], [tree[-1] for tree in trees]
    speeds = [*label, *map(job.speed, rates), *(str(rates[-1].over(r)) for r in rates[:-1])]
    print(*speeds, sep="; ", file=sys.stderr, flush=True)
    counts = [f"{answer[what]:,}" for what in ("allocations", "captures") for answer in last]
    return speeds, [*label, *counts, *map(job.waits, last)]


def _answers(job: Job, workers: dict[str, Worker], rounds: int) -> list[tuple[Answer, ...]]:
    """For each tree, its answer in each round. The trees take turns."""
    turns = [list(map(job.run, workers.values())) for _ in range(_WARM_UP_ROUNDS + rounds)]
    return list(zip(*turns[_WARM_UP_ROUNDS:], strict=True))


def _commit(name: str) -> str | None:
    command = ["git", "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None


def _unpacked(commit: str, tree: Path) -> Path:
    tree.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit, "engram_deploy"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    return tree


def _worker(run: Run, tree: Path, folder: Path, reuse: bool) -> Worker:
    """The loader reads its path only when a process starts, so another one builds the stubs."""
    folder.mkdir(parents=True, exist_ok=True)
    arguments, exported = (Path(sys.executable), "host.py", folder), folder / "exported"
    path = {"PYTHONPATH": os.pathsep.join([str(tree), str(ROOT)])}  # the stubs are this checkout's
    with Worker(*arguments, cwd=tree, env=os.environ | path) as builder:
        if not (reuse and exported.exists()):
            exported.unlink(missing_ok=True)
            builder.ask(call="export", checkpoint=str(checkpoint("dna-letters", run.work)))
            exported.touch()
        environment = builder.ask(call="build_stubs")
    return Worker(*arguments, cwd=tree, env=environment)
