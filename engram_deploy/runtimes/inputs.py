"""Checks on what callers pass in. The graph itself would take an id of -1 without a word."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from engram_deploy.errors import InputError

Rows = Any  # lists, arrays or tensors of ids, one per row


def whole_number(value: Any, name: str, low: int, high: int | None = None) -> int:
    number = value.tolist() if hasattr(value, "tolist") else value
    if type(number) is not int:
        raise InputError(f"{name} must be an integer, not {value!r:.40}.")
    if number < low or (high is not None and number > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high:,}"
        raise InputError(f"{name} must be {bounds}, not {number:,}.")
    return number


def row_lengths(rows: Rows) -> list[int]:
    """Looks at no id, so that an oversized input is refused before it is copied."""
    if isinstance(rows, np.ndarray) and rows.ndim == 2:
        return [rows.shape[1]] * len(rows)
    if _is_sequence(rows) and all(map(_is_sequence, rows)):
        return [len(row) for row in rows]
    raise InputError(
        "Give a list of integer ids for each row, as in [[1, 2, 3], [4]]. "
        "Turn text into ids with model.encode."
    )


def checked_ids(row: Any, vocab_size: int, label: str) -> list[int]:
    ids = row.tolist() if hasattr(row, "tolist") else list(row)
    for position, token in enumerate(ids):
        if type(token) is not int:
            token = ids[position] = token.tolist() if hasattr(token, "tolist") else token
            if type(token) is not int:
                raise InputError(
                    f"Ids must be integers, but {label} has {token!r:.40} "
                    f"({type(token).__name__}) at position {position}."
                )
        if not 0 <= token < vocab_size:
            raise InputError(
                f"Id {token} at position {position} of {label} is out of range: "
                f"the vocabulary has ids 0 to {vocab_size - 1}."
            )
    return ids


def checked_rows(rows: Rows, vocab_size: int) -> list[list[int]]:
    lists = rows.tolist() if hasattr(rows, "tolist") else rows
    return [checked_ids(ids, vocab_size, f"row {row}") for row, ids in enumerate(lists)]


def checked_prompts(rows: Rows, vocab_size: int, max_length: int) -> list[list[int]]:
    lengths = row_lengths(rows)
    if not lengths:
        raise InputError("The input is empty: give at least one row of ids.")
    for row, length in enumerate(lengths):
        if length == 0:
            raise InputError(f"Prompt {row} is empty: the model needs at least one token.")
        if length > max_length:
            raise InputError(
                f"Row {row} has {length:,} tokens, but the context holds {max_length:,}."
            )
    return checked_rows(rows, vocab_size)


def checked_rectangle(rows: Rows, vocab_size: int, max_length: int) -> list[list[int]]:
    if len(set(row_lengths(rows))) > 1:
        raise InputError("This call needs rows of one length. Give ragged rows one at a time.")
    return checked_prompts(rows, vocab_size, max_length)


def checked_array(rows: Rows, vocab_size: int, max_length: int) -> np.ndarray:
    """`checked_rectangle`, without a Python object for each id of an array that is in order."""
    is_array = isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.dtype.kind == "i"
    fits = is_array and rows.size and rows.shape[1] <= max_length
    if fits and 0 <= rows.min() <= rows.max() < vocab_size:
        return rows
    return np.array(checked_rectangle(rows, vocab_size, max_length))


def checked_positions(positions: Any, length: int) -> range:
    if positions is None:
        return range(length)
    if not (isinstance(positions, range) and positions.step == 1 and positions):
        raise InputError(f"The positions must be a range of steps of 1, not {positions!r:.40}.")
    if positions.start < 0 or positions.stop > length:
        raise InputError(f"The rows have {length:,} tokens, and so no positions in {positions}.")
    return positions


def parse_ids(text: str, origin: str) -> list[int]:
    """Takes ids as Python, NumPy or `generate` prints them."""
    words = re.findall(r"[^,\s]+", text.strip().removeprefix("[").removesuffix("]"))
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,19}", word):
            raise InputError(f"{origin} takes integers separated by commas, not {word!r:.40}.")
    return [int(word) for word in words]


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        return True
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
