"""What the GPU backends share: state in fixed device buffers."""

import copy
from collections.abc import Callable, Mapping
from typing import Self

from engram_deploy.bundle.manifest import StateSpec
from engram_deploy.bundle.tails import TailName
from engram_deploy.errors import BackendError
from engram_deploy.runtimes.backends.base import Buffer, Tail, all_buffers
from engram_deploy.runtimes.backends.device import Device, DeviceMemory
from engram_deploy.runtimes.backends.device_call import Binding, CallMemory, DeviceCall

# Given a tail's name or None for the model, its inputs and outputs, and whether the step will be
# captured: a function that enqueues that graph.
Prepare = Callable[[TailName | None, list[Binding], list[Binding], bool], Callable[[], None]]


class DeviceState:
    def __init__(
        self,
        device: Device,
        prepare: Prepare,
        states: tuple[StateSpec, ...],
        rows: int,
        capacity: int,
        captures: bool = True,
    ) -> None:
        self._device, self._states, self._captures = device, states, captures
        self._prepare: Prepare | None = prepare
        self._blocks: dict[StateSpec, DeviceMemory] = {}
        self._buffers: dict[StateSpec, DeviceMemory] = {}
        self._memory = CallMemory(device)
        self._lay_out(rows, capacity, {})

    def bind(
        self,
        rows: range,
        inputs: list[Buffer],
        outputs: list[Buffer],
        repeated: bool,
        tail: Tail | None = None,
    ) -> DeviceCall:
        if self._prepare is None:
            raise BackendError("This batch is closed.")
        captured = repeated and self._captures
        call = DeviceCall(self._memory, *all_buffers(inputs, outputs, tail), captured)
        reads, writes = ([call.binding(b) for b in side] for side in (inputs, outputs))
        for state in self._buffers:
            address, _ = self._locate(state, rows.start, -state.lead)
            view = state.dtype, state.shape(len(rows), self._capacity), address
            reads.append(Binding(state.input, *view))
            writes.append(Binding(state.output, *view))
        with self._device.current():
            call.graphs.append(self._prepare(None, reads, writes, captured))
            if tail:
                reads, writes = (
                    [call.binding(b, tail.buffer_of(b.name)) for b in side]
                    for side in (tail.inputs, tail.outputs)
                )
                call.graphs.append(self._prepare(tail.name, reads, writes, captured))
        return call

    def reused(self, rows: int, capacity: int, homes: Mapping[StateSpec, StateSpec]) -> Self:
        (other := copy.copy(self))._lay_out(rows, capacity, homes)
        return other

    def clear_leads(self) -> None:
        with self._device.current():
            for state in {memory: s for s, memory in self._buffers.items() if s.lead}.values():
                width, height = state.lead * state.position_bytes, self._rows * state.heads
                self._device.clear_2d(*self._locate(state, 0, -state.lead), width, height)

    def copy_row(self, row: int, source: "DeviceState", source_row: int, length: int) -> None:
        with self._device.current():
            for state in self._buffers if length else ():
                places = *self._locate(state, row, 0), *source._locate(state, source_row, 0)
                self._device.copy_2d(*places, length * state.position_bytes, state.heads)

    def clear_row(self, row: int, start: int) -> None:
        with self._device.current():
            for state in self._buffers if start < self._capacity else ():
                width = (self._capacity - start) * state.position_bytes
                self._device.clear_2d(*self._locate(state, row, start), width, state.heads)

    def close(self) -> None:
        self._prepare, self._buffers, self._blocks = None, {}, {}
        self._memory = CallMemory(self._device)

    def _lay_out(self, rows: int, capacity: int, homes: Mapping[StateSpec, StateSpec]) -> None:
        self._rows, self._capacity, self._buffers = rows, capacity, {}
        for state in self._states:
            home, size = homes.get(state, state), state.nbytes(rows, capacity)
            if (held := self._blocks[home].size if home in self._blocks else 0) < size:
                # Earlier layouts keep the smaller block, so it grows by a good share.
                self._blocks[home] = DeviceMemory(self._device, max(size, held + held // 2))
            self._buffers[state] = self._blocks[home]

    def _locate(self, state: StateSpec, row: int, position: int) -> tuple[int, int]:
        """The address of a position in a row's first head, and the distance to the next head's."""
        pitch = (self._capacity + state.lead) * state.position_bytes
        start = self._buffers[state].address + row * state.heads * pitch
        return start + (state.lead + position) * state.position_bytes, pitch
