"""Choosing the next token of every row at once, each row under its own settings.

The order is the one that transformers uses: bias, penalty, banned ids, the user's processor,
temperature, top-k, top-p, min-p. A token is drawn by inverse CDF in the order of the ids, so a seed
gives the same token from a GPU's candidates as from all the logits.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from engram_deploy.errors import InputError
from engram_deploy.runtimes.decoding.logits import StepLogits
from engram_deploy.runtimes.decoding.logprobs import TokenScore, token_scores
from engram_deploy.runtimes.decoding.settings import Settings

Choice = tuple[int, TokenScore | None]  # a token and, if asked for, its score
_COLDEST = 1e-200  # as good as greedy, and dividing by it cannot overflow


class Sampler:
    """One request's part in sampling. `ids` is its prompt, to which the request adds each token."""

    def __init__(self, settings: Settings, ids: list[int], seed: tuple[int, ...]) -> None:
        self.settings, self._ids, self._seed = settings, ids, seed
        self._prompt_length = len(ids)
        self._seen: set[int] = set()
        self._counted = 0  # how many of the ids are in `_seen`
        self.filters = settings.temperature, settings.top_k, settings.top_p, settings.min_p
        self.adjusts = bool(
            settings.logit_bias
            or settings.repetition_penalty != 1
            or settings.min_new_tokens
            or settings.banned_first_ids
            or settings.logits_processor
        )
        # How many of the largest logits decide its choice, provided that none can be raised.
        only_lowers = (
            settings.repetition_penalty >= 1
            and max(settings.logit_bias.values(), default=0) <= 0
            and settings.logits_processor is None
        )
        self.needs = (settings.top_k if settings.temperature else 1) if only_lowers else math.inf
        if settings.top_logprobs:
            self.needs = math.inf

    @cached_property
    def rng(self) -> np.random.Generator:
        """It depends on the seed and on the prompt, and never on the neighbours."""
        entropy, repeat = self._seed
        key = (repeat, self._prompt_length, *self._ids[: self._prompt_length])
        return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=key))

    def adjust(self, scores: np.ndarray, ids: np.ndarray | None = None) -> None:
        """Changes the scores of the tokens `ids`, or of every token, in place."""
        settings = self.settings
        if settings.logit_bias:
            tokens, bias = self._bias
            columns, found = _locate(tokens, ids)
            scores[columns] += bias[found]
        if (penalty := settings.repetition_penalty) != 1:
            self._seen.update(self._ids[self._counted :])
            self._counted = len(self._ids)
            columns, _ = _locate(np.fromiter(self._seen, np.int64, len(self._seen)), ids)
            scores[columns] *= np.where(scores[columns] > 0, 1 / penalty, penalty)
        if len(self._ids) - self._prompt_length < settings.min_new_tokens:
            scores[_locate(np.fromiter(settings.stop_ids, np.int64), ids)[0]] = -np.inf
        if settings.banned_first_ids and len(self._ids) == self._prompt_length:
            scores[_locate(np.fromiter(settings.banned_first_ids, np.int64), ids)[0]] = -np.inf
        if settings.logits_processor:
            logits = scores.astype(np.float32)
            result = settings.logits_processor(list(self._ids), logits)
            result = np.asarray(logits if result is None else result)
            if result.shape != scores.shape:
                raise InputError(
                    f"logits_processor must return logits of shape {list(scores.shape)}, not "
                    f"{list(result.shape)}."
                )
            scores[:] = result
        if ids is None and not math.isfinite(peak := scores.max()):
            raise InputError(
                "No token is left to choose: logit_bias, min_new_tokens and logits_processor ban "
                "them all."
                if peak < 0
                else "logits_processor or logit_bias gave NaN or infinite logits."
            )

    @cached_property
    def _bias(self) -> tuple[np.ndarray, np.ndarray]:
        bias = self.settings.logit_bias
        return np.array(list(bias)), np.array(list(bias.values()))


def next_tokens(
    samplers: Sequence[Sampler], logits: StepLogits, rows: list[int], position: int
) -> list[Choice | Exception]:
    """A choice for each sampler, or the error that its own settings caused."""
    if not logits.top_only:
        return _from_all(samplers, logits.full(rows, position))
    top = logits.candidates(rows, position)
    scores = top.logits.astype(np.float64)
    for sampler, row, ids in zip(samplers, scores, top.ids, strict=True):
        if sampler.adjusts and sampler.needs < math.inf:
            sampler.adjust(row, ids)
    # A token at or above the floor cannot be beaten by one that stayed on the device.
    known = ((scores >= top.floors) & (scores > -np.inf)).sum(1)
    enough = known >= [sampler.needs for sampler in samplers]
    choices: dict[int, Choice | Exception] = {}
    if here := np.flatnonzero(enough).tolist():
        for i, column in zip(here, _choose([samplers[i] for i in here], scores[here]), strict=True):
            logprob = top.logits[i, column] - top.log_totals[i]
            wanted = samplers[i].settings.logprobs
            choices[i] = int(top.ids[i, column]), TokenScore(float(logprob)) if wanted else None
    if others := np.flatnonzero(~enough).tolist():
        full = logits.full([rows[i] for i in others], position)
        choices.update(zip(others, _from_all([samplers[i] for i in others], full), strict=True))
    return [choices[i] for i in range(len(samplers))]


def _from_all(samplers: Sequence[Sampler], logits: np.ndarray) -> list[Choice | Exception]:
    scores, errors = logits, {}
    for row, sampler in enumerate(samplers):
        if sampler.adjusts:
            scores = logits.astype(np.float64) if scores is logits else scores
            try:
                sampler.adjust(scores[row])
            except Exception as error:  # the user's processor can raise anything
                errors[row], scores[row] = error, 0
    return [
        errors[row]
        if row in errors
        else (token, _score(samplers[row].settings, logits, row, token))
        for row, token in enumerate(_choose(samplers, scores))
    ]


def _score(settings: Settings, logits: np.ndarray, row: int, token: int) -> TokenScore | None:
    if not settings.logprobs:
        return None
    return token_scores(logits[row : row + 1], [token], settings.top_logprobs)[0]


def _choose(samplers: Sequence[Sampler], scores: np.ndarray) -> list[int]:
    """The column of `scores`, `[rows, count]`, that each picks. Equal filters run as one."""
    groups: dict[tuple[float, int, float, float], list[int]] = {}
    for row, sampler in enumerate(samplers):
        groups.setdefault(sampler.filters, []).append(row)
    if len(groups) == 1:
        return _draw(samplers, scores, *samplers[0].filters).tolist()
    columns = np.empty(len(samplers), np.int64)
    for filters, rows in groups.items():
        columns[rows] = _draw([samplers[row] for row in rows], scores[rows], *filters)
    return columns.tolist()


def _draw(
    samplers: Sequence[Sampler],
    scores: np.ndarray,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> np.ndarray:
    if not temperature:
        return scores.argmax(1)
    rows, columns = np.arange(len(scores)), None
    if top_k < scores.shape[1]:
        columns = np.sort(scores.argpartition(-top_k)[:, -top_k:])
        scores = scores[rows[:, None], columns]
    weights = np.subtract(scores, np.maximum.reduce(scores, 1, keepdims=True), dtype=np.float64)
    if temperature != 1:
        weights /= max(temperature, _COLDEST)
    np.exp(weights, out=weights)
    if top_p < 1:
        weights *= _nucleus(weights, top_p, rows)
    if min_p:
        weights *= weights >= min_p
    totals = weights.cumsum(1)
    bounds = [
        s.rng.random() * total for s, total in zip(samplers, totals[:, -1].tolist(), strict=True)
    ]
    drawn = (bounds < totals.T).argmax(0)
    return drawn if columns is None else columns[rows, drawn]


def _nucleus(weights: np.ndarray, share: float, rows: np.ndarray) -> np.ndarray:
    """Marks the fewest entries that hold `share` of each row's weight."""
    ranked = np.sort(weights)[:, ::-1]
    totals = ranked.cumsum(1)
    last = (totals >= share * totals[:, -1:]).argmax(1)
    cutoffs = ranked[rows, last, None]
    kept = weights >= cutoffs
    if np.count_nonzero(kept) > sum(last.tolist()) + len(rows):  # of equals, keep the lowest ids
        tied = weights == cutoffs
        kept &= ~tied | (tied.cumsum(1) <= (last + 1 - (weights > cutoffs).sum(1))[:, None])
    return kept


def _locate(tokens: np.ndarray, ids: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | slice]:
    """Where `tokens` lie among the ascending `ids`, and which of them do."""
    if ids is None:
        return tokens, slice(None)
    columns = np.minimum(ids.searchsorted(tokens), len(ids) - 1)
    found = ids[columns] == tokens
    return columns[found], found
