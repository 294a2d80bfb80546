"""The one rule that turns text into ids, for prompts, chats, scores and samples alike.

A letter keeps its own ids if the model has any, and takes those of its other case if not. What is
left is marked unknown, and is never dropped or guessed at.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from engram_deploy.errors import InputError

UNKNOWN = -1
# Takes ids one by one and gives the text that each completes. None ends it, and gives what is left.
Decode = Callable[[int | None], str]


@dataclass(slots=True)
class Tokens:
    ids: np.ndarray  # [T]; UNKNOWN for letters that have no id
    spans: np.ndarray  # [T, 2]: the letters that each covers, from 0; none for a start token

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.spans[part])

    def __add__(self, other: "Tokens") -> "Tokens":
        if not len(self.ids):
            return other
        return Tokens(np.concatenate([self.ids, other.ids]), np.vstack([self.spans, other.spans]))


NO_TOKENS = Tokens(np.zeros(0, np.int64), np.zeros((0, 2), np.int64))


class Codec(ABC):
    start_ids: tuple[int, ...] = ()  # put before every text
    end_ids: tuple[int, ...] = ()  # put after it, unless the model is one that continues text
    unknown_id: int | None = None  # the token for letters that have none of their own

    @abstractmethod
    def tokens(self, text: str) -> Tokens:
        """Without the start and end ids."""

    @abstractmethod
    def describe_unknown(self, letters: str) -> str:
        """Why these letters have no id, as the end of a sentence about them."""

    @abstractmethod
    def decoder(self, after: list[int]) -> Decode:
        """For the ids that follow `after`. It takes any ids, and gives none of `after`'s text."""

    @abstractmethod
    def as_written(self, text: str) -> str:
        """`text` in the case in which the model writes it."""

    @property
    @abstractmethod
    def reads_spaces(self) -> bool:
        """Whether the model may be one for prose, to which spaces matter."""

    def substituted(self, text: str) -> Tokens:
        """`tokens`, but with the unknown token wherever the tokenizer itself puts one."""
        return self.tokens(text)

    def tokens_of_all(self, texts: list[str], substitutes: bool = False) -> list[Tokens]:
        """`tokens` or `substituted` of each, in bulk. The arrays may share memory."""
        found: list[Tokens | None] = [None] * len(texts)
        if self._letter_table is not None:
            ids, sizes = self._looked_up("".join(texts)), list(map(len, texts))
            spans, ends = np.arange(max(sizes))[:, None] + [0, 1], list(accumulate(sizes))
            found = [Tokens(ids[e - n : e], spans[:n]) for e, n in zip(ends, sizes, strict=True)]
            for index in set(
                np.searchsorted(ends, np.flatnonzero(ids == UNKNOWN), "right").tolist()
            ):
                found[index] = None
        others = [text for text, tokens in zip(texts, found, strict=True) if tokens is None]
        rest = iter(self._tokens_of_all(others, substitutes))
        return [next(rest) if tokens is None else tokens for tokens in found]

    def letter_ids(self, text: str) -> np.ndarray | None:
        """The ids of `text` if each of its letters is a token, whatever its neighbours are."""
        if self._letter_table is None or (ids := self._looked_up(text)).min(initial=0) == UNKNOWN:
            return None
        return ids

    def special_id(self, text: str) -> int | None:
        """The id of a special token, such as `<|im_end|>`, which decoding leaves out."""
        return None

    def token_text(self, token: int) -> str | None:
        """One token's text in the middle of a text. None if it is no whole characters."""
        decode = self.decoder(after=[token])
        text = decode(token) + decode(None)
        return text if text and "\ufffd" not in text else None

    def encode(self, text: str, bare: bool = False) -> list[int]:
        """`bare` leaves out the start and end ids."""
        ids = self.known_tokens(text).ids.tolist()
        return ids if bare else self.framed(ids)

    def framed(self, ids: list[int]) -> list[int]:
        return [*self.start_ids, *ids, *self.end_ids]

    def known_tokens(self, text: str, substitutes: bool = False) -> Tokens:
        """`tokens` or `substituted`, but a letter that is left with no id is an error."""
        if not isinstance(text, str):
            raise InputError(f"Text must be a string, not {text!r:.40}.")
        (tokens,) = self.tokens_of_all([text], substitutes)
        if len(unknown := tokens.spans[tokens.ids == UNKNOWN]):
            start, end = unknown[0].tolist()
            letters = text[start:end]
            raise InputError(
                f"{letters[:20]!r} at position {start + 1:,} {self.describe_unknown(letters)}."
            )
        return tokens

    def decode(self, ids: list[int]) -> str:
        return "".join(map(self.decoder(after=[]), [*ids, None]))

    def _tokens_of_all(self, texts: list[str], substitutes: bool) -> list[Tokens]:
        return list(map(self.substituted if substitutes else self.tokens, texts))

    @abstractmethod
    def _lone_letters(self) -> dict[str, int]:
        """The ids of those ASCII letters that are always a token by themselves."""

    @cached_property
    def _letter_table(self) -> np.ndarray | None:
        letters = self._lone_letters()
        return (
            np.array([letters.get(chr(code), UNKNOWN) for code in range(128)]) if letters else None
        )

    def _looked_up(self, text: str) -> np.ndarray:
        assert self._letter_table is not None
        return self._letter_table.take(np.frombuffer(text.encode("ascii", "replace"), np.uint8))


def runs(marks: np.ndarray) -> Iterator[tuple[int, int, bool]]:
    """The start, end and value of each run of equal `marks`."""
    edges = [0, *(np.flatnonzero(marks[1:] != marks[:-1]) + 1).tolist(), len(marks)]
    for start, end in zip(edges, edges[1:] if len(marks) else (), strict=False):
        yield start, end, bool(marks[start])
