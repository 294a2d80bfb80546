"""What a tokenizer has ids for. The library itself drops or replaces the rest without a word."""

import json
import re
from functools import cached_property, lru_cache

from tokenizers import Tokenizer, models

from engram_deploy.bundle.tokenizer import probe_ids

_FEW_TOKENS = 1024
_ONE_LETTER = (".{1}", ".{1,1}", r"\\w", r"\\S")  # patterns, as JSON has them
_PLACEHOLDER = re.compile(r"<.+>|\[.+\]")  # as in <pad>, which need not be declared special


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._is_bpe = tokenizer, isinstance(tokenizer.model, models.BPE)
        self.added = tokenizer.get_added_tokens_decoder()
        self.lacks = lru_cache(1 << 16)(self._lacks)

    @cached_property
    def unknown_id(self) -> int | None:
        if isinstance(self._tokenizer.model, models.Unigram):  # it has no attribute for this
            return json.loads(self._tokenizer.to_str())["model"]["unk_id"]
        token = self._tokenizer.model.unk_token
        return None if token is None else self._tokenizer.token_to_id(token)

    @cached_property
    def added_pattern(self) -> str:
        """Matches the tokens that are found in a text as they are, before anything else is done."""
        contents = sorted((token.content for token in self.added.values()), key=len, reverse=True)
        return "|".join(map(re.escape, contents)) or "(?!)"

    @cached_property
    def spaced_length(self) -> int | None:
        """The k of a vocabulary of k-mers that the tokenizer finds only between spaces."""
        words = [] if self._is_bpe else self._ordinary
        if not words or not all(word.isalpha() for word in words):
            return None
        longest = sorted(word for word in words if len(word) == len(words[-1]))
        length, word = len(longest[0]), longest[0]
        twice = [self._tokenizer.token_to_id(word)] * 2
        is_complete = 2 * len(longest) >= 4**length
        needs_space = self._ids(f"{word} {word}") == twice != self._ids(word + word)
        return length if is_complete and needs_space else None

    @property
    def may_be_letterwise(self) -> bool:
        """Whether no token holds two letters, and no pattern can look at two."""
        if self._tokenizer.get_vocab_size() > _FEW_TOKENS:
            return False
        added = [token.content for token in self.added.values() if token.content.isalpha()]
        fields = json.loads(self._tokenizer.to_str())
        steps = json.dumps([fields["normalizer"], fields["pre_tokenizer"]])
        patterns = re.findall(r'"(?:Regex|String)": "(.*?)"}', steps)
        is_simple = all(len(pattern) <= 1 or pattern in _ONE_LETTER for pattern in patterns)
        return is_simple and max(map(len, [*self._ordinary, *added]), default=0) == 1

    def _lacks(self, letter: str) -> bool:
        """Whether no token can hold this character."""
        if "\ud800" <= letter <= "\udfff":
            return True
        if not self._is_bpe:  # a letter may have no token of its own, and still be in others
            seen = "".join(self._pieces(letter)) or self._normalized(letter)
            if seen and set(seen) <= self._letters:
                return False
        ids = self._ids(letter)
        if ids is None or self.unknown_id in ids or (letter.isalnum() and not ids):
            return True
        # The difference leaves out a space that the tokenizer puts in front of every text.
        return self._is_bpe and self._dropped_bytes(2 * letter) > self._dropped_bytes(letter)

    @cached_property
    def _ordinary(self) -> list[str]:
        """Shortest first."""
        tokens = self._tokenizer.get_vocab(with_added_tokens=False).items()
        usual = (t for t, i in tokens if i not in self.added and i != self.unknown_id)
        return sorted((token for token in usual if not _PLACEHOLDER.fullmatch(token)), key=len)

    @cached_property
    def _letters(self) -> set[str]:
        return set("".join(self._ordinary))

    def _ids(self, text: str) -> list[int] | None:
        return probe_ids(self._tokenizer, text, add_special_tokens=False)

    def _normalized(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return normalizer.normalize_str(text) if normalizer else text

    def _pieces(self, text: str) -> list[str]:
        text, splitter = self._normalized(text), self._tokenizer.pre_tokenizer
        return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def _dropped_bytes(self, text: str) -> int:
        pieces, tokenize = self._pieces(text), self._tokenizer.model.tokenize
        kept = sum(token.offsets[1] - token.offsets[0] for p in pieces for token in tokenize(p))
        return len("".join(pieces).encode()) - kept
