"""Text through a `tokenizer.json`."""

import re
from functools import cached_property
from itertools import chain, pairwise, product
from string import ascii_letters

import numpy as np
from tokenizers import Encoding, Tokenizer

from engram_deploy.errors import InputError
from engram_deploy.runtimes.text.codec import NO_TOKENS, UNKNOWN, Codec, Decode, Tokens, runs
from engram_deploy.runtimes.text.detokenizer import Detokenizer
from engram_deploy.runtimes.text.vocabulary import Vocabulary

_NO_ID = (1 << 32) - 1
_IS_ALPHANUMERIC = np.array([code < 128 and chr(code).isalnum() for code in range(129)])


class Subwords(Codec):
    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        """A model that `continues` its text gets no end ids, which would tell it to start anew."""
        self.tokenizer, self._vocabulary = tokenizer, Vocabulary(tokenizer)
        self._special = {t.content: i for i, t in self._vocabulary.added.items() if t.special}
        self._hidden = frozenset(self._special.values())
        marker = tokenizer.encode("", add_special_tokens=False)
        marker.pad(len(marker) + 1, pad_id=_NO_ID)
        ids = tokenizer.post_process(marker).ids
        self.start_ids = tuple(ids[: ids.index(_NO_ID)])
        self.end_ids = () if continues else tuple(ids[ids.index(_NO_ID) + 1 :])

    def tokens(self, text: str) -> Tokens:
        text, lacking = self._folded(text)
        if text and not lacking.any():  # joining parts would cost a short text as much again
            return self._tokenize(text)
        parts = [NO_TOKENS]
        for start, end, lacks in runs(lacking):
            if lacks:
                parts.append(Tokens(np.array([UNKNOWN]), np.array([[start, end]])))
                continue
            part = self._tokenize(text[start:end])
            parts.append(Tokens(part.ids, part.spans + start))
        return Tokens(np.concatenate([p.ids for p in parts]), np.vstack([p.spans for p in parts]))

    @cached_property
    def unknown_id(self) -> int | None:  # type: ignore[override]
        return self._vocabulary.unknown_id

    def substituted(self, text: str) -> Tokens:
        if self.unknown_id is None or re.search("[\ud800-\udfff]", text):
            return self.tokens(text)
        return self._tokenize(self._folded(text)[0], marks_unknown=False)

    def describe_unknown(self, letters: str) -> str:
        if self._folded(letters)[1].any():
            return "is not in the tokenizer's vocabulary"
        return "has known letters, but is no token. With k-mers, the length must be a multiple of k"

    def decoder(self, after: list[int]) -> Decode:
        return Detokenizer(self.tokenizer, self._hidden, after).step

    def decode(self, ids: list[int]) -> str:
        text = self.tokenizer.decode(ids)
        # With byte fallback, the library lets one invalid byte spoil its valid neighbours.
        return super().decode(ids) if "\ufffd" in text else text

    def as_written(self, text: str) -> str:
        return self._folded(text)[0]

    @property
    def reads_spaces(self) -> bool:
        return not self._vocabulary.lacks(" ") and self._vocabulary.spaced_length is None

    def special_id(self, text: str) -> int | None:
        return self._special.get(text)

    def token_text(self, token: int) -> str | None:
        is_special = token in self._hidden
        return self.tokenizer.id_to_token(token) if is_special else super().token_text(token)

    def _tokens_of_all(self, texts: list[str], substitutes: bool) -> list[Tokens]:
        marks_unknown = not substitutes or self.unknown_id is None
        lacking = set(filter(self._vocabulary.lacks, set("".join(texts))))
        plain = dict.fromkeys(
            text for text in texts if text and not any(c in text for c in lacking)
        )
        found = dict(zip(plain, self._tokenize_all(list(plain), marks_unknown), strict=True))
        alone = self.substituted if substitutes else self.tokens
        return [found[text] if text in found else alone(text) for text in texts]

    def _lone_letters(self) -> dict[str, int]:
        if not self._vocabulary.may_be_letterwise:
            return {}
        try:
            alone = {letter: self.tokens(letter).ids.tolist() for letter in ascii_letters}
            ids = {c: own[0] for c, own in alone.items() if len(own) == 1 and own != [UNKNOWN]}
            pairs = "".join(chain.from_iterable(product(ids, repeat=2)))
            found = self.tokens(pairs)
        except InputError:
            return {}
        is_same = found.ids.tolist() == [ids[letter] for letter in pairs]
        return ids if is_same and (np.diff(found.spans) == 1).all() else {}

    def _folded(self, text: str) -> tuple[str, np.ndarray]:
        """`text` with each letter in a case that has ids, and where it has a letter with none."""
        lacks, lacking = self._vocabulary.lacks, np.zeros(len(text), bool)
        if not (letters := list(filter(lacks, set(text)))):
            return text, lacking
        codes, ordinary = _codes(text).copy(), np.ones(len(text), bool)
        for added in re.finditer(self._vocabulary.added_pattern, text):
            ordinary[added.start() : added.end()] = False
        others = {c: o for c in letters if len(o := c.swapcase()) == 1 and not lacks(o)}
        lacking = np.isin(codes, [ord(c) for c in letters if c not in others]) & ordinary
        for letter, other in others.items():
            codes[(codes == ord(letter)) & ordinary] = ord(other)
        return codes.tobytes().decode("utf-32-le", "surrogatepass"), lacking

    def _tokenize(self, text: str, marks_unknown: bool = True) -> Tokens:
        return self._tokenize_all([text], marks_unknown)[0]

    def _tokenize_all(self, texts: list[str], marks_unknown: bool) -> list[Tokens]:
        cuts = list(map(self._kmer_cuts, texts))
        spaced = [
            " ".join(text[start:end] for start, end in pairwise([0, *own, len(text)]))
            for text, own in zip(texts, cuts, strict=True)
        ]
        try:
            if len(spaced) == 1:  # a batch wakes the library's threads
                encodings = [self.tokenizer.encode(spaced[0], add_special_tokens=False)]
            else:
                encodings = self.tokenizer.encode_batch(spaced, add_special_tokens=False)
        except Exception as error:  # the library raises plain Exception
            raise InputError(
                f"The tokenizer has no token for a word of this text, and none for unknown words "
                f"({error})."
            ) from None
        parts = zip(texts, cuts, encodings, strict=True)
        return [self._read(*own, marks_unknown) for own in parts]

    def _read(self, text: str, cuts: list[int], encoding: Encoding, marks_unknown: bool) -> Tokens:
        """Known letters can still make up an unknown word, which is replaced or left out."""
        ids = np.array(encoding.ids, np.int64)
        spans = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
        if cuts:
            spans -= np.searchsorted(np.add(cuts, np.arange(len(cuts))), spans)
        # Several tokens may claim one character, as its bytes do. It is left to the last.
        spans[:-1, 1] = np.minimum(np.maximum(spans[1:, 0], spans[:-1, 0]), spans[:-1, 1])
        if marks_unknown and (unknown := self.unknown_id) is not None:
            name = self.tokenizer.id_to_token(unknown)
            for index in np.flatnonzero(ids == unknown):
                if text[slice(*spans[index])].strip() != name:  # or it was typed on purpose
                    ids[index] = UNKNOWN
        return _with_gaps(Tokens(ids, spans), text)

    def _kmer_cuts(self, text: str) -> list[int]:
        """Where a tokenizer of spaced k-mers needs a space that the text lacks."""
        if (k := self._vocabulary.spaced_length) is None:
            return []
        cuts: list[int] = []
        for word in re.finditer(rf"{self._vocabulary.added_pattern}|([^\W\d_]+)", text):
            start, end = word.span(1)
            rest = end - (end - start) % k
            cuts += range(start + k, min(rest + 1, end), k)
            has_id = self.tokenizer.token_to_id
            if has_id(text[rest:end]) is None and None not in map(has_id, text[rest:end]):
                cuts += range(rest + 1, end)
        return cuts


def _with_gaps(tokens: Tokens, text: str) -> Tokens:
    """Adds an unknown token for each gap between tokens that holds a letter or a digit."""
    gaps = np.concatenate([[0], tokens.spans.ravel(), [len(text)]]).reshape(-1, 2)
    if not (gaps[:, 1] > gaps[:, 0]).any():
        return tokens
    counts = np.r_[0, _IS_ALPHANUMERIC[np.minimum(_codes(text), 128)].cumsum()]
    places = np.flatnonzero(counts[gaps[:, 1]] > counts[gaps[:, 0]])
    return Tokens(
        np.insert(tokens.ids, places, UNKNOWN), np.insert(tokens.spans, places, gaps[places], 0)
    )


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
