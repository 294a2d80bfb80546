"""What a backend must do. Batching, chunking and checks are shared, and are not part of it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.manifest import StateSpec
from engram_deploy.bundle.ports import Ports
from engram_deploy.bundle.tails import NEXT, VALUES, TailName
from engram_deploy.errors import InputError

Shape = tuple[int, ...]
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Limits:
    """How a backend wants a job cut into steps."""

    max_chunk: int  # tokens of one row in a step
    step_tokens: int  # tokens of all rows in a step, which bounds the working memory
    step_cost: int  # a step's fixed cost in tokens: padding up to this beats a second step
    # Of decode steps that check guesses. They are few by default, since a GPU captures each.
    draft_widths: tuple[int, ...] = (1, 4, 8, 16)
    max_rows: int | None = None  # set where an engine's profile makes them hard limits
    max_step: int | None = None
    max_batch: int = 32  # more gains a CPU no speed
    # For keeping finished requests' prefixes: as many rows as both of these allow.
    spare_rows: int = 4
    spare_bytes: int = 256 << 20
    # For passes over whole rows, as the jobs make, which no stream of tokens waits behind.
    pass_tokens: int = 2048  # of all rows in a step
    pass_chunk: int = 256  # a decoder's long rows are cut no finer, to fit more in a step
    pass_logits: int = 1 << 25
    queues: bool = False  # a step runs while the host goes on, and is replayed for its shape

    @property
    def rows_at_once(self) -> int:
        """For calls that take any number of rows."""
        return min(self.max_batch, self.max_rows or self.max_batch)

    def check(self, rows: int, uncut_tokens: int) -> None:
        """Refuses a job that no plan can fit. `uncut_tokens` of a row must run in one step."""
        if self.max_rows is not None and rows > self.max_rows:
            raise InputError(
                f"The engine takes up to {self.max_rows} rows, not {rows:,}. Rebuild it with "
                f"`engram-deploy build --max-batch {rows}`."
            )
        if self.max_step is not None and uncut_tokens > self.max_step:
            raise InputError(
                f"This model must see all {uncut_tokens:,} tokens at once, and the engine takes "
                f"{self.max_step:,}. Rebuild it with "
                f"`engram-deploy build --max-chunk {uncut_tokens}`."
            )


@dataclass(frozen=True)
class Buffer:
    """A graph input or output other than state, at one step's shape."""

    name: str
    dtype: str
    shape: Shape
    copied: bool = True  # false if it must be bound, but need not move between host and device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].numpy.itemsize


def buffers(
    ports: Ports, sizes: Mapping[str, int], copied: Callable[[str], bool]
) -> tuple[list[Buffer], list[Buffer]]:
    """A graph's inputs and outputs at these sizes."""
    inputs, outputs = (
        [Buffer(port.name, port.dtype, port.sized(**sizes), copied(port.name)) for port in side]
        for side in (ports.inputs, ports.outputs)
    )
    return inputs, outputs


@dataclass(frozen=True)
class Tail:
    """One of the bundle's tails, at one step's shape."""

    name: TailName
    source: str  # the model's output that it reads
    inputs: list[Buffer]
    outputs: list[Buffer]

    def buffer_of(self, name: str) -> str:
        return self.source if name == VALUES else name


def all_buffers(
    inputs: list[Buffer], outputs: list[Buffer], tail: Tail | None
) -> tuple[list[Buffer], list[Buffer]]:
    """Those of the model and its tail, each once. What a step carries on leads on both sides."""
    if tail is None:
        return inputs, outputs
    named = {b.name: b for b in (*tail.inputs, *inputs) if b.name != VALUES}
    carried = [
        named.pop(b.name.removeprefix(NEXT)) for b in tail.outputs if b.name.startswith(NEXT)
    ]
    return [*carried, *named.values()], [*tail.outputs, *outputs]


class Call(Protocol):
    """The graph and any tail, bound at one shape. Fill the inputs, run, read the outputs.

    The calls of one state may share memory, so the arrays hold their values only until the next.
    """

    @property
    def arrays(self) -> Arrays: ...

    def run(self, steps: int = 1) -> None:
        """Each step after the first takes the inputs that the tail has made for it."""

    def fetch(self, name: str, rows: Iterable[int]) -> None:
        """Fills these rows of an output that `run` does not copy."""

    def start(self, fill: Callable[[Arrays], None]) -> Callable[[], Arrays]:
        """Runs a step on inputs of its own, behind those started before, and waits for none.

        Returns a function that waits for the copied outputs, which are the caller's to keep.
        """


class State(Protocol):
    """The caches of some rows, wherever the backend keeps them."""

    def bind(
        self,
        rows: range,
        inputs: list[Buffer],
        outputs: list[Buffer],
        repeated: bool,
        tail: Tail | None = None,
    ) -> Call:
        """A call on `rows` of the caches. `repeated` says that it will be run many times."""

    def reused(self, rows: int, capacity: int, homes: Mapping[StateSpec, StateSpec]) -> Self:
        """Caches of another size in the same memory, which grows if it must.

        They start with any finite values, so call `clear_leads` before each use. A state that is
        in `homes` lies in the memory of the one that it is mapped to.
        """

    def clear_leads(self) -> None:
        """Zeroes the frames before position 0."""

    def copy_row(self, row: int, source: Self, source_row: int, length: int) -> None:
        """Gives `row` the first `length` positions of a row of `source`, which may be itself."""

    def clear_row(self, row: int, start: int) -> None:
        """Zeroes a row from position `start` on."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    limits: Limits
    graph_name: str  # the file that it runs, or that its engine was built from
    ports: Ports  # of that graph
    tails: dict[TailName, Ports]  # those that it can run
    identity: str  # the device, the libraries and the engine on which its results depend

    def allocate(self, rows: int, capacity: int) -> State: ...

    def close(self) -> None: ...
