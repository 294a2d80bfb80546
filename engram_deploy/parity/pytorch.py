"""The PyTorch references of a decoder: the user's live module, and our model. Neither caches."""

import copy
from collections.abc import Callable
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engram_deploy.bundle.ports import HASH_ROWS, LOGITS
from engram_deploy.checkpoints.live_calls import named_outputs
from engram_deploy.checkpoints.widening import in_fp32, storage_of
from engram_deploy.errors import CheckpointError, OutOfMemoryError, reporting_memory
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.hashing import Hasher
from engram_deploy.models.past import Past
from engram_deploy.models.spec import DecoderSpec, ModelSpec
from engram_deploy.parity.cases import Case, at_once
from engram_deploy.parity.noise import fp32_noise
from engram_deploy.parity.references import Outputs, joined

Kept = np.ndarray | slice
_TOKENS_AT_ONCE = 512


class ModelReference:
    name = "our model, built from your config"

    def __init__(self, model: Transformer) -> None:
        self.model = model

    def outputs(self, case: Case) -> Outputs:
        with torch.no_grad():
            return outputs_by_row(case, self._logits, self.model.spec, {}, _TOKENS_AT_ONCE)

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        with fp32_noise(self.model, draw):
            return self.outputs(case)

    def _logits(self, ids: Tensor, kept: Kept) -> Tensor:
        model = self.model
        return model.output(model.norm(model.hidden(ids, Past())[:, kept]))


class LiveReference:
    """Run in fp32 on the CPU, so that its own rounding hides nothing, unless its code cannot."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        self._module, self._spec = module, spec
        self.dtype, self._device = storage_of(module)
        self.name, self.is_exact = "your module", True
        if (self.dtype, self._device.type) != (torch.float32, "cpu"):
            try:
                self.outputs(at_once("", [np.zeros(min(2, spec.max_seq_len), np.int64)]))
                self.name += ", run in fp32 on the CPU"
            except CheckpointError:  # as with flash attention
                kind = str(self.dtype).removeprefix("torch.")
                self.name += f", which runs only in {kind} on {self._device}"
                self.is_exact = False

    def outputs(self, case: Case, draw: int | None = None) -> Outputs:
        module = self._module
        with (
            in_fp32(module, self._spec, widen=self.is_exact),
            fp32_noise(module, draw),
        ):
            return outputs_by_row(case, self._logits, self._spec, _live_hashers(module))

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        return self.outputs(case, draw)

    def _logits(self, ids: Tensor, kept: Kept) -> Tensor:
        try:
            with reporting_memory():
                outputs = named_outputs(
                    self._module(ids if self.is_exact else ids.to(self._device))
                )
            logits = outputs[LOGITS]
            if logits.shape != (expected := (*ids.shape, self._spec.vocab_size)):
                raise ValueError(f"their shape is {list(logits.shape)}, not {list(expected)}")
            return logits.cpu()[:, kept].float()
        except OutOfMemoryError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"Verification calls the module as module(input_ids), here with {ids.shape[1]:,} "
                f"ids, and expects logits, but got {type(error).__name__}: {error}. Save its state "
                "dict and export the file instead."
            ) from error


def outputs_by_row(
    case: Case,
    logits: Callable[[Tensor, Kept], Tensor],
    spec: DecoderSpec,
    hashers: dict[int, Any],
    tokens_at_once: int = 1,
) -> Outputs:
    """A user's module takes each row alone, in case it mixes them. Our model takes several."""
    kept = slice(None) if case.positions is None else case.positions
    hasher = Hasher(spec.engram) if spec.engram else None
    found: dict[int, np.ndarray] = {}
    for length in dict.fromkeys(map(len, case.rows)):
        alike = [index for index, ids in enumerate(case.rows) if len(ids) == length]
        for start in range(0, len(alike), size := max(1, tokens_at_once // length)):
            group = alike[start : start + size]
            together = torch.from_numpy(np.stack([case.rows[index] for index in group]))
            found.update(zip(group, logits(together, kept).numpy(), strict=True))

    def row(number: int, ids: np.ndarray) -> Outputs:
        batch, outputs = torch.from_numpy(ids)[None], {LOGITS: found.pop(number)}
        if hasher and spec.engram:
            layers = spec.engram.layers
            parts = np.split(hasher.rows_from_start(ids), len(layers), axis=1)
            for index, (layer, constants) in enumerate(layers.items()):
                own = hashers[layer].hash(batch)[0].numpy() if layer in hashers else None
                if own is not None and own.shape == parts[index].shape:
                    parts[index] = own + constants.offsets
            outputs[HASH_ROWS] = np.concatenate(parts, axis=1)[kept]
        return outputs

    return joined(starmap(row, enumerate(case.rows)))


def _live_hashers(module: nn.Module) -> dict[int, Any]:
    """Copies of upstream's hashers, which cache their multipliers when called."""
    layers: list[Any] = [m for m in module.modules() if hasattr(m, "hasher")]
    return {m.layer_id: copy.deepcopy(m.hasher) for m in layers if hasattr(m, "layer_id")}
