"""Reading a file as windows of tokens that fit the model's context."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.errors import InputError, listing
from engram_deploy.genomics.fasta import Record, read_fasta
from engram_deploy.genomics.runners import Runner
from engram_deploy.genomics.streams import input_size
from engram_deploy.genomics.tokens import RecordTokenizer
from engram_deploy.progress import progress
from engram_deploy.runtimes.inputs import whole_number
from engram_deploy.runtimes.text.codec import NO_TOKENS, Codec, Tokens

MAX_REMEMBERED_NAMES = 1 << 20  # a file of reads has too many to keep
_MAX_WINDOWS_AHEAD = 1 << 14


@dataclass(slots=True)
class Window:
    name: str
    tokens: Tokens
    own: slice  # the tokens that it answers for; the others are context
    length: int | None  # the record's letters, on its last window

    @property
    def has_tokens(self) -> bool:
        """Of its own."""
        return self.own.start < self.own.stop

    @property
    def letters(self) -> int:
        """From its first own token to its last."""
        spans, own = self.tokens.spans, self.own
        return spans.item(own.stop - 1, 1) - spans.item(own.start, 0) if self.has_tokens else 0


@dataclass(frozen=True)
class Cutting:
    """How a stretch is cut. Each window answers for the tokens that no earlier one did."""

    size: int
    stride: int
    ahead: int = 0  # tokens at a window's end that are left to the next, which sees past them
    skipped: int = 0  # tokens at a stretch's start that nothing predicts

    @classmethod
    def causal(cls, size: int) -> Self:
        return cls(size, size // 2, skipped=1)

    @classmethod
    def centred(cls, size: int) -> Self:
        return cls(size, max(1, size // 2), ahead=size // 4)

    @classmethod
    def tiles(cls, size: int) -> Self:
        return cls(size, size)

    def windows(
        self, name: str, pieces: Iterable[tuple[int, Tokens]], length: Callable[[], int]
    ) -> Iterator[Window]:
        """`pieces` come with the number of their stretch. `length` is asked after the last."""
        held, first, current, end = NO_TOKENS, self.skipped, 0, self.size - self.ahead
        for stretch, piece in pieces:
            if stretch != current:
                if len(held) > first:
                    yield Window(name, held, slice(first, len(held)), None)
                held, first, current = NO_TOKENS, self.skipped, stretch
            held += piece
            while len(held) > self.size:
                yield Window(name, held[: self.size], slice(first, end), None)
                held, first = held[self.stride :], end - self.stride
        yield Window(name, held, slice(first, max(first, len(held))), length())


def framed(codec: Codec, ids: np.ndarray) -> np.ndarray:
    """`ids` between the start and end tokens."""
    if not (codec.start_ids or codec.end_ids):
        return ids
    return np.concatenate([codec.start_ids, ids, codec.end_ids], dtype=np.int64, casting="unsafe")


def room(model: Runner, window: int | None) -> int:
    """How many of a record's own tokens fit in `window` tokens, or in the context."""
    codec = model.text_codec()
    frame = len(codec.start_ids) + len(codec.end_ids)
    if model.max_length <= frame:
        raise InputError("The model's context holds nothing but its start and end tokens.")
    size = model.max_length if window is None else window
    return whole_number(size, "window", frame + 1, model.max_length) - frame


@contextmanager
def reading_windows(
    fasta: PathLike, tokenizer: RecordTokenizer, cutting: Cutting, title: str
) -> Iterator[tuple[Iterator[Window], Callable[[int], None]]]:
    """Yields the file's windows, and a function to tell how many more letters are finished."""
    read, finished, shown = 0.0, 0, 0.0

    def count_bytes(size: float) -> None:
        nonlocal read
        read += size

    def waiting() -> Iterator[Window]:
        for name, pieces in tokenizer.records(_noting_repeats(read_fasta(fasta, count_bytes))):
            yield from cutting.windows(name, pieces, lambda: tokenizer.length)
        tokenizer.finish()

    with progress(title, input_size(fasta)) as advance:

        def finish(letters: int) -> None:
            """The reader is far ahead of the model, so the bar shows the finished share."""
            nonlocal finished, shown
            finished += letters
            step = max(0.0, read * finished / max(1, tokenizer.letters) - shown)
            advance(step)
            shown += step

        # A file of the wrong kind is refused before any of its records has a result.
        windows, ahead = waiting(), deque[Window]()
        for window in windows:
            ahead.append(window)
            if tokenizer.has_seen_enough or len(ahead) == _MAX_WINDOWS_AHEAD:
                break
        yield chain((ahead.popleft() for _ in range(len(ahead))), windows), finish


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
