"""One vector for each record: the mean over its windows, each weighted by its tokens."""

import warnings
from collections.abc import Iterator

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.genomics.runners import Runner, run_tasks, task_groups
from engram_deploy.genomics.tokens import RecordTokenizer
from engram_deploy.genomics.windows import Cutting, Window, framed, reading_windows
from engram_deploy.runtimes.batching import Output, Row


def window_outputs(
    model: Runner,
    fasta: PathLike,
    cutting: Cutting,
    result: Output,
    strict: bool,
    first_only: bool = False,
) -> Iterator[tuple[Window, np.ndarray | None]]:
    """Each window in order, with the `result` for its own tokens, or None if it has none.

    With `first_only`, that is for the row's first token, whichever that is.
    """
    codec, substitutes = model.text_codec(), model.bundle.manifest.model.kind == "encoder"
    tokenizer = RecordTokenizer(codec, strict, bare=True, substitutes=substitutes)

    shift = len(codec.start_ids)

    def row(window: Window) -> Row:
        own = range(shift + window.own.start, shift + window.own.stop)
        return Row(framed(codec, window.tokens.ids), range(1) if first_only else own)

    def task(group: list[Window]) -> tuple[tuple[list[Window], list[int]], list[Row]]:
        places = [place for place, window in enumerate(group) if window.has_tokens]
        return (group, places), [row(group[place]) for place in places]

    with reading_windows(fasta, tokenizer, cutting, "Running the model") as (windows, finish):
        tasks = map(task, task_groups(model, windows, lambda window: len(window.tokens)))
        for (group, places), found in run_tasks(model, tasks, result):
            results: list[np.ndarray | None] = [None] * len(group)
            for index, values in found:
                results[places[index]] = values
                finish(group[places[index]].letters)
            yield from zip(group, results, strict=True)


def pooled(
    outputs: Iterator[tuple[Window, np.ndarray | None]],
) -> Iterator[tuple[str, np.ndarray | None]]:
    """Each record's name and mean, which is None for a record with no token."""
    total, tokens, windows, cut, empty = np.zeros(()), 0, 0, 0, 0
    for window, values in outputs:
        if values is not None and window.length is not None and not windows:  # its only window
            yield window.name, values
            continue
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
