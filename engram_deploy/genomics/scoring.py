"""Scoring a file, record by record."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.errors import listing
from engram_deploy.genomics.fasta import Record, read_fasta
from engram_deploy.genomics.streams import input_size
from engram_deploy.genomics.tokens import RecordTokenizer
from engram_deploy.genomics.windows import Window, scored, windows
from engram_deploy.progress import progress
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.inputs import whole_number

# Given a record's name, `[T, 2]` spans of letters from 0, and each span's log-probability.
PerToken = Callable[[str, np.ndarray, np.ndarray], None]
MAX_REMEMBERED_NAMES = 1 << 20  # a file of reads has too many to keep
_MAX_WINDOWS_AHEAD = 1 << 14


@dataclass(frozen=True)
class Score:
    id: str
    length: int  # in letters
    log_likelihood: float | None  # natural log; None if no token was scored
    scored: int  # the letters that it is summed over


def score(
    model: Model,
    fasta: PathLike,
    *,
    window: int | None = None,
    per_token: PerToken | None = None,
    strict: bool = False,
) -> Iterator[Score]:
    """Yields each record's score, in order. `window` defaults to the model's context.

    Letters that the model lacks, such as N, are left out with a warning, or refused if `strict`.
    """
    model.check_causal()
    tokenizer = RecordTokenizer(model.text_codec(), strict)
    size = whole_number(
        model.max_length if window is None else window, "window", 2, model.max_length
    )

    def waiting(advance: Callable[[float], None]) -> Iterator[Window]:
        for record in _noting_repeats(read_fasta(fasta, advance)):
            yield from windows(record, tokenizer, size)
        tokenizer.finish()

    def scores() -> Iterator[Score]:
        total, letters = 0.0, 0
        with progress("Scoring", input_size(fasta)) as advance:
            # A file of the wrong kind is refused before any of its records has a score.
            parts, ahead = waiting(advance), deque[Window]()
            for part in parts:
                ahead.append(part)
                if tokenizer.has_seen_enough or len(ahead) == _MAX_WINDOWS_AHEAD:
                    break
            for part, values in scored(
                model, chain((ahead.popleft() for _ in range(len(ahead))), parts)
            ):
                tokens = part.tokens[part.first :]
                total, letters = total + float(values.sum()), letters + tokens.letters
                if per_token:
                    per_token(part.name, tokens.spans, values)
                if part.length is not None:
                    yield Score(part.name, part.length, total if letters else None, letters)
                    total, letters = 0.0, 0

    return scores()


def _noting_repeats(records: Iterable[Record]) -> Iterator[Record]:
    seen: set[int] = set()
    examples: dict[str, None] = {}
    count = 0
    for record in records:
        if (key := hash(record.name)) in seen:
            count += 1
            if len(examples) < 3:
                examples[f"{record.name!r:.60}"] = None
        elif len(seen) < MAX_REMEMBERED_NAMES:
            seen.add(key)
        yield record
    if count:
        warnings.warn(
            f"Names are repeated: {count:,} of the records have the name of an earlier one, such "
            f"as {listing(examples)}. Each has its own row, in the file's order.",
            stacklevel=2,
        )
