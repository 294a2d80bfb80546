"""Running an encoder: named inputs in, named outputs out, and no state."""

from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any, NoReturn

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.host_tables import open_host_tables
from engram_deploy.bundle.manifest import Encoder, EncoderInput
from engram_deploy.bundle.ports import (
    LOGIT_POSITIONS,
    LOGITS,
    OUTPUT_POSITIONS,
    ROW_LENGTHS,
    TABLE_ROWS,
    UNMASKED,
)
from engram_deploy.errors import InputError, listing
from engram_deploy.runtimes.backends.base import Backend, Buffer, Shape
from engram_deploy.runtimes.decoding.cache import overflow_error
from engram_deploy.runtimes.inputs import Rows, checked_array, checked_positions


class EncoderRuntime:
    def __init__(self, bundle: Bundle, encoder: Encoder, backend: Backend) -> None:
        self._encoder, self._backend = encoder, backend
        self._max_length, self._tables = (
            bundle.manifest.options.max_length,
            open_host_tables(bundle),
        )
        self._may_overflow = bundle.manifest.options.precision == "fp16"
        self.output_names = [port.name for port in encoder.outputs]

    def outputs(
        self,
        input_ids: Rows,
        inputs: Mapping[str, Rows],
        wanted: Collection[str],
        positions: range | None = None,
        lengths: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """One call at the inputs' own shape. Padding or cutting them could change the result."""
        known = [port.name for port in self._encoder.inputs]
        if unknown := sorted(set(inputs) - set(known)):
            raise InputError(f"This bundle takes {listing(known, 20)}, and not {listing(unknown)}.")
        first, *others = self._encoder.inputs
        if input_ids is None and (input_ids := inputs.get(first.name)) is None:
            raise InputError(f"The token ids, {first.name}, are missing.")
        ids = checked_array(input_ids, self._encoder.vocab_size, self._max_length)
        rows, length = ids.shape
        self._backend.limits.check(rows, length)
        positions = checked_positions(positions, length)
        # An output that is not wanted is computed at a single position.
        picked = [name for name in wanted if name in self._encoder.picked]
        asked = positions if picked else positions[:1]
        sizes = {"batch": rows, "length": length, "wanted": len(asked)}
        sizes["wanted_logits"] = len(asked) if LOGITS in picked else 1
        arrays = {first.name: ids, OUTPUT_POSITIONS: np.array(asked)}
        arrays[LOGIT_POSITIONS] = np.arange(sizes["wanted_logits"])
        arrays |= {p.name: _checked(p, inputs.get(p.name), p.sized(**sizes)) for p in others}
        sizes |= {"rows": rows, "unmasked": int(lengths is not None)}
        arrays |= {
            ROW_LENGTHS: np.array(length) if lengths is None else lengths,
            UNMASKED: ids[0, 0],
        }
        if lengths is not None and (mask := self._encoder.mask) and mask.default is not None:
            arrays[mask.name] = (np.arange(length) < lengths[:, None]) == mask.default
        ports = self._backend.ports
        reads = [Buffer(p.name, p.dtype, p.sized(**sizes)) for p in ports.inputs]
        writes = [
            Buffer(p.name, p.dtype, p.sized(**sizes), p.name in wanted) for p in ports.outputs
        ]
        with closing(self._backend.allocate(rows, length)) as state:
            call = state.bind(range(rows), reads, writes, repeated=False)
            for read in reads:
                if self._tables and read.name == TABLE_ROWS:
                    self._tables.read_from_start(ids, call.arrays[read.name])
                else:
                    call.arrays[read.name][...] = arrays[read.name]
            call.run()
        return {name: self._result(name, call.arrays[name], positions) for name in wanted}

    def _result(self, name: str, values: np.ndarray, positions: range) -> np.ndarray:
        port = self._encoder.output(name)
        if name not in self._encoder.picked and port and port.shape[:2] == ("batch", "length"):
            values = values[:, positions.start : positions.stop]
        if self._may_overflow and not values.max(initial=0) < np.inf:  # the maximum keeps a NaN
            raise overflow_error()
        # A GPU's outputs are views of pinned memory, which is too scarce to hand out.
        return np.require(values, requirements="O")

    def decoder(self) -> NoReturn:
        raise InputError(
            "This bundle is an encoder, so it keeps no state and cannot decode. "
            "Use `logits` or `outputs`. Export a decoder with `export_module(..., cache=True)`."
        )

    def close(self) -> None:
        """An encoder holds nothing between calls."""


def _checked(spec: EncoderInput, value: Any, shape: Shape) -> np.ndarray:
    if value is None:
        if spec.default is None:
            raise InputError(f"This bundle also needs {spec.name}, of shape {list(shape)}.")
        return np.full(shape, spec.default)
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
