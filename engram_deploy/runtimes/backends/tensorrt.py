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
from engram_deploy.bundle.tails import TailName
from engram_deploy.errors import BackendError
from engram_deploy.runtimes.backends.base import Limits
from engram_deploy.runtimes.backends.device import Device, DeviceMemory
from engram_deploy.runtimes.backends.device_call import Binding
from engram_deploy.runtimes.backends.device_state import DeviceState
from engram_deploy.runtimes.backends.tensorrt_log import deferring_signals, log_for


class TensorRtBackend:
    name, graph_name = "tensorrt", GRAPH_FILE

    def __init__(
        self, bundle: Bundle, record: EngineRecord, trt: ModuleType, device: Device
    ) -> None:
        engines.check_target(bundle, record, str(device), device.capability)
        device.check_holds(sum(file.size for file in record.files.values()))
        self.limits = Limits(
            max_chunk=record.max_chunk,
            step_tokens=record.max_batch * record.max_chunk,
            step_cost=256,
            max_rows=record.max_batch,
            max_step=record.max_chunk,
            pass_tokens=device.pass_tokens,
            pass_chunk=record.max_chunk,
            pass_logits=1 << 27,
            queues=True,
        )
        self._trt, self._device, self._log = trt, device, log_for(trt)
        self._states, self._decodes = bundle.manifest.model.states, bundle.manifest.model.decodes
        self.ports = bundle.manifest.model.ports(bundle.graph().name)
        self.tails = {name: x for name, x in bundle.manifest.tails.items() if name in record.tails}
        self.identity = f"{device.identity} {record.digest}"
        self._is_rtx = record.library == "tensorrt-rtx"
        self._shared: dict[tuple[TailName | None, int], _Context] = {}  # by engine and profile
        self._rtx_configs: dict[TailName | None, Any] = {}
        self._kernel_caches: list[tuple[Any, Callable[[], None]]] = []  # each with its saving
        with deferring_signals(), device.current():
            self._runtime = self._log.start(trt.Runtime, "runtime")
            self._engines = {
                tail: self._load(engines.engine_path(bundle, record.library, tail))
                for tail in record.files
            }
            for state in self._states:
                if self._engines[None].get_aliased_input_tensor(state.output) != state.input:
                    raise BackendError(f"This TensorRT does not update {state.input} in place.")
            # Steps never overlap, so every context can work in the same scratch memory.
            size = max(engine.device_memory_size_v2 for engine in self._engines.values())
            self._scratch: DeviceMemory | None = DeviceMemory(device, size)
            for tail, file in record.files.items() if self._is_rtx else ():
                config = self._rtx_configs[tail] = self._configure_rtx(self._engines[tail])
                self._keep_kernels(config, engines.runtime_cache_path(file, str(device)))

    def allocate(self, rows: int, capacity: int) -> DeviceState:
        captures = not self._is_rtx
        return DeviceState(self._device, self._prepare, self._states, rows, capacity, captures)

    def close(self) -> None:
        with self._device.current():  # in the order that TensorRT needs
            self._device.synchronize()  # a job that was given up may have left steps running
            self._shared.clear()
            for _, save in self._kernel_caches:
                save()
            self._rtx_configs, self._kernel_caches, self._engines = {}, [], {}
            self._runtime = self._scratch = None

    def _load(self, path: Path) -> Any:
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            engine = self._runtime.deserialize_cuda_engine(content)
        return self._log.check(engine, "load the engine (if it is foreign, rebuild it)")

    def _configure_rtx(self, engine: Any) -> Any:
        """TensorRT-RTX swaps kernels as it specialises them, so it must capture its own graphs."""
        trt = self._trt
        config = self._log.check(engine.create_runtime_config(), "configure its runtime")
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
        save = weakref.finalize(self, _save_cache, cache, self._device, path)
        self._kernel_caches.append((cache, save))  # it must outlive the contexts

    def _prepare(
        self, tail: TailName | None, inputs: list[Binding], outputs: list[Binding], captured: bool
    ) -> Callable[[], None]:
        decodes = self._decodes and tail is None  # any other engine has one profile
        single = decodes and next(t.shape[1] for t in inputs if t.name == INPUT_IDS) == 1
        key = tail, DECODE_PROFILE if single else PREFILL_PROFILE
        if captured:  # the graph depends on its context, which nothing else may then change
            return partial(self._context(*key).enqueue, inputs, outputs)
        if key not in self._shared:
            self._shared[key] = self._context(*key)
        return partial(self._shared[key].enqueue, inputs, outputs)

    def _context(self, tail: TailName | None, profile: int) -> "_Context":
        user_managed = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._log.check(
            self._engines[tail].create_execution_context(self._rtx_configs.get(tail, user_managed)),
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
