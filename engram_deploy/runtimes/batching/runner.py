"""Starting the steps of passes, in memory that is taken once and on graphs that are bound once."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from engram_deploy.bundle.host_tables import HostTables
from engram_deploy.bundle.manifest import Decoder, Encoder, StateSpec
from engram_deploy.bundle.ports import CACHE_WINDOW, TABLE_ROWS
from engram_deploy.bundle.tails import TailName
from engram_deploy.runtimes.backends.base import (
    Arrays,
    Backend,
    Call,
    State,
    Tail,
    all_buffers,
    buffers,
)
from engram_deploy.runtimes.batching.steps import Step

_KEPT_CALLS = 256
_Bound = tuple[Call, int]  # with the bytes that it copies


class Layout(NamedTuple):
    rows: int
    capacity: int
    is_one_step: bool  # no later step reads the state


class Started(NamedTuple):
    finish: Callable[[], Arrays]  # waits for the outputs
    host_bytes: int  # that it holds until then


class PassRunner:
    """It is for one thread at a time."""

    def __init__(
        self, backend: Backend, model: Decoder | Encoder, tables: HostTables | None
    ) -> None:
        self._backend, self._tables, self._memory = backend, tables, backend.allocate(1, 1)
        self._homes = _shared_homes(model, backend)
        # By layout: its state, and its calls by their shapes. None marks a shape met only once.
        self._layouts: dict[Layout, tuple[State, dict[object, _Bound | None]]] = {}

    def begin(self, layout: Layout) -> None:
        """Empties the state, for the steps that follow."""
        if (entry := self._layouts.pop(layout, None)) is None:
            homes = self._homes if layout.is_one_step else {}
            entry = self._memory.reused(layout.rows, layout.capacity, homes), {}
        while sum(len(calls) for _, calls in self._layouts.values()) > _KEPT_CALLS:
            del self._layouts[next(iter(self._layouts))]
        self._state, self._calls = self._layouts[layout] = entry
        self._state.clear_leads()

    def start(
        self,
        step: Step,
        wanted: Collection[str],
        recurs: bool,
        tail: tuple[TailName, Arrays] | None = None,
    ) -> Started:
        """With a tail and its inputs, the one wanted output stays on the device for it to read.

        Unless the step's shape is known to recur, it is captured only when it comes again.
        """
        arrays = {**step.arrays, **(tail[1] if tail else {})}
        shapes = tail and (tail[0], *(array.shape for array in tail[1].values()))
        key = shapes, *wanted, *step.sizes.values()
        if (bound := self._calls.get(key)) is None:
            repeated = recurs or key in self._calls
            bound = self._bind(step, {*arrays, TABLE_ROWS}, wanted, repeated, tail)
            self._calls[key] = bound if repeated else None

        def fill(sent: Arrays) -> None:
            for name in sent.keys() & arrays.keys():
                sent[name][...] = arrays[name]
            if self._tables:
                self._tables.read(self._tables.hasher.rows(step.hashed), sent[TABLE_ROWS])
                if step.coming is not None:
                    self._tables.prefetch(step.coming)

        call, host_bytes = bound
        return Started(call.start(fill), host_bytes)

    def _bind(
        self,
        step: Step,
        sent: set[str],
        wanted: Collection[str],
        repeated: bool,
        given: tuple[TailName, Arrays] | None,
    ) -> _Bound:
        copied, tail = sent if given else sent.union(wanted), None
        inputs, outputs = buffers(self._backend.ports, step.sizes, copied.__contains__)
        if given:
            (name, arrays), (source,), sizes = given, wanted, dict(step.sizes)
            for port in (ports := self._backend.tails[name]).inputs:
                if port.name in arrays:
                    sizes |= dict(zip(map(str, port.shape), arrays[port.name].shape, strict=True))
            tail = Tail(name, source, *buffers(ports, sizes, lambda name: True))
        call = self._state.bind(range(step.sizes["batch"]), inputs, outputs, repeated, tail)
        moved = (b for side in all_buffers(inputs, outputs, tail) for b in side if b.copied)
        return call, sum(b.nbytes for b in moved)


def _shared_homes(model: Decoder | Encoder, backend: Backend) -> Mapping[StateSpec, StateSpec]:
    """In a pass of one step, a layer's state is dead before the next layer's is written.

    So layers alike share one, and no cache is kept. A traced model's layers may run side by side,
    which is safe only where one operator both writes and reads. An engine owns its order of work.
    """
    if model.kind == "encoder" or backend.name == "tensorrt":
        return {}
    first: dict[tuple[object, ...], StateSpec] = {}
    homes = {}
    for state in model.states:
        part = state.input.rpartition(".")[2]
        if not model.traced or (part != "frames" and not backend.ports.has(CACHE_WINDOW)):
            kind = part, state.dtype, state.heads, state.width, state.lead
            homes[state] = first.setdefault(kind, state)
    return homes
