"""The model's own log-probabilities of tokens, before any option is applied."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np


class TokenScore(NamedTuple):
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids at its position, in order


def log_probabilities(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Of `[T, count]` ids, under `[T, vocab]` logits."""
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = shifted[np.arange(len(ids))[:, None], ids]
    return chosen - np.log(np.exp(shifted, out=shifted).sum(-1, np.float64, keepdims=True))


def token_scores(logits: np.ndarray, ids: Sequence[int], top_count: int) -> list[TokenScore]:
    """Of one id at each of `[T, vocab]` logits. An id that is among the top has one value."""
    if top_count > 1:
        top = logits.argpartition(-top_count)[:, -top_count:]
        top = np.take_along_axis(top, np.lexsort((top, -np.take_along_axis(logits, top, 1))), 1)
    else:
        top = logits.argmax(-1, keepdims=True)[:, :top_count]
    values = log_probabilities(logits, np.column_stack([ids, top])).tolist()
    return [
        TokenScore(own, tuple(zip(best, others, strict=True)))
        for (own, *others), best in zip(values, top.tolist(), strict=True)
    ]


class PromptScores:
    """The scores of a prompt's tokens from the second on, as far as they have been computed."""

    def __init__(self, prompt: list[int], top_count: int) -> None:
        self._prompt, self._top_count = list(prompt), top_count
        self.entries: list[TokenScore] = []

    @property
    def missing(self) -> int:
        return len(self._prompt) - 1 - len(self.entries)

    def extend(self, logits: np.ndarray) -> None:
        """`logits` are those after each of the next tokens, `[T, vocab]`."""
        start = len(self.entries) + 1
        self.entries += token_scores(
            logits, self._prompt[start : start + len(logits)], self._top_count
        )

    def shared_with(self, other: Self | None) -> int:
        """How many entries the two prompts have in common, once both have been computed."""
        if other is None or other._top_count != self._top_count:
            return 0
        return max(0, common_length(self._prompt, other._prompt) - 1)


def common_length(first: list[int], second: list[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
