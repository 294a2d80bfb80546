"""Text with one id for each character."""

from itertools import repeat
from string import ascii_letters

import numpy as np

from engram_deploy.errors import listing
from engram_deploy.runtimes.text.codec import UNKNOWN, Codec, Decode, Tokens


class Alphabet(Codec):
    def __init__(self, letters: dict[str, int]) -> None:
        self.letters = letters
        self.ids = {letter.swapcase(): token for letter, token in letters.items()} | letters
        self._by_id = {token: letter for letter, token in reversed(letters.items())}

    def tokens(self, text: str) -> Tokens:
        ids = np.fromiter(map(self.ids.get, text, repeat(UNKNOWN)), np.int64, len(text))
        return Tokens(ids, np.arange(len(ids))[:, None] + [0, 1])

    def describe_unknown(self, letters: str) -> str:
        return f"is not in the model's alphabet ({listing(self.letters, 30)})"

    def decoder(self, after: list[int]) -> Decode:
        return lambda token: "" if token is None else self._by_id.get(token, f"<{token}>")

    def as_written(self, text: str) -> str:
        return "".join(self._by_id[self.ids[c]] if c in self.ids else c for c in text)

    @property
    def reads_spaces(self) -> bool:
        return " " in self.ids

    def _lone_letters(self) -> dict[str, int]:
        return {letter: self.ids[letter] for letter in ascii_letters if letter in self.ids}
