"""Which backends work on this machine, and what would mend those that do not."""

import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from engram_deploy.bundle import engines
from engram_deploy.errors import BackendError
from engram_deploy.models.spec import Frozen
from engram_deploy.runtimes.backends.device import Device, gpu_problem, open_device
from engram_deploy.runtimes.backends.tensorrt_log import log_for

_PACKAGES = (
    *("engram-deploy", "torch", "onnx", "onnxruntime", "onnxruntime-gpu", "polygraphy"),
    *("tensorrt", "tensorrt-rtx", "cuda-bindings", "nvidia-cuda-nvrtc"),
)
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install"
_DRIVER = (
    "Install it (on Ubuntu, `sudo ubuntu-drivers install`) and check it with `nvidia-smi`. "
    "In Docker, add `--gpus all`."
)


class BackendHealth(Frozen):
    works: bool
    problem: str | None = None  # with the command that mends it
    limit: str | None = None  # of one that works


class Diagnosis(Frozen):
    platform: str
    gpus: list[str]
    driver: str | None  # the newest CUDA that it supports
    versions: dict[str, str | None]
    clashes: list[str]
    backends: dict[str, BackendHealth]


def diagnose() -> Diagnosis:
    versions = {name: _version(name) for name in _PACKAGES}
    devices: list[Device] = []
    while gpu_problem(len(devices)) is None:
        devices.append(open_device(len(devices)))
    cuda_version = devices[0].cuda_version if devices else None
    return Diagnosis(
        platform=f"{engines.this_platform()}, Python {platform.python_version()}",
        gpus=[f"{device}, {device.total_memory / 1e9:.0f} GB" for device in devices],
        driver="CUDA {}.{}".format(*cuda_version) if cuda_version else None,
        versions=versions,
        clashes=clashes(versions, cuda_version),
        backends={
            "cpu": _health(_try_cpu),
            "cuda": _health(_try_cuda),
            "tensorrt": _health(_try_tensorrt),
        },
    )


def clashes(versions: dict[str, str | None], cuda_version: tuple[int, int] | None) -> list[str]:
    found = []
    if versions["onnxruntime"] and versions["onnxruntime-gpu"]:
        found.append(
            "onnxruntime and onnxruntime-gpu overwrite each other's files. "
            f"Run `{_REINSTALL} onnxruntime-gpu`."
        )
    nvrtc = versions["nvidia-cuda-nvrtc"]
    if nvrtc and cuda_version and tuple(map(int, nvrtc.split(".")[:2])) > cuda_version:
        found.append(
            "NVRTC is newer than the driver, which would reject the hash plugin. "
            "Run `pip install 'nvidia-cuda-nvrtc=={}.{}.*'`.".format(*cuda_version)
        )
    return found


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _health(attempt: Callable[[], str | None]) -> BackendHealth:
    try:
        limit = attempt()
    except BackendError as error:
        return BackendHealth(works=False, problem=str(error))
    except Exception as error:  # a broken install can raise anything
        problem = f"{type(error).__name__}: {error}. Run `{_REINSTALL} onnxruntime-gpu`."
        return BackendHealth(works=False, problem=problem)
    return BackendHealth(works=True, limit=limit)


def _gpu() -> Device:
    if problem := gpu_problem():
        raise BackendError(f"{problem} {_DRIVER}" if "driver" in problem else problem)
    return open_device(0)


def _try_cpu() -> None:
    from engram_deploy.runtimes.backends.ort_session import open_session, session_options

    _run_sample(lambda graph: open_session(graph, session_options(1), "CPUExecutionProvider", {}))


def _try_cuda() -> None:
    device = _gpu()
    from engram_deploy.runtimes.backends.cuda import open_cuda_session

    _run_sample(lambda graph: open_cuda_session(graph, device, 1))


def _run_sample(open_graph: Callable[[Path], Any]) -> None:
    from onnxruntime.datasets import get_example

    session = open_graph(Path(get_example("sigmoid.onnx")))
    (result,) = session.run(None, {"x": np.zeros((3, 4, 5), np.float32)})
    if not np.allclose(result, 0.5):
        raise RuntimeError("a sample graph gave a wrong result")


def _try_tensorrt() -> str | None:
    library = (engines.installed_libraries() or ["tensorrt"])[0]
    try:
        trt = engines.import_library(library)
    except BackendError as error:
        raise BackendError(f"{error} {gpu_problem() or ''}".strip()) from None
    device, log = _gpu(), log_for(trt)
    engines.check_supported(library, str(device), device.capability)
    with device.current():
        log.start(trt.Runtime, "runtime")
    if library == "tensorrt-rtx" and device.capability == engines.TURING:
        return (
            "On Turing, TensorRT-RTX runs only fp16 bundles without --weights, and only engines "
            "built here or with `build --turing`."
        )
    return None
