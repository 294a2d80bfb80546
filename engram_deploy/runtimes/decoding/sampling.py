"""Choosing the next token of every row at once, each row under its own settings.

The order is the one that transformers uses: bias, penalty, banned ids, the user's processor,
temperature, top-k, top-p, min-p. A token is drawn by inverse CDF in the order of the ids, so a seed
gives the same token from a GPU's candidates as from all the logits.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np

from engram_deploy.bundle.tails import MAX_LISTED
from engram_deploy.errors import InputError
from engram_deploy.runtimes.decoding.guessing import MAX_VOCABULARY, DrawGuesser
from engram_deploy.runtimes.decoding.logits import StepLogits
from engram_deploy.runtimes.decoding.logprobs import TokenScore, token_scores
from engram_deploy.runtimes.decoding.settings import Settings

Choice = tuple[int, TokenScore | None]  # a token and, if asked for, its score
# A token to choose: by which sampler, and how many tokens after that sampler's next one.
Turn = tuple["Sampler", int]
_COLDEST = 1e-200  # as good as greedy, and dividing by it cannot overflow
_LARGEST_BIAS = 1000  # in a GPU's fp32, a larger one would cost a logit its digits
_DRAWN_AT_ONCE = 64  # random numbers


class Sampler:
    """One request's part in sampling. `ids` is its prompt, to which the request adds each token."""

    def __init__(
        self, settings: Settings, ids: list[int], seed: tuple[int, ...], vocab_size: int
    ) -> None:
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
        self._always_needs_host = bool(
            settings.repetition_penalty != 1
            or settings.logits_processor
            or settings.top_logprobs
            or (settings.temperature and MAX_LISTED < settings.top_k < vocab_size)
            or len(settings.logit_bias) > min(MAX_LISTED, vocab_size - 1)  # it may ban every id
            or max(settings.logit_bias.values(), default=0) > _LARGEST_BIAS
        )
        small = vocab_size <= MAX_VOCABULARY
        # Whether it chooses at all of a draft's positions at once, before it knows which count.
        self.looks_ahead = (
            small and settings.repetition_penalty == 1 and not settings.logits_processor
        )
        self.guesser = (
            DrawGuesser() if small and settings.temperature and settings.speculate else None
        )
        self.learning = False  # the guesser wants this step's distributions
        self.draft: list[int] = []  # the guesses that were fed last
        self._uniforms: list[float] = []
        self._spent = 0  # how many random numbers came before those

    @property
    def needs_host(self) -> bool:
        """Whether its next token depends on more than a GPU's tail is given."""
        settings, made = self.settings, len(self._ids) - self._prompt_length
        return self._always_needs_host or made < max(
            settings.min_new_tokens, bool(settings.banned_first_ids)
        )

    @cached_property
    def _rng(self) -> np.random.Generator:
        """It depends on the seed and on the prompt, and never on the neighbours."""
        entropy, repeat = self._seed
        key = (repeat, self._prompt_length, *self._ids[: self._prompt_length])
        return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=key))

    def uniforms(self, count: int) -> list[float]:
        """The random numbers of the next tokens. Each token has its own, however it is reached."""
        start = len(self._ids) - self._prompt_length - self._spent
        if start + count > len(self._uniforms):
            more = self._rng.random(start + count - len(self._uniforms) + _DRAWN_AT_ONCE).tolist()
            self._uniforms, self._spent = (self._uniforms + more)[start:], self._spent + start
            start = 0
        return self._uniforms[start : start + count]

    def teach(self, bounds: np.ndarray) -> None:
        """Gives the guesser the cumulative chances of the next token, and after each guess."""
        assert self.guesser is not None
        self.guesser.learn([self._ids[-1], *self.draft[: len(bounds) - 1]], bounds)
        self.learning = False

    def adjust(self, ahead: int, scores: np.ndarray, ids: np.ndarray | None = None) -> None:
        """Changes the scores of the tokens `ids`, or of every token, in place."""
        settings, made = self.settings, len(self._ids) - self._prompt_length + ahead
        if settings.logit_bias:
            tokens, bias = self.bias
            columns, found = _locate(tokens, ids)
            scores[columns] += bias[found]
        if (penalty := settings.repetition_penalty) != 1:
            self._seen.update(self._ids[self._counted :])
            self._counted = len(self._ids)
            columns, _ = _locate(np.fromiter(self._seen, np.int64, len(self._seen)), ids)
            scores[columns] *= np.where(scores[columns] > 0, 1 / penalty, penalty)
        if made < settings.min_new_tokens:
            scores[_locate(np.fromiter(settings.stop_ids, np.int64), ids)[0]] = -np.inf
        if settings.banned_first_ids and not made:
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
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        bias = self.settings.logit_bias
        return np.array(list(bias)), np.array(list(bias.values()))


def next_tokens(
    turns: Sequence[Turn], logits: StepLogits, rows: list[int], positions: list[int]
) -> list[Choice | Exception]:
    """A choice for each turn, or the error that its own settings caused.

    A sampler's turns stand together, and count up from 0.
    """
    if not logits.top_only:
        return _from_all(turns, logits.full(rows, positions))
    top = logits.candidates(rows, positions)
    scores = top.logits.astype(np.float64)
    for (sampler, ahead), row, ids in zip(turns, scores, top.ids, strict=True):
        if sampler.adjusts and sampler.needs < math.inf:
            sampler.adjust(ahead, row, ids)
    # A token at or above the floor cannot be beaten by one that stayed on the device.
    known = ((scores >= top.floors) & (scores > -np.inf)).sum(1)
    enough = known >= [sampler.needs for sampler, _ in turns]
    choices: dict[int, Choice | Exception] = {}
    if here := np.flatnonzero(enough).tolist():
        for i, column in zip(here, _choose([turns[i] for i in here], scores[here]), strict=True):
            logprob = top.logits[i, column] - top.log_totals[i]
            wanted = turns[i][0].settings.logprobs
            choices[i] = int(top.ids[i, column]), TokenScore(float(logprob)) if wanted else None
    if others := np.flatnonzero(~enough).tolist():
        full = logits.full([rows[i] for i in others], [positions[i] for i in others])
        choices.update(zip(others, _from_all([turns[i] for i in others], full), strict=True))
    return [choices[i] for i in range(len(turns))]


def _from_all(turns: Sequence[Turn], logits: np.ndarray) -> list[Choice | Exception]:
    scores, errors = logits, {}
    for row, (sampler, ahead) in enumerate(turns):
        if sampler.adjusts:
            scores = logits.astype(np.float64) if scores is logits else scores
            try:
                sampler.adjust(ahead, scores[row])
            except Exception as error:  # the user's processor can raise anything
                errors[row], scores[row] = error, 0
    return [
        errors[row]
        if row in errors
        else (token, _score(turns[row][0].settings, logits, row, token))
        for row, token in enumerate(_choose(turns, scores))
    ]


def _score(settings: Settings, logits: np.ndarray, row: int, token: int) -> TokenScore | None:
    if not settings.logprobs:
        return None
    return token_scores(logits[row : row + 1], [token], settings.top_logprobs)[0]


def _choose(turns: Sequence[Turn], scores: np.ndarray) -> list[int]:
    """The column of `scores`, `[rows, count]`, that each picks. Equal filters run as one."""
    groups: dict[tuple[float, int, float, float], list[int]] = {}
    for row, (sampler, _) in enumerate(turns):
        groups.setdefault(sampler.filters, []).append(row)
    if len(groups) == 1:
        return _draw(turns, scores, *turns[0][0].filters).tolist()
    columns = np.empty(len(turns), np.int64)
    for filters, rows in groups.items():
        columns[rows] = _draw([turns[row] for row in rows], scores[rows], *filters)
    return columns.tolist()


def _draw(
    turns: Sequence[Turn],
    scores: np.ndarray,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> np.ndarray:
    if not temperature:
        return scores.argmax(1)
    rows, columns, vocab_size = np.arange(len(scores)), None, scores.shape[1]
    if top_k < vocab_size:
        columns = _largest(scores, top_k, rows)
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
    uniforms: list[float] = []
    for sampler, own in groupby(turns, itemgetter(0)):
        first = len(uniforms)
        uniforms += sampler.uniforms(len(list(own)))
        if sampler.learning:
            bounds = totals[first : len(uniforms)]
            if columns is not None:
                bounds = np.zeros((len(bounds), vocab_size))
                part = slice(first, len(uniforms))
                np.put_along_axis(bounds, columns[part], weights[part], 1)
                bounds = bounds.cumsum(1)
            sampler.teach(bounds / bounds[:, -1:])
    drawn = (totals[:, -1] * uniforms < totals.T).argmax(0)
    return drawn if columns is None else columns[rows, drawn]


def _largest(scores: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    """The ascending columns of each row's largest scores. Of equals, the lowest ids are kept."""
    best = scores.argpartition(-count)[:, -count:]
    cutoffs = scores[rows, best[:, 0], None]
    if np.count_nonzero(reach := scores >= cutoffs) > best.size:
        for row in np.flatnonzero(reach.sum(1) > count):
            columns = np.flatnonzero(reach[row])
            best[row] = columns[np.argsort(-scores[row, columns], kind="stable")[:count]]
    return np.sort(best)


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
