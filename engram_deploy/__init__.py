"""Export, run and verify transformers with Engram n-gram memory."""

import os
from importlib import import_module

# `typing` is slow to import, and the command line cannot handle Ctrl-C until this file has run.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from engram_deploy.errors import (
        BackendError,
        BundleError,
        CheckpointError,
        EngramDeployError,
        ExportError,
        InputError,
        ParityError,
    )
    from engram_deploy.exporters.engines.build import build_engine
    from engram_deploy.exporters.pipeline import export, export_module
    from engram_deploy.genomics.embedding import embed
    from engram_deploy.genomics.prediction import predict
    from engram_deploy.genomics.scoring import score
    from engram_deploy.genomics.variant_scoring import variants
    from engram_deploy.parity import Report, verify
    from engram_deploy.runtimes import Batch, Model, Piece, Request, Result, load

__version__ = "0.8.0"

# ONNX Runtime uploads usage events unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that serving never pays for torch and `--help` pays for nothing.
# The other names are errors.
_LAZY = {
    "Batch": "runtimes",
    "Model": "runtimes",
    "Piece": "runtimes",
    "Report": "parity",
    "Request": "runtimes",
    "Result": "runtimes",
    "build_engine": "exporters.engines.build",
    "embed": "genomics.embedding",
    "export": "exporters.pipeline",
    "export_module": "exporters.pipeline",
    "load": "runtimes",
    "predict": "genomics.prediction",
    "score": "genomics.scoring",
    "variants": "genomics.variant_scoring",
    "verify": "parity",
}

__all__ = [
    "BackendError",
    "Batch",
    "BundleError",
    "CheckpointError",
    "EngramDeployError",
    "ExportError",
    "InputError",
    "Model",
    "ParityError",
    "Piece",
    "Report",
    "Request",
    "Result",
    "build_engine",
    "embed",
    "export",
    "export_module",
    "load",
    "predict",
    "score",
    "variants",
    "verify",
]


def __getattr__(name: str) -> "Any":
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return __all__
