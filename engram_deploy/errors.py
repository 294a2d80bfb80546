"""The errors users see. Each message names the cause and, where there is one, the fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

# What each feature needs, by name, since someone who has only the wheel cannot install `.[extra]`.
# A test holds these equal to pyproject.toml.
REQUIREMENTS = {
    "cuda": "cuda-bindings>=13,<14 onnxruntime-gpu[cuda,cudnn]>=1.32,<2",
    "tensorrt": (
        "cuda-bindings>=13,<14 cuda-core>=1.3,<2 nvidia-cuda-nvrtc>=13,<14 tensorrt>=10.15,<12"
    ),
    "tensorrt-rtx": "cuda-bindings>=13,<14 tensorrt-rtx>=1.7,<2",
    "genomics": "pyarrow>=18,<28 pysam>=0.23,<1",
    "serve": "fastapi>=0.170,<1 httptools>=0.9,<1 prometheus-client>=0.27,<1 uvicorn>=0.58,<1",
    "ray": "ray[data,serve]>=2.61,<2.62",
    "hub": "huggingface-hub>=1.0,<3",
    "driver": "cuda-bindings>=13,<14",
    "nvrtc": "cuda-bindings>=13,<14 cuda-core>=1.3,<2 nvidia-cuda-nvrtc>=13,<14",
    "tokenizers": "tokenizers>=0.22,<1",
    "export": (
        "huggingface-hub>=1.0,<3 onnx>=1.20,<2 onnx-ir>=1.2,<2 onnxscript>=0.7.2,<1 "
        "polygraphy>=0.53.6,<1 safetensors>=0.6,<1 torch>=2.10,<3 transformers>=5,<6"
    ),
}


class EngramDeployError(Exception):
    """Base of every error this package raises on purpose."""

    # Where `generate` failed for some prompts: the new ids of the others, and None for those.
    results: list[list[int] | None] | None = None


class CheckpointError(EngramDeployError):
    """The source cannot be read, contradicts its config, or uses an unsupported feature."""


class UnsupportedModelError(CheckpointError):
    """The config is sound, but describes a model whose graph is not written by hand."""

    def __init__(self, message: str, feature: str = "") -> None:
        super().__init__(message)
        self.feature = feature


class ExportError(EngramDeployError):
    """The model cannot be written with these options, or to this place."""


class BundleError(EngramDeployError):
    """The bundle is missing, damaged or of a newer format."""


class BackendError(EngramDeployError):
    """The backend is unavailable, or cannot run this bundle."""


class OutOfMemoryError(BackendError):
    """The job does not fit in the memory that is free. A smaller one may."""


class InputError(EngramDeployError, ValueError):
    """Ids, text or options that the model cannot take."""


class ParityError(EngramDeployError):
    """A fresh export does not equal its source."""


@contextmanager
def reporting_memory() -> Iterator[None]:
    """Raises OutOfMemoryError where NumPy or PyTorch cannot allocate."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # PyTorch's CPU allocator has no class of error of its own.
        if type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error):
            raise OutOfMemoryError("There is not enough free memory for this.") from error
        raise


def pip_install(feature: str) -> str:
    """The command that installs a feature's libraries. Every common shell takes double quotes."""
    return "pip install " + " ".join(f'"{name}"' for name in REQUIREMENTS[feature].split())


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, with a count of the rest."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def field_problems(error: "ValidationError") -> str:
    """A pydantic error as one line of `field: problem` entries."""
    problems = []
    for item in error.errors()[:5]:
        field = ".".join(map(str, item["loc"]))
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] != "missing" and isinstance(item["input"], str | int | float | None):
            message += f" (got {item['input']!r:.60})"
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)
