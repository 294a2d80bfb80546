"""How far outputs may be from the reference. docs/verify.md has the measurements behind it."""

from collections.abc import Iterable

from engram_deploy.models.spec import Frozen

TYPICAL_SHARE = 0.9
# Two roundings of one computation differ by chance, and most of all in their worst position.
_MULTIPLE, _WORST_OVER_TYPICAL = 4, 20


class Tolerance(Frozen):
    """Bounds on a position's largest error, as a share of the true logits' root mean square.

    There are two because Engram's gate is singular where its score is 0. Rounding alone puts
    such a token, and the few that read it, far further out than all others.
    """

    typical: float  # for TYPICAL_SHARE of each case's positions
    worst: float  # for every position


EXACT = Tolerance(typical=1e-4, worst=5e-3)
# However much a model magnifies fp32's rounding, a larger error proves nothing.
LOOSEST_EXACT = Tolerance(typical=1e-2, worst=0.5)
# For a lossy bundle against its unrounded source: only NaN and wrong hash rows fail.
ANY_FINITE = Tolerance(typical=1e6, worst=1e6)


def tolerance_for(errors: Iterable[Tolerance], ceiling: Tolerance = ANY_FINITE) -> Tolerance:
    """From the `errors` that rounding alone causes in this model, one for each case."""
    measured = list(errors)
    typical = max((error.typical for error in measured), default=0)
    worst = _MULTIPLE * max((e.worst for e in measured), default=0) + _WORST_OVER_TYPICAL * typical
    return Tolerance(
        typical=min(max(EXACT.typical, _MULTIPLE * typical), ceiling.typical),
        worst=min(max(EXACT.worst, worst), ceiling.worst),
    )
