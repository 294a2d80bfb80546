"""Having a GPU backend show that it runs a bundle correctly, before it answers anyone."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from engram_deploy import __version__
from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import PROBE_FILE, ExportOptions
from engram_deploy.bundle.paths import user_cache
from engram_deploy.errors import BackendError, OutOfMemoryError
from engram_deploy.progress import progress
from engram_deploy.runtimes.probe import probe, probe_name, scattered

if TYPE_CHECKING:
    from engram_deploy.runtimes.model import Model

# Of an entry's error, beside the spread of the outputs. Unrelated outputs are 1.4 apart.
_BOUNDS = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.4}
_INT8_BOUND = 0.4  # a CPU rounds the inputs of its integer products, and a GPU does not
_NAME = "name"  # the entry of a recording that says which probe it is of
_CHOICES: list[dict[str, Any]] = [
    {},
    {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "temperature": 2, "logit_bias": {0: 1}, "seed": 0},
]


def record_probe(model: "Model", path: Path) -> None:
    np.savez(path, allow_pickle=False, **probe(model), **{_NAME: np.array(probe_name(model))})


def check_backend(model: "Model", open_on_cpu: Callable[[], "Model"]) -> None:
    """Raises BackendError unless the backend passes now, or has passed before."""
    if model.backend == "cpu" or _marker(model.bundle, model.identity).exists():
        return
    options, expected = model.bundle.manifest.options, _recorded(model)
    source, bound = "those recorded at export", _BOUNDS[options.precision]
    if expected is None and options.precision == "bf16":
        warnings.warn(
            f"The {model.backend} backend cannot be checked: this bf16 bundle has no recorded "
            "outputs, and a CPU cannot run it. Run `engram-deploy verify`, or export again.",
            stacklevel=4,
        )
        return
    with progress(f"Checking the {model.backend} backend, once"):
        if expected is None:
            with open_on_cpu() as reference:
                source, bound, expected = "the CPU's", _cpu_bound(options), probe(reference)
        try:
            problem = mismatch(probe(model), expected, bound, source) or choice_problem(model)
        except OutOfMemoryError:
            raise
        except BackendError as error:
            problem = str(error)
    if problem:
        others = "--backend cuda or cpu" if model.backend == "tensorrt" else "--backend cpu"
        raise BackendError(
            f"The {model.backend} backend failed its self-check, so its results cannot be trusted. "
            f"{problem} Try {others}, or other versions of the driver and libraries, which "
            f"`engram-deploy doctor` lists. `engram-deploy verify --backend {model.backend}` says "
            "more, and if it passes, so does this check."
        )
    _remember(_marker(model.bundle, model.identity))


def mismatch(
    found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], bound: float, source: str
) -> str | None:
    for name, true in expected.items():
        if not (error := relative_error(found[name], true)) <= bound:
            return (
                f"For {name}, its outputs differ from {source} by {error:.2g} of their spread, "
                f"where rounding explains {bound:g}."
            )
    return None


def relative_error(found: np.ndarray, true: np.ndarray) -> float:
    """The largest RMS error of an entry, over the standard deviation of all the true values."""
    known = np.isfinite(true)  # a model may rule a token out
    errors = np.subtract(found, true, out=np.zeros(true.shape), where=known)
    values = true[known].astype(np.float64)
    # Outputs that hardly vary are judged by their size.
    spread = max(values.std(), 0.02 * abs(values.mean()), 1e-6) if values.size else 1
    return float(np.sqrt((errors**2).mean(1)).max() / spread)


def choice_problem(model: "Model") -> str | None:
    """Tokens that the device chooses and feeds back must be those that the host chooses."""
    count = min(6, model.max_length - 2)
    if "draw" not in model.tails or count < 2:
        return None
    prompts = scattered(8, model.vocab_size, 0).reshape(-1, 2)
    for options in _CHOICES:
        options = options | {"stop_ids": [], "speculate": False, "repetition_penalty": 1}
        ours, hosts = (
            model.generate(prompts, count, logits_processor=processor, **options)
            for processor in (None, lambda ids, logits: logits)  # which only the host can call
        )
        model.clear_cache()
        if sum(a != b for a, b in zip(ours, hosts, strict=True)) > 1:  # one may meet a near tie
            return "The tokens that it chooses on the device are not those that its logits give."
    return None


def remember_verified(bundle: Bundle, identity: str) -> None:
    """`verify` has passed on the backend of that identity, which shows more than the probe does."""
    _remember(_marker(bundle, identity))
    _remember(_marker(bundle, ""))


def warn_if_unverified(bundle: Bundle) -> None:
    verification = bundle.manifest.verification
    if verification.status != "passed" and not _marker(bundle, "").exists():
        warnings.warn(
            "This bundle has never been verified against its source. At export, "
            f"{verification.detail}. `engram-deploy verify` checks it.",
            stacklevel=3,
        )


def _recorded(model: "Model") -> dict[str, np.ndarray] | None:
    if PROBE_FILE not in model.bundle.manifest.files:
        return None
    with np.load(model.bundle.path / PROBE_FILE) as file:
        recorded = dict(file)
    return recorded if str(recorded.pop(_NAME)) == probe_name(model) else None


def _cpu_bound(options: ExportOptions) -> float:
    return _INT8_BOUND if options.rounds_inputs else _BOUNDS[options.precision]


def _marker(bundle: Bundle, identity: str) -> Path:
    """Exists if the bundle has passed on that backend, or with "", if it was verified on any."""
    version = identity and __version__
    return user_cache("passed-checks", f"{version} {identity} {bundle.manifest.model_dump_json()}")


def _remember(marker: Path) -> None:
    with suppress(OSError):  # with no cache folder, each load checks again
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
