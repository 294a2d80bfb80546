"""A graph's inputs for one step of a pass."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engram_deploy.bundle import ports
from engram_deploy.bundle.manifest import Encoder, EncoderInput
from engram_deploy.errors import InputError
from engram_deploy.models.spec import EngramSpec
from engram_deploy.runtimes.backends.base import Shape
from engram_deploy.runtimes.decoding.steps import window_for


@dataclass(frozen=True)
class Step:
    sizes: dict[str, int]  # of the graph's named axes
    arrays: dict[str, Any]  # each is broadcast to its input; of any other, only the size is read
    hashed: np.ndarray  # [B, span - 1 + T]: the ids that host tables are read for
    given: range  # the positions of its outputs
    coming: np.ndarray | None = None  # `hashed` of the next step, which a disk can start on


def decoder_step(
    engram: EngramSpec | None, ids: np.ndarray, fed: range, asked: range, capacity: int
) -> Step:
    """Feeds the columns `fed` of `[B, width]` ids, of which the state holds those before."""
    hashed = _with_recent(engram, ids, fed)
    sizes = {"batch": len(ids), "length": len(fed), "wanted": len(asked)}
    sizes["window"] = min(window_for(fed.stop), capacity)
    arrays = {
        ports.INPUT_IDS: hashed[:, -len(fed) :],
        ports.RECENT_IDS: hashed[:, : -len(fed)],
        ports.PAST_LENGTHS: fed.start,
        ports.LOGIT_POSITIONS: np.arange(len(asked)) + (asked.start - fed.start),
    }
    rest = range(fed.stop, min(fed.stop + len(fed), ids.shape[1]))
    return Step(sizes, arrays, hashed, asked, _with_recent(engram, ids, rest) if rest else None)


def encoder_step(
    encoder: Encoder,
    ids: np.ndarray,
    lengths: np.ndarray | None,
    inputs: Mapping[str, Any],
    wanted: Collection[str],
    asked: range,
) -> Step:
    """Given `lengths`, the rows are padded on the right, and `inputs` keep their defaults."""
    (first, *others), (rows, length) = encoder.inputs, ids.shape
    # An output that is not wanted is computed at a single position.
    picked = [name for name in wanted if name in encoder.picked]
    asked = asked if picked else asked[:1]
    sizes = {"batch": rows, "rows": rows, "length": length, "wanted": len(asked)}
    sizes["wanted_logits"] = len(asked) if ports.LOGITS in picked else 1
    arrays = {p.name: _checked(p, inputs.get(p.name), p.sized(**sizes)) for p in others}
    has_defaults = all(np.all(arrays[p.name] == p.default) for p in others)
    sizes["unmasked"] = int(lengths is not None or (has_defaults and encoder.padded_length > 0))
    if lengths is not None and (mask := encoder.mask) and mask.default is not None:
        arrays[mask.name] = (np.arange(length) < lengths[:, None]) == mask.default
    arrays |= {
        first.name: ids,
        ports.ROW_LENGTHS: length if lengths is None else lengths,
        ports.OUTPUT_POSITIONS: np.arange(asked.start, asked.stop),
        ports.LOGIT_POSITIONS: np.arange(sizes["wanted_logits"]),
    }
    hashed = _with_recent(encoder.engram, ids, range(length))
    return Step(sizes, arrays, hashed, asked if picked else range(length))


def _with_recent(engram: EngramSpec | None, ids: np.ndarray, columns: range) -> np.ndarray:
    """These columns, after the `span - 1` that precede them."""
    first = columns.start - (engram.span - 1 if engram else 0)
    own = ids[:, max(first, 0) : columns.stop]
    if engram is None or first >= 0:
        return own
    return np.concatenate([np.full((len(ids), -first), engram.pad_id), own], axis=1)


def _checked(spec: EncoderInput, value: Any, shape: Shape) -> np.ndarray:
    if value is None:
        if spec.default is None:
            raise InputError(f"This bundle also needs {spec.name}, of shape {list(shape)}.")
        return np.array(spec.default)
    try:
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            array = given.astype(spec.dtype)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise InputError(f"{spec.name} is not an array of numbers: {error}") from None
    if array.shape != shape:
        raise InputError(f"{spec.name} has shape {list(array.shape)}, not {list(shape)}.")
    if array.dtype.kind != "f" and not np.array_equal(array, given):
        raise InputError(f"{spec.name} holds values that are not {spec.dtype}.")
    if spec.limit is not None and not 0 <= array.min() <= array.max() < spec.limit:
        raise InputError(f"{spec.name} is out of range: it takes 0 to {spec.limit - 1}.")
    return array
