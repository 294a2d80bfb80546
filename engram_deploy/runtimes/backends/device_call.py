"""A step on a GPU: one copy to the device, graphs that are replayed as one, and one copy back."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from engram_deploy.bundle.tails import NEXT
from engram_deploy.runtimes.backends.base import Arrays, Buffer, Shape
from engram_deploy.runtimes.backends.device import Device, DeviceMemory, Event

_ALIGNMENT = 256  # TensorRT's, for every tensor
_SMALLEST_BLOCK = 1 << 20
_LARGEST_PINNED = 64 << 20  # pinning is slow, and takes memory that the system cannot reclaim
_LARGEST_ROUNDED = 1 << 30


@dataclass(frozen=True)
class Binding:
    name: str
    dtype: str
    shape: Shape
    address: int


class Workspace:
    """Memory for a step's inputs and outputs, laid out alike on the host and the device."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self.memory = device, DeviceMemory(device, size)

    @cached_property
    def host(self) -> np.ndarray:
        return _host_block(self._device, self.memory.size)


class CallMemory:
    """What the calls of one state share. Their steps follow each other on one stream."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._workspace: Workspace | None = None
        self._idle: dict[int, list[tuple[np.ndarray, Event]]] = defaultdict(list)

    def workspace(self, size: int) -> Workspace:
        if self._workspace is None or self._workspace.memory.size < size:
            # Earlier calls keep the smaller one.
            self._workspace = Workspace(self.device, _rounded(size))
        return self._workspace

    def borrow(self, size: int) -> tuple[np.ndarray, Event]:
        """Host memory for one step that is under way, and an event to mark its end."""
        idle = self._idle[size := _rounded(size)]
        return idle.pop() if idle else (_host_block(self.device, size), Event(self.device))

    def give_back(self, block: np.ndarray, done: Event) -> None:
        if block.nbytes <= _LARGEST_PINNED:
            self._idle[block.nbytes].append((block, done))


class DeviceCall:
    def __init__(
        self, memory: CallMemory, inputs: list[Buffer], outputs: list[Buffer], captured: bool
    ) -> None:
        self.graphs: list[Callable[[], None]] = []  # each enqueues one, in this order
        self._device, self._memory, self._captured = memory.device, memory, captured
        self._replay: Callable[[], None] | None = None
        self._sent, self._received = ([b for b in side if b.copied] for side in (inputs, outputs))
        self._all = [*self._sent, *self._received, *(b for b in inputs + outputs if not b.copied)]
        *starts, size = accumulate(map(_aligned, self._all), initial=0)
        self._starts = {b.name: start for b, start in zip(self._all, starts, strict=True)}
        self._workspace = memory.workspace(size)
        self._address = self._workspace.memory.address
        self._up, self._down = self._extent(self._sent), self._extent(self._received)
        # The inputs that they replace lie first, in the same order.
        self._carried = self._extent([b for b in outputs if b.name.startswith(NEXT)])

    def binding(self, buffer: Buffer, place: str | None = None) -> Binding:
        """`place` names the buffer whose memory it has, if that is another."""
        address = self._address + self._starts[place or buffer.name]
        return Binding(buffer.name, buffer.dtype, buffer.shape, address)

    @cached_property
    def arrays(self) -> Arrays:
        return self._views(self._all, self._workspace.host)

    def run(self, steps: int = 1) -> None:
        host = self._workspace.host
        with self._device.current():
            try:
                if self._carried.stop or host.nbytes > _LARGEST_PINNED:
                    self._transfer(host, lambda: self._repeat(self._step, steps))
                else:  # the copies are replayed too
                    self._repeat(lambda: self._transfer(host, self._step), 1)
            finally:  # also after a failure, since the next call reuses the workspace
                self._device.synchronize()

    def fetch(self, name: str, rows: Iterable[int]) -> None:
        array, address = self.arrays[name], self._address + self._starts[name]
        with self._device.current():
            for row in rows:
                self._device.download(array[row], address + row * array.strides[0])
            self._device.synchronize()

    def start(self, fill: Callable[[Arrays], None]) -> Callable[[], Arrays]:
        with self._device.current():
            host, done = self._memory.borrow(max(self._up.stop, self._down.stop))
        fill(self._views(self._sent, host))
        with self._device.current():
            self._transfer(host, lambda: self._repeat(self._step, 1))
            done.record()

        def finish() -> Arrays:
            with self._device.current():
                done.wait()
                outputs = self._views(self._received, host)
                if host.nbytes <= _LARGEST_PINNED:  # that memory is too scarce to hand out
                    outputs = {name: array.copy() for name, array in outputs.items()}
                self._memory.give_back(host, done)
            return outputs

        return finish

    def _repeat(self, enqueue: Callable[[], None], times: int) -> None:
        for _ in range(times):
            (self._replay or enqueue)()
            if self._captured and self._replay is None:
                # The plain run has let the library allocate and choose kernels. This runs nothing.
                self._device.synchronize()
                self._replay = self._device.capture(enqueue)

    def _transfer(self, host: np.ndarray, enqueue: Callable[[], None]) -> None:
        self._device.upload(self._address, host[self._up])
        enqueue()
        if self._down.stop:
            self._device.download(host[self._down], self._address + self._down.start)

    def _step(self) -> None:
        for enqueue in self.graphs:
            enqueue()
        if (carried := self._carried).stop:
            size = carried.stop - carried.start
            self._device.copy(self._address, self._address + carried.start, size)

    def _extent(self, buffers: list[Buffer]) -> slice:
        if not buffers:
            return slice(0, 0)
        first, last = buffers[0], buffers[-1]
        return slice(self._starts[first.name], self._starts[last.name] + last.nbytes)

    def _views(self, buffers: list[Buffer], host: np.ndarray) -> Arrays:
        return {b.name: np.ndarray(b.shape, b.dtype, host, self._starts[b.name]) for b in buffers}


def _aligned(buffer: Buffer) -> int:
    return buffer.nbytes + -buffer.nbytes % _ALIGNMENT


def _rounded(size: int) -> int:
    """So that steps of nearly one size share a block."""
    power = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
    return power if power <= _LARGEST_ROUNDED else size


def _host_block(device: Device, size: int) -> np.ndarray:
    return device.pinned(size) if size <= _LARGEST_PINNED else np.empty(size, np.uint8)
