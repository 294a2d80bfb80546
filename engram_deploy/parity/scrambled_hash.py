"""Evidence about the hash constants, which no checkpoint stores and no comparison can confirm."""

import numpy as np

from engram_deploy.bundle.ports import LOGITS
from engram_deploy.checkpoints import Checkpoint
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.spec import EngramSpec, HashSpec
from engram_deploy.parity.cases import at_once
from engram_deploy.parity.comparison import log_softmax
from engram_deploy.parity.pytorch import ModelReference
from engram_deploy.parity.report import HashCheck

_SCRAMBLES = 3
_TOKENS = 4096
_DEVIATIONS = 3


def check_hash(checkpoint: Checkpoint, rows: list[np.ndarray]) -> HashCheck | None:
    """A trained model predicts the sample far better from its own rows than from any others."""
    spec, ends = checkpoint.spec, np.cumsum([0, *map(len, rows)])
    rows = [ids for ids, start in zip(rows, ends, strict=False) if start < _TOKENS and len(ids) > 1]
    if not (spec.engram and spec.causal and rows):
        return None
    tensors, rng = checkpoint.tensors, np.random.default_rng(0)

    def losses(engram: EngramSpec) -> np.ndarray:
        model = Transformer.from_tensors(spec.model_copy(update={"engram": engram}), tensors)
        logits = (ModelReference(model).outputs(at_once("", [ids[:-1]]))[LOGITS] for ids in rows)
        pairs = zip(logits, rows, strict=True)
        return -np.concatenate([log_softmax(x)[np.arange(len(x)), ids[1:]] for x, ids in pairs])

    own = losses(spec.engram)
    others = np.array([losses(_scrambled(spec.engram, rng)) for _ in range(_SCRAMBLES)])
    # A wrong seed is one more scramble. Its lead must be beyond chance, over tokens and over seeds.
    leads = others.mean(0) - own
    chance = np.hypot(leads.std() / np.sqrt(len(leads)), others.mean(1).std(ddof=1))
    return HashCheck(
        tokens=len(own),
        loss=own.mean(),
        scrambled_loss=others.mean(),
        confirmed=bool(leads.mean() > _DEVIATIONS * chance),
    )


def _scrambled(engram: EngramSpec, rng: np.random.Generator) -> EngramSpec:
    def redrawn(layer: HashSpec) -> HashSpec:
        used = np.array(layer.multipliers) != 0
        drawn = (2 * rng.integers(1 << 49, size=used.shape) + 1) * used
        return HashSpec(multipliers=drawn.tolist(), primes=layer.primes)

    return engram.model_copy(update={"layers": {i: redrawn(c) for i, c in engram.layers.items()}})
