"""One vector for each record: the mean over its windows, each weighted by its tokens."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.genomics.batches import Row, groups, run_rows
from engram_deploy.genomics.runners import Runner, mapped
from engram_deploy.genomics.tokens import RecordTokenizer
from engram_deploy.genomics.windows import Cutting, Window, framed, reading_windows
from engram_deploy.runtimes import Model

Reduce = Callable[[np.ndarray], np.ndarray]


def window_outputs(
    model: Runner,
    fasta: PathLike,
    cutting: Cutting,
    output: str,
    reduce: Reduce,
    strict: bool,
    first_only: bool = False,
) -> Iterator[tuple[Window, np.ndarray | None]]:
    """Each window in order, with `output` reduced over its own tokens, or None if it has none.

    With `first_only`, it is reduced over the row's first token, whichever that is.
    """
    codec, substitutes = model.text_codec(), model.bundle.manifest.model.kind == "encoder"
    tokenizer = RecordTokenizer(codec, strict, bare=True, substitutes=substitutes)

    def row(window: Window) -> Row:
        start, stop = (len(codec.start_ids) + end for end in (window.own.start, window.own.stop))
        return Row(framed(codec, window.tokens.ids), range(1) if first_only else range(start, stop))

    work = partial(_reduced, output=output, reduce=reduce)
    with reading_windows(fasta, tokenizer, cutting, "Running the model") as (windows, finish):
        tasks = (
            (group, {i: row(window) for i, window in enumerate(group) if len(window.tokens)})
            for group in groups(windows, lambda window: len(window.tokens))
        )
        for group, reduced in mapped(model, work, tasks):
            results: list[np.ndarray | None] = [None] * len(group)
            for index, values in reduced:
                results[index] = values
                finish(group[index].tokens[group[index].own].letters)
            yield from zip(group, results, strict=True)


def _reduced(
    model: Model, rows: dict[int, Row], output: str, reduce: Reduce
) -> Iterator[tuple[int, np.ndarray]]:
    keys = list(rows)
    for index, values in run_rows(model, list(rows.values()), output):
        yield keys[index], reduce(values)


def pooled(
    outputs: Iterator[tuple[Window, np.ndarray | None]],
) -> Iterator[tuple[str, np.ndarray | None]]:
    """Each record's name and mean, which is None for a record with no token."""
    total, tokens, windows, cut, empty = np.zeros(()), 0, 0, 0, 0
    for window, values in outputs:
        if values is not None:
            total = total + len(window.tokens) * values.astype(np.float64)
            tokens, windows = tokens + len(window.tokens), windows + 1
        if window.length is not None:
            yield window.name, total / tokens if tokens else None
            cut, empty = cut + (windows > 1), empty + (windows == 0)
            total, tokens, windows = np.zeros(()), 0, 0
    if cut:
        warnings.warn(
            f"{cut:,} records did not fit in one window. Each has the mean over its windows.",
            stacklevel=2,
        )
    if empty:
        warnings.warn(f"{empty:,} records have no token, and so no result.", stacklevel=2)
