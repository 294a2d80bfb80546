"""The user's own text, FASTA or ids, as rows to compare on."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from engram_deploy.bundle import Bundle, PathLike, user_path
from engram_deploy.errors import InputError
from engram_deploy.genomics.fasta import read_fasta
from engram_deploy.genomics.streams import STANDARD_INPUT, read_text
from engram_deploy.genomics.tokens import RecordTokenizer
from engram_deploy.genomics.windows import framed
from engram_deploy.models.spec import DecoderSpec
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.inputs import checked_ids, parse_ids, row_lengths
from engram_deploy.runtimes.text import make_codec, open_codec, required
from engram_deploy.runtimes.text.codec import UNKNOWN, Codec

if TYPE_CHECKING:
    from engram_deploy.checkpoints.text import Text

_ROW = 512
_TOKENS, _FEWEST_TOKENS, _LOGITS = 8192, 1024, 1 << 26  # a large vocabulary gets fewer tokens
_CHARACTERS = 1 << 20  # read from a file; far more than those tokens
_OWN_ROWS, _OWN_LENGTH = 8, 128


@dataclass(frozen=True)
class Sample:
    text: PathLike | None = None
    fasta: PathLike | None = None
    ids: Any = None  # rows of ids, or a file with a row on each line

    def __post_init__(self) -> None:
        if len(given := [v for v in (self.text, self.fasta, self.ids) if v is not None]) > 1:
            raise InputError("Give at most one of --text, --fasta and --ids.")
        for path in given:  # now, and not after minutes of export
            is_file = isinstance(path, str | os.PathLike) and path != STANDARD_INPUT
            if is_file and not user_path(path).exists():
                raise InputError(f"The sample file {str(path)[:200]} does not exist.")

    def __bool__(self) -> bool:
        return any(value is not None for value in (self.text, self.fasta, self.ids))

    def rows(
        self, codec: Codec | None, vocab_size: int, max_length: int, bare: bool = False
    ) -> list[np.ndarray]:
        """The start of the sample, cut into rows. `bare` leaves out the start and end tokens."""
        left = min(_TOKENS, max(_FEWEST_TOKENS, _LOGITS // vocab_size))
        size, rows = min(_ROW, max_length), []
        for sequence in self._sequences(codec, bare):
            ids = np.array(checked_ids(list(islice(sequence, left)), vocab_size, "the sample"))
            rows += [ids[start : start + size] for start in range(0, len(ids), size)]
            if not (left := left - len(ids)):
                break
        if not rows:
            raise InputError("The sample is empty.")
        return rows

    def framed_rows(
        self, codec: Codec | None, vocab_size: int, max_length: int
    ) -> list[np.ndarray]:
        """For an encoder, each row of which has the start and end tokens. Empty if not given."""
        if not self or self.ids is not None:
            return self.rows(codec, vocab_size, max_length) if self else []
        codec = required(codec)
        size = max(1, min(_ROW, max_length) - len(codec.start_ids) - len(codec.end_ids))
        return [framed(codec, ids) for ids in self.rows(codec, vocab_size, size, bare=True)]

    def _sequences(self, codec: Codec | None, bare: bool) -> Iterator[Iterable[int]]:
        if self.fasta is not None:
            tokenizer = RecordTokenizer(required(codec), bare=bare, substitutes=bare)
            for _, pieces in tokenizer.records(read_fasta(self.fasta)):
                for _, parts in groupby(pieces, key=itemgetter(0)):
                    yield (token for _, part in parts for token in part.ids.tolist())
            tokenizer.finish()
        elif self.text is not None:
            codec, text = required(codec), _read(self.text)
            by_line = UNKNOWN in codec.tokens("\n").ids
            lines = filter(None, map(str.strip, text.splitlines()))
            yield from (codec.encode(part, bare) for part in (lines if by_line else [text]))
        elif isinstance(self.ids, str | os.PathLike):
            yield from (parse_ids(line, str(self.ids)) for line in _read(self.ids).splitlines())
        else:
            row_lengths(self.ids)
            yield from self.ids


def decoder_rows(
    sample: Sample, text: "Text", spec: DecoderSpec, max_length: int, bundle: Bundle | None = None
) -> list[np.ndarray]:
    """Encoded as the source does it. Only a source that takes no text leaves that to the bundle."""
    if not sample:
        return []
    codec = make_codec(text.spec, text.tokenizer, spec.causal)
    return sample.rows(
        codec or (open_codec(bundle) if bundle else None), spec.vocab_size, max_length
    )


def own_rows(model: Model) -> tuple[str, list[np.ndarray]]:
    """What the model itself writes. On random ids, a trained model's errors are not typical."""
    length = min(_OWN_LENGTH, model.max_length)
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(_OWN_ROWS, length))
    if not model.spec.causal:
        return "random ids", list(ids)
    ids[:, 1:] = model.generate(ids[:, :1], length - 1, temperature=1, seed=0, stop_ids=[])
    return "text that the model sampled", list(ids)


def _read(path: PathLike) -> str:
    text = read_text(path, _CHARACTERS + 1)
    # A word or an id that the limit has cut in two is left out.
    return text.rsplit(maxsplit=1)[0] if len(text) > _CHARACTERS and text.strip() else text
