"""Evidence about the hash constants, which no checkpoint stores and no comparison can confirm."""

from collections.abc import Callable

import numpy as np

from engram_deploy.bundle.ports import LOGITS
from engram_deploy.checkpoints import Checkpoint
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.hashing import Hasher
from engram_deploy.models.spec import EngramSpec, HashSpec
from engram_deploy.parity.cases import at_once
from engram_deploy.parity.comparison import log_softmax
from engram_deploy.parity.pytorch import ModelReference
from engram_deploy.parity.report import HashCheck

_TOKENS = 4096
# For each number of scrambles, the Student's t that chance exceeds once in 10,000 times.
_CLEAR_LEADS = {4: 22.2, 8: 7.06, 16: 4.88}
_HOPELESS_LEAD = 2


def check_hash(checkpoint: Checkpoint, rows: list[np.ndarray]) -> HashCheck | None:
    """A trained model predicts the sample far better from its own rows than from any others."""
    spec, ends = checkpoint.spec, np.cumsum([0, *map(len, rows)])
    rows = [ids for ids, start in zip(rows, ends, strict=False) if start < _TOKENS and len(ids) > 1]
    if not (spec.engram and spec.causal and rows):
        return None
    engram, tensors, rng = spec.engram, checkpoint.tensors, np.random.default_rng(0)

    def losses(hashed: EngramSpec) -> np.ndarray:
        model = Transformer.from_tensors(spec.model_copy(update={"engram": hashed}), tensors)
        logits = (ModelReference(model).outputs(at_once("", [ids[:-1]]))[LOGITS] for ids in rows)
        pairs = zip(logits, rows, strict=True)
        return -np.concatenate([log_softmax(x)[np.arange(len(x)), ids[1:]] for x, ids in pairs])

    # Tokens that read the same rows are lucky or unlucky together, so each n-gram counts once.
    hasher = Hasher(engram)
    read = np.concatenate([hasher.rows_from_start(ids[:-1]) for ids in rows])
    _, ngrams, repeats = np.unique(read, axis=0, return_inverse=True, return_counts=True)
    weights = 1 / repeats[ngrams.ravel()]
    own, others = losses(engram), []

    def draw_lead() -> float:
        others.append(losses(_scrambled(engram, rng)))
        return np.average(others[-1] - own, weights=weights)

    confirmed = is_beyond_chance(draw_lead)
    return HashCheck(
        tokens=len(own), loss=own.mean(), scrambled_loss=np.mean(others), confirmed=confirmed
    )


def is_beyond_chance(draw_lead: Callable[[], float]) -> bool:
    """Draws the config's lead over one new scramble after another, until the answer is clear.

    A wrong seed is one more scramble, so a lead is measured in the scrambles' own spread. A few
    of them may lie close together by luck, and then prove only a very large lead.
    """
    leads: list[float] = []
    for count, clear in _CLEAR_LEADS.items():
        leads += [draw_lead() for _ in range(count - len(leads))]
        lead, spread = np.mean(leads), np.std(leads, ddof=1) * np.sqrt(1 + 1 / count)
        if lead > clear * spread:
            return True
        if lead <= _HOPELESS_LEAD * spread:
            break
    return False


def _scrambled(engram: EngramSpec, rng: np.random.Generator) -> EngramSpec:
    def redrawn(layer: HashSpec) -> HashSpec:
        used = np.array(layer.multipliers) != 0
        drawn = (2 * rng.integers(1 << 49, size=used.shape) + 1) * used
        return HashSpec(multipliers=drawn.tolist(), primes=layer.primes)

    return engram.model_copy(update={"layers": {i: redrawn(c) for i, c in engram.layers.items()}})
