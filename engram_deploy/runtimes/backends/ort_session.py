"""Opening an ONNX Runtime session that never changes provider behind the caller's back."""

import re
from pathlib import Path
from typing import Any

import onnxruntime as ort

from engram_deploy.errors import BackendError, OutOfMemoryError, pip_install
from engram_deploy.runtimes.cores import default_threads

ort.disable_telemetry_events()  # for programs that imported ONNX Runtime before this package


def session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    # Given 0, it would pin a thread to each of the host's cores, even those that we may not use.
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = 4  # every failure is also raised, and is reported from there
    # A TensorRT graph's quantised constants are then expanded once, and not at every step.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # An idle thread would spin far longer, on a core that a server's other threads need.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "250")
    return options


def open_session(
    graph: Path,
    options: ort.SessionOptions,
    provider: str,
    settings: dict[str, Any],
    content: bytes | None = None,
) -> ort.InferenceSession:
    """`content` takes the place of the file `graph`, and reads the same weights."""
    if content:
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(graph.parent))
    try:
        session = ort.InferenceSession(
            content or graph, options, providers=[(provider, settings)], enable_fallback=False
        )
    except Exception as error:  # the library's errors derive from Exception directly
        raise _failure(f"cannot load {graph}", error) from error
    if session.get_providers()[0] != provider:
        raise BackendError(
            f"ONNX Runtime could not start its {provider}. Its CUDA libraries may be missing: run "
            f"`{pip_install('cuda')}`."
        )
    return session


def run_bound(
    session: ort.InferenceSession, binding: ort.IOBinding, options: ort.RunOptions | None = None
) -> None:
    try:
        session.run_with_iobinding(binding, options)
    except Exception as error:
        raise _failure("failed", error) from error


def _failure(what: str, error: Exception) -> BackendError:
    message = f"ONNX Runtime {ort.__version__} {what}: {str(error).strip()}"
    # It has no error code for this, so the wording is all that there is to go on.
    if re.search("Failed to allocate memory|out of memory|ALLOC_FAILED|bad.alloc", message):
        return OutOfMemoryError(
            f"{message} It is out of memory: use fewer rows, or a smaller or fp16 bundle."
        )
    return BackendError(message)
