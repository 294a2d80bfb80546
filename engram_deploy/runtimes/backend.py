"""What a backend must do. Batching, chunking and checks are shared, and are not part of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Limits:
    """How a backend wants a job cut into steps."""

    max_chunk: int  # tokens of one row in a step
    step_tokens: int  # tokens of all rows in a step, which bounds the working memory
    step_cost: int  # a step's fixed cost in tokens: padding up to this beats a second step
    max_rows: int | None = None


@dataclass(frozen=True)
class Port:
    """A graph input or output other than state, at one step's shape."""

    name: str
    dtype: type[np.generic]
    shape: Shape


class Call(Protocol):
    """The graph, bound at one shape to fixed buffers. Fill the inputs, run, read the outputs."""

    @property
    def arrays(self) -> Mapping[str, np.ndarray]: ...

    def run(self) -> None: ...


class State(Protocol):
    """A batch's caches, wherever the backend keeps them."""

    def bind(self, rows: range, inputs: list[Port], outputs: list[Port], repeated: bool) -> Call:
        """A call on `rows` of the caches. `repeated` says that it will be run many times."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    limits: Limits

    def allocate(self, rows: int, capacity: int) -> State: ...

    def close(self) -> None: ...
