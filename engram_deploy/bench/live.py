"""The baseline for a traced decoder: its model in transformers, with that library's cache."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engram_deploy.bench.eager import GrowingPast
from engram_deploy.bench.timing import BenchmarkRunner
from engram_deploy.checkpoints import torch_type
from engram_deploy.checkpoints.decoders import Adapted, LiveDecoder
from engram_deploy.errors import InputError
from engram_deploy.models.past import Past
from engram_deploy.runtimes import Model

TRANSFORMERS = "transformers"


class TransformersBenchmark:
    """An adapter's layers keep their state as in our own model, since engram-peft keeps none."""

    def __init__(self, module: Any) -> None:
        self._module, self._device = module, next(module.parameters()).device
        self._cache, self._past = None, Past()
        base = module.base if isinstance(module, Adapted) else module
        accepted = inspect.signature(base.forward).parameters
        self._last = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._name = "cache" if "cache" in accepted else "past_key_values"  # renamed in version 5

    def start(self, rows: int, length: int) -> None:
        self._cache, self._past = None, GrowingPast({})

    @torch.inference_mode()
    def feed(self, ids: np.ndarray) -> np.ndarray:
        module, tokens = self._module, torch.from_numpy(ids).to(self._device)
        if not isinstance(module, Adapted):
            return self._step(module, tokens)
        with module.hooked(tokens, self._past):
            return self._step(module.base, tokens)

    def _step(self, model: Any, tokens: Tensor) -> np.ndarray:
        result = model(tokens, use_cache=True, **self._last, **{self._name: self._cache})
        self._cache = result.get(self._name)
        if self._cache is None:
            raise InputError(
                f"{type(model).__name__} has no cache in transformers to compare with."
            )
        return result.logits[:, -1].float().cpu().numpy()


def live_baseline(
    model: Model, source: LiveDecoder, threads: int | None, device: int
) -> dict[str, BenchmarkRunner]:
    """`source` was loaded for this. On a GPU, it runs in the bundle's precision."""
    module, spec = source.module, model.spec
    if source.name != getattr(spec, "module", None):
        raise InputError("The source is not the model in this bundle: their classes differ.")
    if threads is not None:
        torch.set_num_threads(threads)
    if model.backend != "cpu":
        if not torch.cuda.is_available():
            raise InputError("--source on a GPU needs a build of PyTorch for CUDA.")
        module.to(f"cuda:{device}", torch_type(model.bundle.manifest.options.precision))
    return {TRANSFORMERS: TransformersBenchmark(module)}
