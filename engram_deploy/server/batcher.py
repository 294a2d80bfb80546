"""Running the inputs of many requests to embed or classify in shared batches."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from engram_deploy.runtimes import Model
from engram_deploy.runtimes.batching import Output, Row
from engram_deploy.server.metrics import Metrics

_SMALLEST_ROUND = 2048  # tokens


@dataclass(eq=False)
class _Job:
    rows: list[Row]
    output: Output
    done: "asyncio.Future[None]"  # cancelled if its client leaves
    waiting: deque[int]  # its rows that have not run, by length
    results: dict[int, np.ndarray] = field(default_factory=dict)


_Entry = tuple[_Job, int]


class Batcher:
    """Whatever arrives during one round shares the next, so a lone request waits for nothing.

    Requests take turns within a round, so a large one holds up no small one.
    """

    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self._jobs: deque[_Job] = deque()
        self._running: set[_Job] = set()
        self._task: asyncio.Task[None] | None = None

    def occupancy(self) -> tuple[int, int]:
        """How many requests are in this round, and how many are waiting for one."""
        jobs = [job for job in self._jobs if not job.done.done()]
        return len(self._running), sum(job not in self._running for job in jobs)

    async def run(self, rows: list[Row], output: Output) -> list[np.ndarray]:
        order = deque(sorted(range(len(rows)), key=lambda index: len(rows[index].ids)))
        job = _Job(rows, output, asyncio.get_running_loop().create_future(), order)
        self._jobs.append(job)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._serve())
        await job.done
        return [job.results[index] for index in range(len(rows))]

    async def _serve(self) -> None:
        while entries := self._next_round():
            self._running = {job for job, _ in entries}
            self._metrics.batch_inputs.observe(len(entries))
            errors = await asyncio.to_thread(self._run_round, entries)
            finished, self._running = self._running, set()
            for job in (job for job in finished if not job.done.done()):
                if job in errors:
                    job.done.set_exception(errors[job])
                elif not job.waiting:
                    job.done.set_result(None)

    def _next_round(self) -> list[_Entry]:
        entries: list[_Entry] = []
        room = max(self._model.limits.pass_tokens, _SMALLEST_ROUND)
        while self._jobs:
            if (job := self._jobs[0]).done.done() or not job.waiting:
                self._jobs.popleft()
                continue
            if (room := room - len(job.rows[job.waiting[0]].ids)) < 0 and entries:
                break
            entries.append((job, job.waiting.popleft()))
            self._jobs.rotate(-1)
        return entries

    def _run_round(self, entries: list[_Entry]) -> dict[_Job, Exception]:
        """Returns the errors. After one, each request runs alone, so that it stays its own."""
        try:
            for output in {job.output for job, _ in entries}:
                alike = [(job, index) for job, index in entries if job.output == output]
                rows = [job.rows[index] for job, index in alike]
                for number, values in self._model.run_rows(rows, output):
                    job, index = alike[number]
                    job.results[index] = values
        except Exception as error:
            if len(jobs := {job for job, _ in entries}) == 1:
                return dict.fromkeys(jobs, error)
            alone = (self._run_round([e for e in entries if e[0] is job]) for job in jobs)
            return {job: error for errors in alone for job, error in errors.items()}
        return {}
