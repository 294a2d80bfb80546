"""How far logits may be from the truth. docs/verify.md has the measurements behind each figure."""

from engram_deploy.manifest import Manifest
from engram_deploy.spec import Frozen

TYPICAL_SHARE = 0.9


class Tolerance(Frozen):
    """Bounds on a position's largest error, as a share of the true logits' root mean square.

    There are two because Engram's gate is singular where its score is 0. Rounding alone puts
    such a token, and the few that read it, far further out than all others.
    """

    typical: float  # for TYPICAL_SHARE of each case's positions
    worst: float  # for every position


_BY_PRECISION = {
    "fp32": Tolerance(typical=1e-4, worst=5e-3),
    "fp16": Tolerance(typical=2e-2, worst=0.2),
    "bf16": Tolerance(typical=0.15, worst=0.6),
}


def tolerance_for(manifest: Manifest) -> Tolerance:
    return _BY_PRECISION[manifest.options.precision]
