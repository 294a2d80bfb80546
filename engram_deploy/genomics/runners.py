"""The one place where a job's input meets the model, which may be in other processes.

A job reads, cuts and groups its input, and puts the results together, wherever the model is. The
groups are therefore the same, and so is the arithmetic.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from engram_deploy.bundle import Bundle
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.text.codec import Codec

Kept = TypeVar("Kept")
Sent = TypeVar("Sent")
Part = TypeVar("Part")


class Elsewhere(Protocol):
    """Copies of a model in other processes. The names that `Model` has too mean the same."""

    bundle: Bundle
    max_length: int
    rows_at_once: int

    def text_codec(self) -> Codec: ...

    def check_causal(self) -> None: ...

    def map(
        self, work: Callable[[Model, Sent], Iterable[Part]], tasks: Iterable[tuple[Kept, Sent]]
    ) -> Iterator[tuple[Kept, Iterable[Part]]]: ...


Runner = Model | Elsewhere


def mapped(
    model: Runner, work: Callable[[Model, Sent], Iterable[Part]], tasks: Iterable[tuple[Kept, Sent]]
) -> Iterator[tuple[Kept, Iterable[Part]]]:
    """For each task in order: what it keeps, and the parts that `work` makes of what it sends.

    `work` and what is sent must be picklable. A model in this process makes each part only when it
    is asked for, so that a progress bar moves within a task.
    """
    if isinstance(model, Model):
        return ((kept, work(model, sent)) for kept, sent in tasks)
    return model.map(work, tasks)
