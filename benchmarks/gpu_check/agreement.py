"""How far a side's results are from eager PyTorch's, in units in which a wrong one is 1 or more."""

import numpy as np
import torch

from benchmarks.gpu_check.plan import TOP_P, Row
from benchmarks.gpu_check.pytorch import nucleus_floor
from engram_deploy.models.backbone import Transformer

_SHARE_MARGIN = 0.02  # rounding can let one more token into the nucleus


def value_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, over how much the results vary from one record to the next."""
    if found.size != expected.size:
        return np.inf
    spread = np.sqrt(expected.var(0).mean())
    return float(np.abs(found.reshape(expected.shape) - expected).max() / spread)


@torch.inference_mode()
def token_error(found: np.ndarray, row: Row, module: Transformer) -> float:
    """How far a token's logit falls below the lowest that could be chosen, at worst.

    Sides part at the first near tie, and draw other random numbers. So the uncached model reads
    each side's own tokens.
    """
    if found.shape != (row.count, row.length):
        return np.inf
    ids = np.concatenate([row.prompts(module.spec.vocab_size), found], 1)
    worst = []
    for rows in torch.from_numpy(ids).to(module.token_emb.weight.device).split(4):
        logits = module(rows[:, :-1])[:, -row.length :].float()
        floor = nucleus_floor(logits, TOP_P + _SHARE_MARGIN if row.sampled else 0)
        worst.append((floor - logits.gather(2, rows[:, -row.length :, None])).max())
    return float(torch.stack(worst).max().clamp(min=0))
