"""A bundle's TensorRT engines, and the records that say what each was built from and for."""

import hashlib
import importlib
import importlib.util
import platform
from pathlib import Path
from types import ModuleType
from typing import get_args

from pydantic import Field, PositiveInt

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.digests import matches
from engram_deploy.bundle.manifest import ENGINES_FOLDER, GRAPH_FILE, WEIGHTS_FILE, FileRecord
from engram_deploy.bundle.paths import user_cache
from engram_deploy.bundle.tails import TAIL_FILES, TailName
from engram_deploy.errors import BackendError, BundleError, pip_install
from engram_deploy.models.spec import Frozen
from engram_deploy.options import Library

# TensorRT-RTX finishes compiling on the GPU that runs the engine, so one engine serves many. Only
# Turing, which is compute capability 7.5, needs its own.
TURING = 75
TURING_GPUS, LATER_RTX_GPUS = "Turing RTX GPUs", "RTX GPUs from Ampere on"
PREFILL_PROFILE, DECODE_PROFILE = 0, 1


class EngineRecord(Frozen):
    library: Library
    version: str
    platform: str
    target: str  # the GPU that it was built for
    model_digest: str  # of the graph and the weights
    max_batch: PositiveInt
    max_chunk: PositiveInt
    file: FileRecord
    tails: dict[TailName, FileRecord] = Field(default_factory=dict)  # each has an engine of its own

    @property
    def files(self) -> dict[TailName | None, FileRecord]:
        return {None: self.file} | self.tails

    @property
    def digest(self) -> str:
        """Of all the code that loading it would run."""
        return " ".join(file.sha256 for file in self.files.values())

    def __str__(self) -> str:
        return (
            f"by {self.library} {self.version} for {self.target}, up to {self.max_batch} rows and "
            f"{self.max_chunk:,} tokens a step"
        )


def installed_libraries() -> list[Library]:
    return [name for name in get_args(Library) if importlib.util.find_spec(name.replace("-", "_"))]


def import_library(name: Library) -> ModuleType:
    try:
        trt = importlib.import_module(name.replace("-", "_"))
    except (ImportError, OSError) as error:
        raise BackendError(f"Cannot import {name} ({error}). Run `{pip_install(name)}`.") from error
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 15):
        raise BackendError(f"TensorRT {trt.__version__} is too old: run `{pip_install(name)}`.")
    return trt


def engine_path(bundle: Bundle, library: Library, tail: TailName | None = None) -> Path:
    return bundle.path / ENGINES_FOLDER / ".".join(filter(None, [library, tail, "engine"]))


def record_path(bundle: Bundle, library: Library) -> Path:
    return engine_path(bundle, library).with_suffix(".json")


def built_libraries(bundle: Bundle) -> list[Library]:
    paths = {
        name: (engine_path(bundle, name), record_path(bundle, name)) for name in get_args(Library)
    }
    return [name for name in paths if any(path.exists() for path in paths[name])]


def model_digest(bundle: Bundle) -> str:
    files = bundle.manifest.files
    tails = (TAIL_FILES[tail] for tail in bundle.manifest.tails)
    digests = [files[name].sha256 for name in (GRAPH_FILE, WEIGHTS_FILE, *tails)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def this_platform() -> str:
    return f"{platform.system()} {platform.machine()}"


def read_record(bundle: Bundle, library: Library) -> EngineRecord:
    """The record of an engine that is whole and belongs to this bundle."""
    path = engine_path(bundle, library)
    try:
        record = EngineRecord.model_validate_json(record_path(bundle, library).read_bytes())
        size = path.stat().st_size
    except (OSError, ValueError):
        raise needs_rebuild(bundle, library, "or its record is missing or damaged") from None
    if record.library != library or record.model_digest != model_digest(bundle):
        raise needs_rebuild(bundle, library, "is stale: it was built from another graph or weights")
    if size != record.file.size:
        raise needs_rebuild(
            bundle, library, f"is truncated: {size:,} of {record.file.size:,} bytes"
        )
    return record


def check_loadable(bundle: Bundle, record: EngineRecord, version: str) -> None:
    """TensorRT trusts what it is given, so the whole file is checked before it sees a byte."""
    for built, here in (record.version, version), (record.platform, this_platform()):
        if built != here:
            raise needs_rebuild(
                bundle, record.library, f"was built for {built}, and this is {here}"
            )
    for tail, file in record.files.items():
        path = engine_path(bundle, record.library, tail)
        if not (path.is_file() and matches(path, file)):
            part = f"has a part, {path.name}, that " if tail else ""
            raise needs_rebuild(bundle, record.library, f"{part}does not match its digest")


def check_supported(library: Library, gpu: str, capability: int) -> None:
    if library == "tensorrt-rtx" and not hasattr(
        import_library(library).ComputeCapability, f"SM{capability}"
    ):
        raise BackendError(
            f"TensorRT-RTX does not support {gpu}. Run `{pip_install('tensorrt')}` and build with "
            "--library tensorrt, or use --backend cuda."
        )


def check_target(bundle: Bundle, record: EngineRecord, gpu: str, capability: int) -> None:
    check_supported(record.library, gpu, capability)
    if record.library == "tensorrt":
        fits, target = record.target == gpu, record.target
    else:
        target = TURING_GPUS if record.target == TURING_GPUS else LATER_RTX_GPUS
        fits = (target == TURING_GPUS) == (capability == TURING)
    if not fits:
        raise needs_rebuild(bundle, record.library, f"was built for {target}, and this is {gpu}")


def needs_rebuild(bundle: Bundle, library: Library, problem: str) -> BundleError:
    return BundleError(
        f"The engine {engine_path(bundle, library)} {problem}. "
        "Rebuild it with `engram-deploy build`."
    )


def built_here_marker(record: EngineRecord) -> Path:
    """Exists if this user built the engine."""
    return user_cache("built-engines", record.digest)


def runtime_cache_path(engine: FileRecord, gpu: str) -> Path:
    """Where TensorRT-RTX's compiled kernels are kept. They are code, so no bundle brings them."""
    return user_cache("runtime-caches", f"{engine.sha256} {gpu}")
