"""Running one rectangular step: the only code that fills a decoder graph's inputs."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from engram_deploy.bundle.host_tables import HostTables
from engram_deploy.bundle.ports import (
    CACHE_WINDOW,
    HASH_ROWS,
    INPUT_IDS,
    LOGIT_POSITIONS,
    LOGITS,
    PAST_LENGTHS,
    RECENT_IDS,
    TABLE_ROWS,
    TOP_INDICES,
    TOP_LOGITS,
    TOP_POSITIONS,
    TOP_SUMS,
)
from engram_deploy.bundle.tails import BIAS, TailName
from engram_deploy.models.spec import EngramSpec
from engram_deploy.runtimes.backends.base import Arrays, Backend, Call, State, Tail, buffers

_KEPT_CALLS = 128
SMALLEST_WINDOW = 256


class InputWriter:
    def __init__(self, engram: EngramSpec | None, tables: HostTables | None) -> None:
        self._tables = tables
        self._recent = engram.span - 1 if engram else 0
        self._start = [engram.pad_id] * self._recent if engram else []
        self._coming: list[list[int]] = []

    def expect(self, ids: list[int], start: int, count: int) -> None:
        """Has the next step ask for the table rows of `count` ids that a later one will take."""
        if self._tables and self._recent <= start < len(ids):
            self._coming.append(ids[start - self._recent : start + count])

    def write(
        self,
        arrays: Mapping[str, np.ndarray],
        histories: Sequence[list[int]],
        chunks: Sequence[list[int]],
    ) -> np.ndarray | None:
        """Returns the table rows that were read, if the tables are on the host."""
        count, width = self._recent, arrays[INPUT_IDS].shape[1]
        ids, recent = [], []
        for history, chunk in zip(histories, chunks, strict=True):
            ids += chunk + [0] * (width - len(chunk))
            if count:
                recent += self._start[len(history) :] + history[-count:]
        _fill(arrays[INPUT_IDS], ids)
        _fill(arrays[PAST_LENGTHS], list(map(len, histories)))
        if arrays[LOGIT_POSITIONS].shape[1] == width:
            _fill(arrays[LOGIT_POSITIONS], list(range(width)) * len(chunks))
        else:
            _fill(arrays[LOGIT_POSITIONS], [max(len(chunk) - 1, 0) for chunk in chunks])
        if self._tables:
            window = np.array(recent, np.int64).reshape(len(chunks), count), arrays[INPUT_IDS]
            hashed = self._tables.hasher.rows(np.concatenate(window, axis=1))
            self._tables.read(hashed, arrays[TABLE_ROWS])
            while self._coming:  # the disk then works while this step runs
                self._tables.prefetch(self._coming.pop())
            return hashed
        if count:
            _fill(arrays[RECENT_IDS], recent)
        return None


class StepRunner:
    """Binds the graph once for each shape of decode step, which on a GPU is then a replay."""

    def __init__(self, backend: Backend, state: State, capacity: int, writer: InputWriter) -> None:
        self._ports, self._tails = backend.ports, backend.tails
        self._state, self._capacity, self._writer = state, capacity, writer
        self._windowed = backend.ports.has(CACHE_WINDOW)
        self._calls: dict[tuple[range, int, int, int, str, tuple[TailName, int] | None], Call] = {}
        self._hashed: np.ndarray | None = None

    def run(
        self,
        rows: range,
        histories: Sequence[list[int]],
        chunks: Sequence[list[int]],
        output: str,
        every_position: bool,
    ) -> tuple[Call, np.ndarray]:
        """The call, and its `output` for `chunks`, which follow `histories`."""
        width = max(map(len, chunks))
        key = (
            rows,
            width,
            width if every_position else 1,
            self._window(histories, width),
            output,
            None,
        )
        call = self._calls.get(key) or self._bind(*key)
        self._hashed = self._writer.write(call.arrays, histories, chunks)
        call.run()
        return call, call.arrays[output]

    def run_ahead(
        self,
        histories: Sequence[list[int]],
        last: Sequence[list[int]],
        steps: int,
        tail: TailName,
        inputs: Arrays,
    ) -> Arrays:
        """Feeds each row its `last` token, and then those that the tail chooses, `steps` in all."""
        window = self._window(histories, steps)
        key = range(len(last)), 1, 1, window, "", (tail, inputs[BIAS].shape[1])
        call = self._calls.get(key) or self._bind(*key)
        self._writer.write(call.arrays, histories, last)
        for name, values in inputs.items():
            call.arrays[name][...] = values
        call.run(steps)
        return call.arrays

    def hash_rows(self, call: Call) -> np.ndarray:
        """The table rows that the last step read, whether the graph or the host hashed them."""
        if self._hashed is not None:
            return self._hashed
        call.fetch(HASH_ROWS, range(len(call.arrays[HASH_ROWS])))
        return call.arrays[HASH_ROWS]

    def close(self) -> None:
        self._calls.clear()

    def _window(self, histories: Sequence[list[int]], new: int) -> int:
        if not self._windowed:
            return 0
        return min(window_for(max(map(len, histories)) + new), self._capacity)

    def _bind(
        self,
        rows: range,
        width: int,
        wanted: int,
        window: int,
        output: str,
        choice: tuple[TailName, int] | None,
    ) -> Call:
        """`choice` has the tail that chooses tokens, if any, and how many ids it biases."""
        sizes = {"batch": len(rows), "length": width, "wanted": wanted, "window": window}
        copied = {TOP_LOGITS, TOP_INDICES, TOP_SUMS} if output == TOP_LOGITS else {output}
        # Of the window, only the size is read.
        copied |= {port.name for port in self._ports.inputs} - {CACHE_WINDOW}
        tail = None
        if choice:
            name, sizes["biased"] = choice
            tail = Tail(name, LOGITS, *buffers(self._tails[name], sizes, lambda name: True))
        repeated = width == wanted <= TOP_POSITIONS  # a decode step, with or without guesses
        call = self._state.bind(
            rows, *buffers(self._ports, sizes, copied.__contains__), repeated, tail
        )
        if repeated:
            if len(self._calls) == _KEPT_CALLS:
                del self._calls[next(iter(self._calls))]
            self._calls[rows, width, wanted, window, output, choice] = call
        return call


def window_for(length: int) -> int:
    """256, 384, 512, 768, 1024 and so on: few sizes to capture, and at most a third unfilled."""
    power = max(SMALLEST_WINDOW, 1 << (length - 1).bit_length())
    return power * 3 // 4 if SMALLEST_WINDOW < length <= power * 3 // 4 else power


def _fill(array: np.ndarray, values: list[int]) -> None:
    """A step leaves the CPU's caches cold, which makes NumPy's assignment several times slower."""
    struct.pack_into(f"{len(values)}q", array.data, 0, *values)
