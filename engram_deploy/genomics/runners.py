"""The one place where a job's input meets the model, which may be in other processes.

A job reads, cuts and groups its input, and puts the results together, wherever the model is. The
groups are therefore the same, and so is the arithmetic.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.genomics.batches import groups
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.batching import Output, Row
from engram_deploy.runtimes.text.codec import Codec

Results = Iterable[tuple[int, np.ndarray]]  # each with its row's index, in no particular order

# The tokens and the rows of a task, among which rows of like length are looked for.
_CPU_TASK, _GPU_TASK = (1 << 16, 2048), (1 << 19, 8192)


class Elsewhere(Protocol):
    """Copies of a model in other processes. The names that `Model` has too mean the same."""

    bundle: Bundle
    max_length: int
    backend: str

    def text_codec(self) -> Codec: ...

    def check_causal(self) -> None: ...

    def map[Kept, Sent, Part](
        self, work: Callable[[Model, Sent], Iterable[Part]], tasks: Iterable[tuple[Kept, Sent]]
    ) -> Iterator[tuple[Kept, Iterable[Part]]]: ...


Runner = Model | Elsewhere


def task_groups[Item](
    model: Runner,
    items: Iterable[Item],
    tokens: Callable[[Item], int],
    cpu_tokens: int = _CPU_TASK[0],
) -> Iterator[list[Item]]:
    """A GPU's are large enough to keep it busy while the next one is read."""
    sizes = (cpu_tokens, _CPU_TASK[1]) if model.backend == "cpu" else _GPU_TASK
    return groups(items, tokens, *sizes)


def run_tasks[Kept](
    model: Runner, tasks: Iterable[tuple[Kept, list[Row]]], result: Output
) -> Iterator[tuple[Kept, Results]]:
    """For each task in order: what it keeps, and the results of its rows.

    A model in this process gives them batch by batch, so that a progress bar moves within a task.
    """
    if not isinstance(model, Model):
        return model.map(partial(Model.run_rows, result=result), tasks)
    started = ((kept, model.run_rows(rows, result)) for kept, rows in tasks)
    return _one_ahead(started) if model.limits.queues else started


def _one_ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Makes each item before it yields the one before. An error still comes after that one."""
    current = next(items, None)
    while current is not None:
        try:
            coming = next(items, None)
        except Exception:
            yield current
            raise
        yield current
        current = coming


def in_order(found: Results) -> Iterator[np.ndarray]:
    results = dict(found)
    return map(results.__getitem__, range(len(results)))
