"""The CUDA backend: ONNX Runtime's CUDA provider, on this package's buffers and stream."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnxruntime as ort

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.manifest import CUDA_GRAPH_FILE, PORTABLE_GRAPH_FILE, WEIGHTS_FILE
from engram_deploy.bundle.ports import CACHE_WINDOW
from engram_deploy.bundle.tails import TAIL_FILES, TailName
from engram_deploy.errors import BackendError, listing, pip_install
from engram_deploy.runtimes.backends.base import Limits
from engram_deploy.runtimes.backends.device import Device
from engram_deploy.runtimes.backends.device_call import Binding
from engram_deploy.runtimes.backends.device_state import DeviceState
from engram_deploy.runtimes.backends.ort_session import open_session, run_bound, session_options

PROVIDER = "CUDAExecutionProvider"
DEVICE_TYPE = "cuda"
# CUDA has kernels for these, so one on the CPU is arithmetic on shapes, which belongs there.
_SHAPE_OPERATORS = {
    *("Shape", "Cast", "Concat", "Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Expand"),
    *("Add", "Sub", "Mul", "Div", "Min", "Max", "Equal", "Where"),
}


class CudaBackend:
    name = "cuda"
    limits = Limits(
        max_chunk=256, step_tokens=2048, step_cost=256, pass_logits=1 << 27, queues=True
    )

    def __init__(self, bundle: Bundle, device: Device, threads: int | None) -> None:
        device.check_holds(bundle.manifest.files[WEIGHTS_FILE].size)
        model, graph = bundle.manifest.model, bundle.graph(CUDA_GRAPH_FILE, PORTABLE_GRAPH_FILE)
        self._device, self._states = device, model.states
        self._captures = model.kind == "decoder" or model.replays
        self.graph_name, self.ports = graph.name, model.ports(graph.name)
        self.tails, self.identity = bundle.manifest.tails, f"{device.identity} {ort.__version__}"
        # Attention that is not fused holds each token's scores against its whole row.
        tokens = self.limits.step_tokens if self.ports.has(CACHE_WINDOW) else device.pass_tokens
        self.limits = replace(self.limits, pass_tokens=tokens, pass_chunk=tokens)
        self._sessions: dict[TailName | None, ort.InferenceSession] = {
            name: open_cuda_session(bundle.path / TAIL_FILES[name], device, 1, cudnn=False)
            for name in self.tails
        }
        self._sessions[None] = open_cuda_session(graph, device, threads)
        self._options = ort.RunOptions()
        # A run only enqueues its kernels, so that we can capture it. ONNX Runtime's own graphs
        # belong to one thread, refuse an If, and are never freed.
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def allocate(self, rows: int, capacity: int) -> DeviceState:
        return DeviceState(
            self._device, self._prepare, self._states, rows, capacity, self._captures
        )

    def close(self) -> None:
        with self._device.current():
            self._device.synchronize()  # a job that was given up may have left steps running
            self._sessions = {}

    def _prepare(
        self, tail: TailName | None, inputs: list[Binding], outputs: list[Binding], captured: bool
    ) -> Callable[[], None]:
        binding = (session := self._sessions[tail]).io_binding()
        for bind, tensors in (binding.bind_input, inputs), (binding.bind_output, outputs):
            for t in tensors:
                element = DTYPES[t.dtype].onnx
                bind(t.name, DEVICE_TYPE, self._device.index, element, t.shape, t.address)
        return partial(run_bound, session, binding, self._options)


def open_cuda_session(
    graph: Path, device: Device, threads: int | None, cudnn: bool = True
) -> ort.InferenceSession:
    """Without cuDNN, reductions take the kernels that the dry run shows to be fit for capture."""
    if PROVIDER not in ort.get_available_providers():
        raise BackendError(
            "This ONNX Runtime has no CUDA provider. Run `pip uninstall -y onnxruntime "
            f"onnxruntime-gpu && {pip_install('cuda')}`."
        )
    with contextlib.redirect_stdout(sys.stderr):  # it prints what it cannot find
        ort.preload_dlls()
    options = session_options(threads or 1)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # With this, a quantised matrix is multiplied as it is stored, by any number of rows.
    options.add_session_config_entry("ep.cuda.fpa_intb_gemm", "1")
    # Or a large int8 step would run one way at first, and then find no kernel as it is captured.
    options.add_session_config_entry("ep.cuda.fpa_intb_dequant_gemm_min_m", "0")
    # It would turn the graph's Slices back into the Splits that cost more launches.
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", "GatherSliceToSplitFusion"
    )
    # The arena grows by doubling, which suits activations and would waste a large table's memory.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False  # or the second run of a shape, the captured one, allocates
    settings = {
        "user_compute_stream": str(device.stream),
        "use_tf32": 0,  # on by default, and 1e-3 away from fp32
        "enable_cudnn": int(cudnn),
    }
    if device.index:  # given any, ONNX Runtime warns on stderr that it has no plugin for it
        settings["device_id"] = device.index
    with device.current():
        session = open_session(graph, options, PROVIDER, settings)
    if misplaced := compute_elsewhere(session, PROVIDER):
        raise BackendError(
            f"ONNX Runtime {ort.__version__} has no CUDA kernel for {listing(misplaced)}, and "
            "would run it on the CPU. Use --backend cpu, or export for TensorRT."
        )
    return session


def compute_elsewhere(session: ort.InferenceSession, provider: str) -> list[str]:
    parts = (p for p in session.get_provider_graph_assignment_info() if p.ep_name != provider)
    return sorted({node.op_type for part in parts for node in part.get_nodes()} - _SHAPE_OPERATORS)
