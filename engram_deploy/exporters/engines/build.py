"""A build from end to end: check the bundle, compile an engine, and record it."""

import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, get_args

import psutil

from engram_deploy.bench.timing import peak_memory
from engram_deploy.bundle import Bundle, PathLike, engines, record_file
from engram_deploy.bundle.engines import EngineRecord
from engram_deploy.bundle.hub import locate_bundle
from engram_deploy.bundle.manifest import WEIGHTS_FILE, Manifest
from engram_deploy.bundle.staging import staged_file
from engram_deploy.bundle.tails import MAX_LISTED, TAIL_FILES
from engram_deploy.errors import (
    BackendError,
    BundleError,
    EngramDeployError,
    InputError,
    listing,
    pip_install,
)
from engram_deploy.exporters.engines.builder import Profile, compile_engine
from engram_deploy.models.spec import Frozen
from engram_deploy.options import Library
from engram_deploy.plugins.kernel import compile_ptx
from engram_deploy.progress import progress
from engram_deploy.runtimes.backends.device import Device, gpu_problem, open_device
from engram_deploy.runtimes.backends.tensorrt_log import deferring_signals
from engram_deploy.runtimes.inputs import whole_number
from engram_deploy.runtimes.model import check_on_first_use, open_model

MAX_BATCH = 4096
_BUILD_COPIES = 2
_DEFAULT_CHUNK = 256
_USUAL_WINDOW = 1024
_DEFAULT_UNCUT = 2048  # attention's scratch memory grows with the square of it


class BuiltEngine(Frozen):
    """What `build_engine` returns.

    Attributes:
        path: The engine's file.
        record: What it was built with and for: `library`, `version`, `platform`, `target`,
            `max_batch` and `max_chunk`.
        seconds: How long the build took.
        peak_memory_bytes: The peak memory of the whole process.
        kernels: The names of the kernels in a decode step. Empty if the build log has none.
        self_checked: Whether the engine has passed its self-check, which needs a GPU that it suits.
    """

    path: Path
    record: EngineRecord
    seconds: float
    peak_memory_bytes: int
    kernels: list[str]
    self_checked: bool


def build_engine(
    bundle: PathLike,
    *,
    max_batch: int = 8,
    max_chunk: int | None = None,
    library: Library | None = None,
    device: int = 0,
    turing: bool | None = None,
) -> BuiltEngine:
    """Builds a TensorRT engine, and stores it in the bundle. See docs/gpu.md#tensorrt.

    Args:
        bundle: The folder or Hugging Face id of a bundle exported with `target="tensorrt"`.
        max_batch: The most sequences that the engine runs at once, up to 4,096.
        max_chunk: The most tokens of each sequence in one step. A decoder takes longer prompts in
            chunks, and any other model's input must fit in one. It defaults to 256 for a model that
            can generate, and otherwise to 2,048. It never exceeds the context length.
        library: "tensorrt", which needs the GPU, or "tensorrt-rtx", which builds without one. It
            defaults to the first of these that is installed.
        device: The index of the GPU to build for.
        turing: Whether TensorRT-RTX builds for Turing (RTX 20) GPUs instead of later ones. By
            default, it does if this machine has a Turing GPU.

    Returns:
        A `BuiltEngine`.

    Raises:
        InputError: The bundle was exported for ONNX Runtime, or an option is invalid.
        BundleError: The bundle is missing or damaged, or the engine cannot be written to it.
        BackendError: The library or the GPU is missing, it cannot build this bundle, or the engine
            fails its self-check.
    """
    opened, start = Bundle.open(locate_bundle(bundle)), time.perf_counter()
    manifest = opened.manifest
    if manifest.options.target != "tensorrt":
        raise InputError(
            f"{opened.path} was exported for {manifest.options.target}, whose operators TensorRT "
            "cannot parse. Export it again with --target tensorrt."
        )
    max_batch = whole_number(max_batch, "max_batch", 1, MAX_BATCH)
    max_chunk = _chunk(manifest, max_chunk)
    library = _library(manifest, library)
    trt = engines.import_library(library)
    gpu = _gpu(library, device := whole_number(device, "device", 0))
    turing = _for_turing(manifest, library, turing, device)
    _check_memory(manifest.files[WEIGHTS_FILE].size, gpu)
    with progress("Checking digests"):
        opened.check_digests()
    if manifest.options.hash == "plugin" and gpu:
        from engram_deploy.plugins import tensorrt_plugin

        tensorrt_plugin.embed(compile_ptx(gpu))

    path = engines.engine_path(opened, library)
    cache_path = path.with_suffix(".timing")
    try:
        path.parent.mkdir(exist_ok=True)
        cache = (
            cache_path.read_bytes() if _built_here(opened, library) and cache_path.exists() else b""
        )
        sizes = profiles(manifest, max_batch, max_chunk)
        with deferring_signals() as interrupted, gpu.current() if gpu else nullcontext():
            tail_sizes = [tail_profile(max_batch, max_chunk)]
            tails = {
                name: compile_engine(
                    trt, opened.path / TAIL_FILES[name], tail_sizes, b"", turing, interrupted
                )
                for name in manifest.tails
                if not (turing and name == "pool")  # Turing has no fp32 product, so the host pools
            }
            compiled = compile_engine(trt, opened.graph(), sizes, cache, turing, interrupted)
        with deferring_signals():  # an engine must not be left beside the record of another
            _replace(opened, path, compiled.engine)
            for name, tail in tails.items():
                _replace(opened, engines.engine_path(opened, library, name), tail.engine)
            record = EngineRecord(
                library=library,
                version=trt.__version__,
                platform=engines.this_platform(),
                target=str(gpu or (engines.TURING_GPUS if turing else engines.LATER_RTX_GPUS)),
                model_digest=engines.model_digest(opened),
                max_batch=max_batch,
                max_chunk=max_chunk,
                file=record_file(path),
                tails={n: record_file(engines.engine_path(opened, library, n)) for n in tails},
            )
            content = record.model_dump_json(indent=1).encode()
            _replace(opened, engines.record_path(opened, library), content)
            if compiled.timing_cache:
                _replace(opened, cache_path, compiled.timing_cache)
    except OSError as error:
        raise BundleError(f"Cannot write the engine into {opened.path}: {error}.") from error
    with suppress(OSError):  # without the marker, `auto` says why it passes the engine over
        marker = engines.built_here_marker(record)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    seconds, is_checked = time.perf_counter() - start, _runs_here(opened, record, device)
    if is_checked:
        with open_model(opened, "tensorrt", None, device) as model:
            check_on_first_use(model)
    last_profile = f"_myl{len(sizes) - 1}_" if sizes[1:] else "_myl"
    return BuiltEngine(
        path=path,
        record=record,
        seconds=seconds,
        peak_memory_bytes=peak_memory(),
        kernels=[k for k in compiled.kernels if last_profile in k],
        self_checked=is_checked,
    )


def _runs_here(bundle: Bundle, record: EngineRecord, index: int) -> bool:
    """TensorRT-RTX may build without a GPU, or for another kind than this machine's."""
    if gpu_problem(index):
        return False
    try:
        engines.check_target(bundle, record, str(gpu := open_device(index)), gpu.capability)
    except EngramDeployError:
        return False
    return True


def _check_memory(weights: int, gpu: Device | None) -> None:
    if gpu:
        gpu.check_holds(weights)
    if _BUILD_COPIES * weights > (memory := psutil.virtual_memory().total):
        raise BackendError(
            f"A build holds the {weights / 1e9:,.1f} GB of weights at least {_BUILD_COPIES} times, "
            f"and this machine has {memory / 1e9:,.1f} GB. Export with --tables-on host."
        )


def _chunk(manifest: Manifest, asked: int | None) -> int:
    context = manifest.options.max_length
    if asked is not None:
        return min(whole_number(asked, "max_chunk", 1), context)
    return min(_DEFAULT_CHUNK if manifest.model.decodes else _DEFAULT_UNCUT, context)


def _library(manifest: Manifest, asked: Library | None) -> Library:
    if asked not in (None, *get_args(Library)):
        raise InputError(f"Unknown library {asked!r}. Choose from {listing(get_args(Library))}.")
    library = asked or next(iter(engines.installed_libraries()), None)
    if library is None:
        raise BackendError(
            f"Building needs TensorRT. Run `{pip_install('tensorrt')}`, or for RTX cards "
            f"`{pip_install('tensorrt-rtx')}`."
        )
    if library == "tensorrt-rtx" and manifest.options.hash == "plugin":
        # Its parser would not raise: it aborts the process.
        raise BackendError(
            "TensorRT-RTX cannot load plugins. Build with the tensorrt library, or export without "
            "--hash plugin."
        )
    return library


def _gpu(library: Library, index: int) -> Device | None:
    if library == "tensorrt-rtx":
        return None
    if problem := gpu_problem(index):
        raise BackendError(
            f"{problem} TensorRT builds on the GPU that it will run on; only "
            "--library tensorrt-rtx builds without one."
        )
    return open_device(index)


def _for_turing(manifest: Manifest, library: Library, asked: bool | None, index: int) -> bool:
    if library == "tensorrt":
        if asked:
            raise InputError("--turing is for tensorrt-rtx. TensorRT builds for the GPU it is on.")
        return False
    if asked is None:
        asked = gpu_problem(index) is None and open_device(index).capability == engines.TURING
    if asked and (manifest.options.precision != "fp16" or manifest.options.weights):
        raise BackendError(
            "On Turing GPUs, TensorRT-RTX multiplies only fp16 matrices. Export with --precision "
            "fp16 and without --weights, or build for later GPUs with --no-turing."
        )
    return asked


def _built_here(bundle: Bundle, library: Library) -> bool:
    """A timing cache can hold compiled kernels, so one that came with the bundle is not read."""
    try:
        return engines.built_here_marker(engines.read_record(bundle, library)).exists()
    except BundleError:
        return False


def profiles(manifest: Manifest, max_batch: int, max_chunk: int) -> list[Profile]:
    """Prefill first and decode second, as `engines` numbers them."""
    rows = (1, 1, max_batch)
    usual = min(max_chunk, _DEFAULT_CHUNK)
    capacity = manifest.model.capacity or manifest.options.max_length
    shared = {"batch": rows, "window": (1, min(capacity, _USUAL_WINDOW), capacity)}
    prefill = shared | {"length": (1, usual, max_chunk), "wanted": (1, 1, max_chunk)}
    if manifest.model.kind == "encoder":
        prefill |= dict.fromkeys(["wanted", "wanted_logits"], prefill["length"])
        prefill["rows"] = rows
    decode = shared | {"length": (1, 1, 1), "wanted": (1, 1, 1)}
    return [prefill, decode] if manifest.model.decodes else [prefill]


def tail_profile(max_batch: int, max_chunk: int) -> Profile:
    most = {"batch": max_batch, "wanted": max_chunk, "biased": MAX_LISTED}
    most["picked"] = max(max_chunk, MAX_LISTED)
    return {axis: (1, 1 if axis == "biased" else size, size) for axis, size in most.items()}


def _replace(bundle: Bundle, path: Path, content: Any) -> None:
    """An engine holds the weights, so it is no more readable than they are."""
    with staged_file(path, like=bundle.path / WEIGHTS_FILE) as unfinished:
        unfinished.write_bytes(content)
