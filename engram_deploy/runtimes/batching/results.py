"""What is asked of a row, and how it is had: from a tail on the device, or else on the host."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from engram_deploy.bundle.ports import LOGITS
from engram_deploy.bundle.tails import PICKS, WEIGHTS, TailName
from engram_deploy.runtimes.decoding.logprobs import log_probabilities


class Row(NamedTuple):
    ids: np.ndarray
    positions: range  # whose outputs are wanted, if there is one for each token
    targets: np.ndarray | None = None  # [positions, count]: the ids to score at each
    forks: bool = False  # it has the ids and the first position of the row before, up to there


class Share(NamedTuple):
    """The wanted positions of a row that lie in one step."""

    row: Row
    in_step: slice  # among the positions that the step gives
    in_row: slice  # among the row's own


@dataclass(frozen=True)
class Output:
    """An output as it is: `[positions, ...]`, or the row's own if it has none for each token."""

    name: str
    tail: ClassVar[TailName | None] = None

    def on_host(self, values: np.ndarray, share: Share) -> np.ndarray:
        """`values` are those of the share's positions."""
        return values

    def tail_inputs(
        self, shares: list[Share], rows: int, wanted: int, width: int
    ) -> dict[str, np.ndarray]:
        """For a step whose output is `[rows, wanted, width]`."""
        raise NotImplementedError

    def from_tail(self, result: np.ndarray, share: Share) -> np.ndarray:
        raise NotImplementedError

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts)


@dataclass(frozen=True)
class Mean(Output):
    """An output's mean over the positions: `[width]`."""

    tail: ClassVar[TailName] = "pool"

    def on_host(self, values: np.ndarray, share: Share) -> np.ndarray:
        return values.sum(0, dtype=np.float64) / len(share.row.positions)

    def tail_inputs(
        self, shares: list[Share], rows: int, wanted: int, width: int
    ) -> dict[str, np.ndarray]:
        weights = np.zeros((rows, 1, wanted), np.float32)
        for own, share in zip(weights[:, 0], shares, strict=False):
            own[share.in_step] = 1 / len(share.row.positions)
        return {WEIGHTS: weights}

    def from_tail(self, result: np.ndarray, share: Share) -> np.ndarray:
        return result[0]

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.array(parts, np.float64).sum(0)


@dataclass(frozen=True)
class LogProbabilities(Output):
    """Those of the row's targets, in their shape."""

    name: str = LOGITS
    tail: ClassVar[TailName] = "pick"

    def on_host(self, values: np.ndarray, share: Share) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # an overflow is reported from the result
            return log_probabilities(values, _targets(share))

    def tail_inputs(
        self, shares: list[Share], rows: int, wanted: int, width: int
    ) -> dict[str, np.ndarray]:
        targets = list(map(_targets, shares))
        # Its size is one of few, as a step's other sizes are.
        most = max(own.size for own in targets)
        picks = np.zeros(
            (rows, max(wanted, 1 << (most - 1).bit_length() if most > wanted else 4)), np.int64
        )
        offsets = np.arange(wanted)[:, None] * width
        for own, ids, share in zip(picks, targets, shares, strict=False):
            own[: ids.size] = (ids + offsets[share.in_step]).ravel()
        return {PICKS: picks}

    def from_tail(self, result: np.ndarray, share: Share) -> np.ndarray:
        targets = _targets(share)
        return result[: targets.size].reshape(targets.shape)


def _targets(share: Share) -> np.ndarray:
    assert share.row.targets is not None
    return share.row.targets[share.in_row]
