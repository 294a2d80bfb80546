"""Ids to text, one id at a time, for any ids.

The library's own stream raises where a later id changes the text of earlier ones. With byte
fallback, a single invalid byte does that to all the bytes before it.
"""

from collections.abc import Collection
from itertools import islice, takewhile

from tokenizers import Tokenizer

_UNFINISHED = "\ufffd"
_CHARACTER_BYTES = 4
_PROMPT_TAIL = 3 * _CHARACTER_BYTES
_EAGER_IDS = 32  # a longer run of invalid bytes is decoded again only once it has doubled


class Detokenizer:
    # The ids before matter: many tokenizers drop the space in front of a text's first word.
    _context: list[int]
    _context_text: str
    _held: list[int]  # ids that end in an unfinished character
    _shown: str  # the text of those that are the prompt's

    def __init__(self, tokenizer: Tokenizer, hidden: Collection[int], after: list[int]) -> None:
        """`hidden` ids have no text. `after` is the prompt, whose text has been shown."""
        self._tokenizer, self._hidden = tokenizer, hidden
        tail = list(islice(filter(self._visible, reversed(after)), _PROMPT_TAIL))[::-1]
        # The tail may begin inside a character, and would then never become valid.
        starts = range(_CHARACTER_BYTES if len(tail) == _PROMPT_TAIL else 1)
        if tail and _UNFINISHED not in self._decode(tail[-1:]):
            starts = range(len(tail) - 1, len(tail))
        self._resume(tail[min(starts, key=lambda start: self._resume(tail[start:])) :])

    def step(self, token: int | None) -> str:
        """The text that `token` completes. None gives all that is still held back."""
        if token is not None:
            if not self._visible(token):
                return ""
            self._held.append(token)
            if (count := len(self._held)) > _EAGER_IDS and count & count - 1:
                return ""
        text = self._held_text()
        if token is not None and text.endswith(_UNFINISHED):
            return ""
        shown = len(list(takewhile(bool, map(str.__eq__, self._shown, text))))
        if self._held:
            self._context, self._held, self._shown = self._held, [], ""
            self._context_text = self._decode(self._context)
        return text[shown:]

    def _resume(self, prompt: list[int]) -> int:
        """Takes the state in which `prompt` leaves it. Returns how many ids are held back."""
        self._context, self._context_text, self._held, self._shown = [], "", [], ""
        for token in prompt:
            self.step(token)
        self._shown = self._held_text()
        return len(self._held)

    def _held_text(self) -> str:
        text = self._decode(self._context + self._held)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._held)

    def _visible(self, token: int) -> bool:
        return token not in self._hidden and self._tokenizer.id_to_token(token) is not None

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False) if ids else ""
