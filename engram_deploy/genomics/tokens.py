"""A FASTA record's letters to ids, in stretches between the letters that the model lacks."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.errors import InputError, listing
from engram_deploy.genomics.batches import groups
from engram_deploy.genomics.fasta import Record
from engram_deploy.genomics.streams import input_name, read_text
from engram_deploy.runtimes.text.alphabet import Alphabet
from engram_deploy.runtimes.text.codec import UNKNOWN, Codec, Tokens, runs

MAX_TOKENIZED_LETTERS = 1 << 23  # a tokenizer takes a record whole, at some 200 bytes a letter
_ENOUGH_LETTERS = 1 << 14  # to tell what kind of sequence a file holds
_PIECE = 1 << 12
_BULK = 1 << 14  # letters that are tokenised at once
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.-]")  # the last three stand for a stop or a gap
_NOT_A_NUCLEOTIDE = re.compile(r"[^ACGTURYKMSWBDHVNX*.\s-]", re.IGNORECASE)

Pieces = Iterator[tuple[int, Tokens]]  # each with the number of its stretch, which is a text
# A record's key, a part of its letters, their tokens, and whether all of those are surely known.
_Tokenized = tuple[Any, str, Tokens, bool]


class RecordTokenizer:
    """For the records of one file, in order. `strict` refuses every letter that has no id.

    `bare` leaves out the start tokens. With `substitutes`, a tokenizer's unknown token stands for
    such letters, as it did in an encoder's training, and they do not end a stretch.
    """

    def __init__(
        self, codec: Codec, strict: bool = False, *, bare: bool = False, substitutes: bool = False
    ) -> None:
        self._codec, self._strict, self._start = codec, strict, _start_tokens(codec, bare)
        self._substitutes = substitutes and codec.unknown_id is not None
        self._piece = _PIECE if isinstance(codec, Alphabet) else MAX_TOKENIZED_LETTERS + 1
        self._reads_spaces = codec.reads_spaces
        self.length = 0  # of the record so far, in letters
        self.letters, self._left_out = 0, Counter[str]()
        self._first_left_out = ""

    @property
    def has_seen_enough(self) -> bool:
        return self.letters >= _ENOUGH_LETTERS

    def records(self, records: Iterable[Record]) -> Iterator[tuple[str, Pieces]]:
        """Each record's name and pieces, which must be read before the next record's."""
        texts = (
            ((number, record.name), text)
            for number, record in enumerate(records)
            for text in self._texts(record)
        )
        for (_, name), own in groupby(self._in_bulk(texts), itemgetter(0)):
            yield name, self._pieces(name, own)

    def _in_bulk(self, texts: Iterable[tuple[object, str]]) -> Iterator[_Tokenized]:
        for group in groups(texts, lambda entry: len(entry[1]), _BULK, _BULK):
            found = self._codec.tokens_of_all([text for _, text in group], self._substitutes)
            ids = np.concatenate([tokens.ids for tokens in found])
            is_known = UNKNOWN not in ids and not (
                self._substitutes and self._codec.unknown_id in ids
            )
            for (key, text), tokens in zip(group, found, strict=True):
                yield key, text, tokens, is_known

    def _pieces(self, name: str, parts: Iterable[_Tokenized]) -> Pieces:
        self.length, stretch, is_open = 0, 0, False
        for _, text, tokens, is_known in parts:
            if self._substitutes and not is_known:
                self._count_substitutes(name, text, tokens)
            whole = [(0, len(tokens), False)] * bool(tokens)
            for start, end, unknown in whole if is_known else runs(tokens.ids == UNKNOWN):
                part = tokens if is_known else tokens[start:end]
                if unknown:
                    self._leave_out(name, text, int(part.spans[0, 0]), int(part.spans[-1, 1]))
                    stretch, is_open = stretch + 1, False
                    continue
                if self.length:
                    part = Tokens(part.ids, part.spans + self.length)
                yield stretch, part if is_open else self._start + part
                is_open = True
            self.length += len(text)
            self.letters += len(text)
            if self._left_out and self.letters - self._left_out["N"] >= _ENOUGH_LETTERS:
                self._check_kind()

    def finish(self) -> None:
        """Refuses a file of another kind of sequence, or else says what was left out."""
        self._check_kind()
        if count := self._left_out.total():
            if count == self.letters:
                raise InputError(f"The model can read none of this file. {self._first_left_out}")
            kinds = listing(f"{n:,} {letter}" for letter, n in self._left_out.most_common())
            message = (
                f"Left out {count:,} of {self.letters:,} letters, for which the model has no "
                f"token ({kinds}). Each stretch between them starts from empty state."
            )
            if self._substitutes:
                message = (
                    f"The model has no token for {count:,} of {self.letters:,} letters ({kinds}). "
                    "It reads its unknown token in their place."
                )
            warnings.warn(message, stacklevel=2)

    def _count_substitutes(self, name: str, text: str, tokens: Tokens) -> None:
        for start, end, is_substitute in runs(tokens.ids == self._codec.unknown_id):
            if is_substitute:
                self._leave_out(name, text, *tokens.spans[[start, end - 1], [0, 1]].tolist())

    def _check_kind(self) -> None:
        """N does not count: it is over half of some real chromosomes."""
        known = self.letters - self._left_out.total()
        if (foreign := self._left_out.total() - self._left_out["N"]) > known:
            raise InputError(
                f"The model has no token for {foreign:,} of the first {self.letters:,} letters. "
                f"Is this the kind of sequence that it was trained on? {self._first_left_out}"
            )

    def _leave_out(self, name: str, text: str, start: int, end: int) -> None:
        """Only a residue is left out. Anything else means that the file is not what it seems."""
        stray = _NOT_A_RESIDUE.search(text, start, end)
        if stray or not self._first_left_out:
            at = stray.start() if stray and not self._strict else start
            letters = text[at:end][: 1 if stray or isinstance(self._codec, Alphabet) else 20]
            self._first_left_out = (
                f"Record {name!r}, position {self.length + at + 1:,}: {letters!a} "
                f"{self._codec.describe_unknown(letters)}."
            )
        if stray or self._strict:
            raise InputError(self._first_left_out)
        self._left_out.update(text[start:end].upper())

    def _texts(self, record: Record) -> Iterator[str]:
        """An alphabet takes a record in pieces of any size. A tokenizer needs it whole."""
        pieces: list[str] = []
        size, spaced, has_words = 0, False, False
        for line in chain(record.lines, [None]):
            if line is not None:
                words = line.split()
                pieces += words
                size += sum(map(len, words))
                if self._reads_spaces:
                    spaced |= len(words) > 1
                    has_words |= bool(_NOT_A_NUCLEOTIDE.search(line))
            if spaced and has_words:
                raise InputError(
                    f"Record {record.name!r} looks like prose, and the model reads spaces. White "
                    "space in FASTA is only layout, so another text than this would be scored."
                )
            if size > MAX_TOKENIZED_LETTERS:
                raise InputError(
                    f"Record {record.name!r} is over {MAX_TOKENIZED_LETTERS:,} letters, the limit "
                    "for a bundle with a tokenizer. Split it, or export with an alphabet."
                )
            if size >= self._piece or line is None:
                yield "".join(pieces)
                pieces, size = [], 0


def text_tokens(
    codec: Codec, path: PathLike, *, bare: bool, substitutes: bool
) -> tuple[int, list[tuple[int, Tokens]]]:
    """A text file's length, and its stretches: one or, with no token for a newline, its lines."""
    if len(text := read_text(path, MAX_TOKENIZED_LETTERS + 1)) > MAX_TOKENIZED_LETTERS:
        raise InputError(
            f"{input_name(path)} is over the limit of {MAX_TOKENIZED_LETTERS:,} characters for a "
            "text. Split it."
        )
    if not text.strip():
        raise InputError(f"{input_name(path)} is empty.")
    by_line, stretches = UNKNOWN in codec.tokens("\n").ids, []
    for part in re.finditer(r"\S(.*\S)?" if by_line else r"(?s).+", text):
        tokens = codec.substituted(part[0]) if substitutes else codec.tokens(part[0])
        tokens = Tokens(tokens.ids, tokens.spans + part.start())
        for start, end in tokens.spans[tokens.ids == UNKNOWN][:1].tolist():
            line, letters = text.count("\n", 0, start) + 1, text[start:end]
            raise InputError(
                f"{input_name(path)}, line {line:,}: {letters[:20]!r} "
                f"{codec.describe_unknown(letters)}."
            )
        stretches.append(_start_tokens(codec, bare) + tokens)
    return len(text), list(enumerate(stretches))


def _start_tokens(codec: Codec, bare: bool) -> Tokens:
    ids = np.array(() if bare else codec.start_ids, np.int64)
    return Tokens(ids, np.zeros((len(ids), 2), np.int64))
