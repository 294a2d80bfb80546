"""The one rule that turns text into ids, for prompts, chats, scores and samples alike.

A letter keeps its own ids if the model has any, and takes those of its other case if not. What is
left is marked unknown, and is never dropped or guessed at.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from engram_deploy.errors import InputError

UNKNOWN = -1
# Takes ids one by one and gives the text that each completes. None ends it, and gives what is left.
Decode = Callable[[int | None], str]


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [T]; UNKNOWN for letters that have no id
    spans: np.ndarray  # [T, 2]: the letters that each covers, from 0; none for a start token

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.spans[part])

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(np.concatenate([self.ids, other.ids]), np.vstack([self.spans, other.spans]))

    @property
    def letters(self) -> int:
        return int((self.spans[:, 1] - self.spans[:, 0]).sum())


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
        tokens = self.substituted(text) if substitutes else self.tokens(text)
        if len(unknown := tokens.spans[tokens.ids == UNKNOWN]):
            start, end = unknown[0].tolist()
            letters = text[start:end]
            raise InputError(
                f"{letters[:20]!r} at position {start + 1:,} {self.describe_unknown(letters)}."
            )
        return tokens

    def decode(self, ids: list[int]) -> str:
        return "".join(map(self.decoder(after=[]), [*ids, None]))


def runs(marks: np.ndarray) -> Iterator[tuple[int, int, bool]]:
    """The start, end and value of each run of equal `marks`."""
    edges = [0, *(np.flatnonzero(marks[1:] != marks[:-1]) + 1).tolist(), len(marks)]
    for start, end in zip(edges, edges[1:] if len(marks) else (), strict=False):
        yield start, end, bool(marks[start])
