"""The TensorRT backend, for both TensorRT and TensorRT-RTX."""

import mmap
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from engram_deploy.bundle import Bundle, engines
from engram_deploy.bundle.engines import DECODE_PROFILE, PREFILL_PROFILE, EngineRecord
from engram_deploy.bundle.manifest import GRAPH_FILE
from engram_deploy.bundle.ports import INPUT_IDS
from engram_deploy.bundle.staging import staged_file
from engram_deploy.errors import BackendError
from engram_deploy.runtimes.backends.base import Limits
from engram_deploy.runtimes.backends.device import Device, DeviceMemory
from engram_deploy.runtimes.backends.device_state import Binding, DeviceState
from engram_deploy.runtimes.backends.tensorrt_log import deferring_signals, log_for


class TensorRtBackend:
    name, graph_name = "tensorrt", GRAPH_FILE

    def __init__(
        self, bundle: Bundle, record: EngineRecord, trt: ModuleType, device: Device
    ) -> None:
        engines.check_target(bundle, record, str(device), device.capability)
        device.check_holds(record.file.size)
        self.limits = Limits(
            max_chunk=record.max_chunk,
            step_tokens=record.max_batch * record.max_chunk,
            step_cost=256,
            max_rows=record.max_batch,
            max_step=record.max_chunk,
        )
        self._trt, self._device, self._log = trt, device, log_for(trt)
        self._states, self._decodes = bundle.manifest.model.states, bundle.manifest.model.decodes
        self.ports = bundle.manifest.model.ports(bundle.graph().name)
        self._shared: dict[int, _Context] = {}  # by profile
        self._save_kernels: Callable[[], None] = lambda: None
        with deferring_signals(), device.current():
            self._runtime = self._log.start(trt.Runtime, "runtime")
            self._engine = self._load(bundle, record)
            # Steps never overlap, so every context can work in the same scratch memory.
            self._scratch: DeviceMemory | None = DeviceMemory(
                device, self._engine.device_memory_size_v2
            )
            self._rtx_config = None
            if record.library == "tensorrt-rtx":
                self._rtx_config = self._configure_rtx()
                self._keep_kernels(
                    self._rtx_config, engines.runtime_cache_path(record, str(device))
                )

    def allocate(self, rows: int, capacity: int) -> DeviceState:
        captures = self._rtx_config is None
        return DeviceState(self._device, self._prepare, self._states, rows, capacity, captures)

    def close(self) -> None:
        with self._device.current():  # in the order that TensorRT needs
            self._shared.clear()
            self._save_kernels()
            self._rtx_config = self._runtime_cache = self._engine = None
            self._runtime = self._scratch = None

    def _load(self, bundle: Bundle, record: EngineRecord) -> Any:
        with (
            engines.engine_path(bundle, record.library).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            engine = self._runtime.deserialize_cuda_engine(content)
        self._log.check(engine, "load the engine (if it is foreign, rebuild it)")
        for state in self._states:
            if engine.get_aliased_input_tensor(state.output) != state.input:
                raise BackendError(f"This TensorRT does not update {state.input} in place.")
        return engine

    def _configure_rtx(self) -> Any:
        """TensorRT-RTX swaps kernels as it specialises them, so it must capture its own graphs."""
        trt = self._trt
        config = self._log.check(self._engine.create_runtime_config(), "configure its runtime")
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        return config

    def _keep_kernels(self, config: Any, path: Path) -> None:
        """Without a runtime cache, each process would compile the engine's kernels again."""
        cache = self._log.check(config.create_runtime_cache(), "create a runtime cache")
        with suppress(OSError):
            cache.deserialize(path.read_bytes())  # it leaves out a damaged or outdated one
        self._log.check(config.set_runtime_cache(cache), "use a runtime cache")
        self._runtime_cache = cache  # it must outlive the contexts
        self._save_kernels = weakref.finalize(self, _save_cache, cache, self._device, path)

    def _prepare(
        self, inputs: list[Binding], outputs: list[Binding], captured: bool
    ) -> Callable[[], None]:
        single = self._decodes and next(t.shape[1] for t in inputs if t.name == INPUT_IDS) == 1
        profile = DECODE_PROFILE if single else PREFILL_PROFILE
        if captured:  # the graph depends on its context, which nothing else may then change
            return partial(self._context(profile).enqueue, inputs, outputs)
        if profile not in self._shared:
            self._shared[profile] = self._context(profile)
        return partial(self._shared[profile].enqueue, inputs, outputs)

    def _context(self, profile: int) -> "_Context":
        user_managed = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._log.check(
            self._engine.create_execution_context(self._rtx_config or user_managed),
            "create an execution context",
        )
        selected = context.set_optimization_profile_async(profile, self._device.stream)
        self._log.check(selected, "select a profile")
        assert self._scratch is not None
        context.set_device_memory(self._scratch.address, self._scratch.size)
        return _Context(context, self._device.stream, self._log.check)


class _Context:
    def __init__(self, context: Any, stream: int, check: Callable[[Any, str], Any]) -> None:
        self._context, self._stream, self._check = context, stream, check
        self._bound: list[Binding] | None = None

    def enqueue(self, inputs: list[Binding], outputs: list[Binding]) -> None:
        context = self._context
        if self._bound is not inputs:
            self._bound = None
            for t in inputs:
                self._check(context.set_input_shape(t.name, t.shape), f"take {t.name} as {t.shape}")
            for t in inputs + outputs:
                self._check(context.set_tensor_address(t.name, t.address), f"bind {t.name}")
            self._bound = inputs
        self._check(context.execute_async_v3(self._stream), "run the engine")


def _save_cache(cache: Any, device: Device, path: Path) -> None:
    """Runs when the backend is closed or dropped, or when Python exits."""
    with device.current():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged_file(path) as unfinished:
                unfinished.write_bytes(cache.serialize() or b"")
        except OSError as error:
            warnings.warn(f"The next load will compile its kernels again: {error}", stacklevel=1)
