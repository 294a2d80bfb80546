"""Driving the TensorRT builder. TensorRT and TensorRT-RTX share this API.

Polygraphy's loaders do not serve here. They fix the library once for the whole process, and their
logger, which TensorRT would keep, hides the build log and turns Ctrl-C into SIGTERM.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx_ir as ir

from engram_deploy.errors import BackendError, listing
from engram_deploy.progress import progress
from engram_deploy.runtimes.backends.tensorrt_log import Log, log_for

# The smallest, usual and largest size of each named axis.
Profile = dict[str, tuple[int, int, int]]


@dataclass(frozen=True)
class Compiled:
    engine: Any  # a buffer that TensorRT owns
    timing_cache: bytes  # empty from TensorRT-RTX
    kernels: list[str]  # the build log's line for each one, over all profiles


def compile_engine(
    trt: ModuleType,
    graph: Path,
    profiles: list[Profile],
    timing_cache: bytes,
    turing: bool,
    interrupted: Callable[[], bool],
) -> Compiled:
    """Gives up soon after `interrupted` turns true. `turing` is for TensorRT-RTX alone."""
    log = log_for(trt)
    log.clear()
    builder = log.start(trt.Builder, "builder")
    # Strongly typed: the graph alone decides each precision.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = log.check(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, log.logger)  # owns the weights until the build ends
    with progress("Parsing the graph"):
        if not parser.parse(_without_defaults(graph), str(graph)):
            errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise BackendError(f"TensorRT cannot parse {graph}: {listing(errors or log.problems)}")
    _check_inputs_are_used(network)
    for attention in _attentions(trt, network):
        attention.decomposable = True  # fused where the GPU has a kernel for the head size

    config = log.check(builder.create_builder_config(), "create a build configuration")
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and 1e-3 away from fp32
    config.max_aux_streams = 0  # side streams split fused kernels, and add waits to tiny steps
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    cache = None
    if trt.__name__ == "tensorrt_rtx":  # it times no kernels, and has deprecated the timing cache
        _configure_rtx(trt, config, turing, log)
    else:
        cache = _attach_timing_cache(config, timing_cache, log)
    for sizes in profiles:
        profile = _profile(builder, network, sizes, log)
        log.check(config.add_optimization_profile(profile) >= 0, "add a profile")

    with progress("Building the engine", total=1) as advance:
        monitor = _monitor(trt, advance, interrupted)  # named, so that it outlives the build
        config.progress_monitor = monitor
        engine = builder.build_serialized_network(network, config)
    if interrupted():
        raise BackendError("The build was interrupted.")
    log.check(engine, "build the engine")
    if unused := [message for message in log.problems if "unused input" in message.lower()]:
        raise BackendError(f"TensorRT would ignore an input of the graph: {listing(unused)}")
    saved_cache = b"" if cache is None else log.check(cache.serialize(), "save its timing cache")
    return Compiled(engine, bytes(saved_cache), list(log.kernels))


def _configure_rtx(trt: ModuleType, config: Any, turing: bool, log: Log) -> None:
    # An engine that may allocate while it runs cannot be captured as a CUDA graph.
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if turing:
        config.num_compute_capabilities = 1
        log.check(config.set_compute_capability(trt.ComputeCapability.SM75, 0), "target Turing")


def _without_defaults(graph: Path) -> bytes:
    """The parser would take an input that has a default for a constant."""
    model = ir.load(graph)  # the weights stay in their own file
    for value in model.graph.inputs:
        model.graph.initializers.pop(str(value.name), None)
        value.const_value = None
    return ir.to_proto(model).SerializeToString()


def _check_inputs_are_used(network: Any) -> None:
    """The parser drops operator inputs that it does not know, and the result is silently wrong."""
    layers = (network.get_layer(index) for index in range(network.num_layers))
    read = (layer.get_input(slot) for layer in layers for slot in range(layer.num_inputs))
    used = {tensor.name for tensor in read if tensor is not None}
    names = [network.get_input(index).name for index in range(network.num_inputs)]
    if sizing := [name for i, name in enumerate(names) if network.get_input(i).is_shape_tensor]:
        raise BackendError(f"The values of {listing(sizing)} decide a shape, which is unsupported.")
    if unused := [name for name in names if name not in used]:
        raise BackendError(
            f"TensorRT would ignore an unused input of the graph: {listing(unused)}."
        )


def _attentions(trt: ModuleType, network: Any) -> Iterator[Any]:
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer  # the bindings' way to downcast
            yield layer.attention


def _profile(builder: Any, network: Any, sizes: Profile, log: Log) -> Any:
    profile = log.check(builder.create_optimization_profile(), "create a profile")
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        axes = [
            sizes[tensor.get_dimension_name(axis)] if size < 0 else (size, size, size)
            for axis, size in enumerate(tensor.shape)
        ]
        profile.set_shape(tensor.name, *zip(*axes, strict=True))
    return profile


def _attach_timing_cache(config: Any, saved: bytes, log: Log) -> Any:
    """A cache from another GPU or version is only lost time, so the build starts an empty one."""
    cache = config.create_timing_cache(saved)
    if cache is None or not config.set_timing_cache(cache, False):
        cache = log.check(config.create_timing_cache(b""), "create a timing cache")
        log.check(config.set_timing_cache(cache, False), "use a timing cache")
    return cache


def _monitor(
    trt: ModuleType, advance: Callable[[float], None], interrupted: Callable[[], bool]
) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined]
        """Moves the bar with the outermost phase, and tells TensorRT when to stop."""

        def __init__(self) -> None:
            super().__init__()
            self._shares: dict[str, float] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._shares[phase_name] = 0 if parent_phase else 1 / num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            advance(self._shares.get(phase_name, 0))
            return not interrupted()

        def phase_finish(self, phase_name: str) -> None:
            self._shares.pop(phase_name, None)

    return Monitor()
