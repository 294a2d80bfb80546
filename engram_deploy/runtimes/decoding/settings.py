"""The options of one request, checked before it is queued."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, TypedDict

import numpy as np

from engram_deploy.errors import InputError
from engram_deploy.runtimes.inputs import checked_ids, whole_number

DEFAULT_NEW_TOKENS = 128
MAX_NEW_TOKENS = 1 << 24
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 256, 1024
MAX_TOP_LOGPROBS = 20

# Given all ids so far and a copy of the next logits, it returns new logits or changes that copy.
LogitsProcessor = Callable[[list[int], np.ndarray], Any]


class Options(TypedDict, total=False):
    """The keywords of `submit`, `generate` and `stream`. docs/generating.md describes each."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logits_processor: LogitsProcessor | None
    seed: int | None
    min_new_tokens: int
    stop_ids: Iterable[int] | None
    stop: str | Iterable[str] | None
    logprobs: bool
    top_logprobs: int | None
    prompt_logprobs: bool
    keep_last: int | None
    speculate: bool | None
    cache_salt: str | None


@dataclass(frozen=True)
class Settings:
    """`Options` with every default filled in."""

    max_new_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    logits_processor: LogitsProcessor | None
    seed: int | None
    min_new_tokens: int
    stop_ids: frozenset[int]
    stop: tuple[str, ...]
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: bool
    keep_last: int | None
    speculate: bool
    cache_salt: str
    banned_first_ids: frozenset[int] = frozenset()

    def banning(self, always: Collection[int], first: Collection[int]) -> Self:
        """With the model's own bans, except on the ids to which the user has given a bias."""
        if not (always or first):
            return self
        return replace(
            self,
            logit_bias=dict.fromkeys(always, -math.inf) | self.logit_bias,
            banned_first_ids=frozenset(first).difference(self.logit_bias),
        )

    def new_tokens_after(self, prompt_length: int, max_length: int) -> int:
        """The most tokens to make for one prompt."""
        room = MAX_NEW_TOKENS if self.keep_last else max_length - prompt_length
        count = self.max_new_tokens
        if count is None:
            count = max(1, min(DEFAULT_NEW_TOKENS, room), self.min_new_tokens)
        if count > room:
            raise InputError(
                f"The context holds {max_length:,} tokens, and a prompt of {prompt_length:,} "
                f"leaves room for {room:,} new ones, not {count:,}. Ask for fewer, shorten the "
                "prompt, or set keep_last to go on past the context."
            )
        return count


def checked_settings(
    max_new_tokens: int | None, given: Options, defaults: Options, vocab_size: int, max_length: int
) -> Settings:
    """`defaults` are the model's own. None means the default."""
    if unknown := given.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)!r}.")
    options: dict[str, Any] = {**defaults, **{k: v for k, v in given.items() if v is not None}}

    def integer(name: str, low: int, high: int | None = None) -> int | None:
        return whole_number(options[name], name, low, high) if name in options else None

    def number(name: str, default: float, allowed: Callable[[float], bool], rule: str) -> float:
        value = options.get(name, default)
        if not (isinstance(value, Real) and math.isfinite(value) and allowed(float(value))):
            raise InputError(f"{name} must be {rule}, not {value!r:.40}.")
        return float(value)

    if max_new_tokens is not None:
        max_new_tokens = whole_number(max_new_tokens, "max_new_tokens", 0, MAX_NEW_TOKENS)
    if not isinstance(stop_ids := options["stop_ids"], Iterable):
        raise InputError(f"stop_ids must be a list of ids, not {stop_ids!r:.40}.")
    if not callable(options.get("logits_processor", print)):
        raise InputError("logits_processor must be a function of (ids, logits).")
    if not isinstance(salt := options.get("cache_salt", ""), str):
        raise InputError(f"cache_salt must be a string, not {salt!r:.40}.")
    if options.get("prompt_logprobs") and "keep_last" in options:
        raise InputError("prompt_logprobs needs the whole prompt, so it cannot go with keep_last.")
    top_logprobs = min(integer("top_logprobs", 0, MAX_TOP_LOGPROBS) or 0, vocab_size)
    asked_to_sample = bool(options.keys() & {"top_k", "top_p", "min_p", "seed"})
    most = MAX_NEW_TOKENS if max_new_tokens is None else max_new_tokens
    return Settings(
        max_new_tokens=max_new_tokens,
        temperature=number("temperature", asked_to_sample, lambda t: t >= 0, "0 or more"),
        top_k=min(integer("top_k", 0) or vocab_size, vocab_size),
        top_p=number("top_p", 1, lambda p: 0 < p <= 1, "above 0 and at most 1"),
        min_p=number("min_p", 0, lambda p: 0 <= p <= 1, "from 0 to 1"),
        repetition_penalty=number("repetition_penalty", 1, lambda p: p > 0, "above 0"),
        logit_bias=_checked_bias(options.get("logit_bias", {}), vocab_size),
        logits_processor=options.get("logits_processor"),
        seed=integer("seed", 0),
        min_new_tokens=integer("min_new_tokens", 0, most) or 0,
        stop_ids=frozenset(checked_ids(stop_ids, vocab_size, "stop_ids")),
        stop=_checked_stop(options.get("stop", ())),
        logprobs=bool(options.get("logprobs") or top_logprobs),
        top_logprobs=top_logprobs,
        prompt_logprobs=bool(options.get("prompt_logprobs")),
        keep_last=integer("keep_last", 1, max_length),
        speculate=bool(options["speculate"]),
        cache_salt=salt,
    )


def _checked_bias(bias: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise InputError(f"logit_bias must map ids to numbers, and not be {bias!r:.40}.")
    for value in bias.values():
        if not (isinstance(value, Real) and float(value) < math.inf):
            raise InputError(f"logit_bias takes numbers, or -inf to ban an id, not {value!r:.40}.")
    ids = checked_ids(bias, vocab_size, "logit_bias")
    return dict(zip(ids, map(float, bias.values()), strict=True))


def _checked_stop(stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if len(strings) > MAX_STOP_STRINGS:
        raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings, not {len(strings):,}.")
    for string in strings:
        if not (isinstance(string, str) and 0 < len(string) <= MAX_STOP_LENGTH):
            raise InputError(
                f"stop takes strings of 1 to {MAX_STOP_LENGTH:,} characters, not {string!r:.40}. "
                "Give ids as stop_ids."
            )
    return strings
