"""The CPU backend: ONNX Runtime, bound to NumPy buffers."""

import copy
import ctypes
import mmap
import platform
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import onnxruntime as ort
import psutil

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.manifest import PORTABLE_GRAPH_FILE, WEIGHTS_FILE, StateSpec
from engram_deploy.bundle.mapped_file import MappedFile
from engram_deploy.bundle.ports import Ports
from engram_deploy.bundle.tails import NEXT, TAIL_FILES, TailName
from engram_deploy.errors import BackendError, OutOfMemoryError
from engram_deploy.runtimes.backends.base import Arrays, Buffer, Limits, Tail, all_buffers
from engram_deploy.runtimes.backends.ort_session import open_session, run_bound, session_options
from engram_deploy.runtimes.backends.shared_weights import SharedWeights

_PROVIDER = "CPUExecutionProvider"
Sessions = Mapping[TailName | None, ort.InferenceSession]  # the model's is under None


class CpuBackend:
    name = identity = "cpu"
    limits = Limits(
        max_chunk=256, step_tokens=512, step_cost=16, draft_widths=(1, 2, 3, 4, 5, 6, 8, 12, 16)
    )

    def __init__(
        self,
        bundle: Bundle,
        threads: int | None,
        rewritten: tuple[str, bytes] | None = None,
        share_weights: bool = False,
    ) -> None:
        """`rewritten` names one of the bundle's graphs, and gives one to run in its place."""
        if bundle.manifest.options.precision == "bf16" and not rewritten:
            raise BackendError(
                "ONNX Runtime has no bf16 kernels for the CPU. Run this bundle on a GPU, or export "
                "in fp32 or fp16."
            )
        self._states, self._threads = bundle.manifest.model.states, threads
        self._is_encoder = bundle.manifest.model.kind == "encoder"
        if not self._is_encoder:  # more would no longer fit a CPU's cache
            self.limits = replace(self.limits, pass_tokens=self.limits.step_tokens)
        self.tails: dict[TailName, Ports] = {}  # results are on the host already
        self._tail_sessions: dict[TailName, ort.InferenceSession] = {}
        self.graph_name = rewritten[0] if rewritten else bundle.graph(PORTABLE_GRAPH_FILE).name
        self._content = rewritten[1] if rewritten else None
        self.ports = bundle.manifest.model.ports(self.graph_name)
        self._weights = bundle.mapped(WEIGHTS_FILE)
        self._shared: SharedWeights | None = None
        graph = bundle.path / self.graph_name
        try:
            self._shared = SharedWeights(bundle, graph, self._open) if share_weights else None
        except (OSError, BackendError) as error:
            warnings.warn(f"This process keeps its own copy of the weights. {error}", stacklevel=2)
        self._session = self._shared.session if self._shared else self._open(graph)
        if platform.libc_ver()[0] == "glibc":
            # Packing frees many copies of the matrices, which would stay in the process's heap.
            ctypes.CDLL(None).malloc_trim(0)

    def allocate(self, rows: int, capacity: int) -> "CpuState":
        sessions = {None: self._session} | self._tail_sessions
        return CpuState(sessions, self._weights, self._states, rows, capacity)

    def open_tails(self, bundle: Bundle) -> None:
        """Has it run the tails as a GPU does, so that they can be checked."""
        self.tails = bundle.manifest.tails
        for name in self.tails:
            graph = bundle.path / TAIL_FILES[name]
            self._tail_sessions[name] = open_session(graph, session_options(1), _PROVIDER, {})

    def close(self) -> None:
        self._session = None
        self._weights.close()
        if self._shared:
            self._shared.close()
            self._shared = None

    def _open(
        self, graph: Path, change: Callable[[ort.SessionOptions], None] = lambda options: None
    ) -> ort.InferenceSession:
        options = session_options(self._threads)
        options.enable_mem_reuse = False  # 5% faster on small models; memory is still pooled
        # On the CPU, that fused operator takes five times as long as the two that it replaces.
        disabled = "optimization.disable_specified_optimizers"
        options.add_session_config_entry(disabled, "SkipLayerNormFusion")
        if self._is_encoder:
            options.enable_mem_pattern = False  # or a repeated shape takes its memory twice
        change(options)
        return self._weights.read_by(
            lambda: open_session(graph, options, _PROVIDER, {}, self._content)
        )


class CpuState:
    def __init__(
        self,
        sessions: Sessions,
        weights: MappedFile,
        states: tuple[StateSpec, ...],
        rows: int,
        capacity: int,
    ) -> None:
        self._sessions, self._weights, self._states = sessions, weights, states
        self._pages: dict[StateSpec, mmap.mmap] = {}
        self._buffers: dict[StateSpec, np.ndarray] = {}
        self._lay_out(rows, capacity, {})

    def bind(
        self,
        rows: range,
        inputs: list[Buffer],
        outputs: list[Buffer],
        repeated: bool,
        tail: Tail | None = None,
    ) -> "CpuCall":
        views = {state: buffer[rows.start : rows.stop] for state, buffer in self._buffers.items()}
        return CpuCall(self._sessions, self._weights, views, inputs, outputs, tail)

    def reused(self, rows: int, capacity: int, homes: Mapping[StateSpec, StateSpec]) -> Self:
        (other := copy.copy(self))._lay_out(rows, capacity, homes)
        return other

    def clear_leads(self) -> None:
        for state, buffer in self._buffers.items():
            buffer[:, :, : state.lead] = 0

    def copy_row(self, row: int, source: "CpuState", source_row: int, length: int) -> None:
        for state, buffer in self._buffers.items():
            filled = slice(state.lead, state.lead + length)
            buffer[row, :, filled] = source._buffers[state][source_row, :, filled]

    def clear_row(self, row: int, start: int) -> None:
        for state, buffer in self._buffers.items():
            buffer[row, :, state.lead + start :] = 0

    def close(self) -> None:
        self._sessions, self._buffers, self._pages = {}, {}, {}

    def _lay_out(self, rows: int, capacity: int, homes: Mapping[StateSpec, StateSpec]) -> None:
        places = {state: homes.get(state, state) for state in self._states}
        sizes = {home: home.nbytes(rows, capacity) for home in places.values()}
        if (size := sum(sizes.values())) > (memory := psutil.virtual_memory().total):
            raise OutOfMemoryError(
                f"{rows:,} rows of {capacity:,} tokens need {size / 1e9:,.1f} GB of state, and "
                f"this machine has {memory / 1e9:,.1f} GB of memory. Use fewer rows or a smaller "
                "max_length."
            )
        for home, size in sizes.items():
            if (held := len(self._pages.get(home, b""))) < size:
                # It takes memory as positions fill, where NumPy's huge pages would take it all.
                self._pages[home] = mmap.mmap(-1, max(size, 2 * held), access=mmap.ACCESS_COPY)
        self._buffers = {
            state: np.ndarray(
                state.shape(rows, capacity), DTYPES[state.dtype].numpy, self._pages[home]
            )
            for state, home in places.items()
        }


class CpuCall:
    def __init__(
        self,
        sessions: Sessions,
        weights: MappedFile,
        states: dict[StateSpec, np.ndarray],
        inputs: list[Buffer],
        outputs: list[Buffer],
        tail: Tail | None,
    ) -> None:
        self._sessions, self._weights, self._states = sessions, weights, states
        self._inputs, self._outputs, self._tail = inputs, outputs, tail

    @property
    def arrays(self) -> Arrays:
        return self._own[0]

    def run(self, steps: int = 1) -> None:
        arrays, run = self._own
        run()
        for _ in range(1, steps):
            for name in (name for name in arrays if name.startswith(NEXT)):
                arrays[name.removeprefix(NEXT)][...] = arrays[name]
            run()

    def fetch(self, name: str, rows: Iterable[int]) -> None:
        """Every output is on the host already."""

    def start(self, fill: Callable[[Arrays], None]) -> Callable[[], Arrays]:
        arrays, run = self._bound()
        fill(arrays)
        run()
        return lambda: arrays

    @cached_property
    def _own(self) -> tuple[Arrays, Callable[[], None]]:
        return self._bound()

    def _bound(self) -> tuple[Arrays, Callable[[], None]]:
        """New arrays, and a step on them. The binding holds their bare addresses."""
        inputs, outputs = all_buffers(self._inputs, self._outputs, tail := self._tail)
        arrays = {b.name: np.empty(b.shape, b.dtype) for b in inputs + outputs}
        # One buffer as both past and present is what makes the operators work in place.
        reads = {b.name: arrays[b.name] for b in self._inputs}
        reads |= {state.input: view for state, view in self._states.items()}
        writes = {b.name: arrays[b.name] for b in self._outputs}
        writes |= {state.output: view for state, view in self._states.items()}
        model = partial(self._weights.read_by, _runner(self._sessions[None], reads, writes))
        if tail is None:
            return arrays, model
        sides = (
            {b.name: arrays[tail.buffer_of(b.name)] for b in side}
            for side in (tail.inputs, tail.outputs)
        )
        finish = _runner(self._sessions[tail.name], *sides)

        def both() -> None:
            model()
            finish()

        return arrays, both


def _runner(session: ort.InferenceSession, reads: Arrays, writes: Arrays) -> Callable[[], None]:
    binding = session.io_binding()
    try:
        for bind, arrays in (binding.bind_input, reads), (binding.bind_output, writes):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    except RuntimeError as error:
        raise BackendError(f"The graph does not match its manifest: {error}") from error
    return partial(run_bound, session, binding)
