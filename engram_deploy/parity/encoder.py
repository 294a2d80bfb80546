"""Cases for an encoder, and its two references: the live module, or a recording."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from engram_deploy.bundle.manifest import Encoder, EncoderInput
from engram_deploy.bundle.ports import Port
from engram_deploy.errors import InputError, OutOfMemoryError, listing
from engram_deploy.parity.cases import Case, Extent, module_cost
from engram_deploy.parity.references import RECORDING, Outputs

if TYPE_CHECKING:
    from torch import nn

_SHAPES = ((1, 1), (1, 2), (2, 5), (1, 9), (3, 26), (2, 64))
_PADDED_LENGTH = 150  # so that some padding is out of a usual window's reach of all real tokens
_PICKED_LENGTH = 301  # longer than two usual windows, so that tokens are left out


def flattened(ports: Iterable[Port], case: Case, outputs: Mapping[str, np.ndarray]) -> Outputs:
    """Each output as `[entries, values]`. One with an entry for each token loses its padding."""
    flat = {}
    for spec in ports:
        if (values := outputs.get(spec.name)) is not None and values.size:
            if spec.shape[:2] == ("batch", "length") and case.kept is not None:
                is_whole = case.asked is None or values.shape[:2] == case.kept.shape
                kept = case.kept if is_whole else case.kept[:, case.asked]
                values = values[kept] if values.shape[:2] == kept.shape else values
            values = values.reshape(len(values) if values.ndim else 1, -1)
            flat[spec.name] = values if values.dtype.kind == "f" else values.astype(np.int64)
    return flat


def _real_token(mask: EncoderInput) -> int:
    """What marks a real token: 1, except in modules whose masks mark the padding."""
    return int(mask.example_range[1] > 0) if mask.default is None else mask.default


def _case(name: str, encoder: Encoder, inputs: Outputs) -> Case:
    ids, mask = inputs[encoder.inputs[0].name], encoder.mask
    kept = np.ones(ids.shape, bool)
    if mask and mask.name in inputs:
        kept = inputs[mask.name] == _real_token(mask)
    return Case(name, list(ids), [], inputs=inputs, kept=kept)


class ModuleReference:
    """The module's own forward pass, at other shapes than the one traced."""

    name = "your module"

    def __init__(
        self,
        encoder: Encoder,
        module: "nn.Module",
        state: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        """`state` is entered for each run, in place of `in_fp32`."""
        self._encoder, self._module, self._state = encoder, module, state
        self._rng = np.random.default_rng(0)

    def cases(self, extent: Extent) -> list[Case]:
        shapes = [*_SHAPES, (extent.rows, 5), (1, extent.affordable(self._cost))]
        shapes = [(min(rows, extent.rows), min(length, extent.length)) for rows, length in shapes]
        cases = [
            _case(f"{rows} x {length}", self._encoder, self._draw(rows, length))
            for rows, length in dict.fromkeys(shapes)
        ]
        if self._encoder.picked and (length := min(_PICKED_LENGTH, extent.length)) > 1:
            whole = _case("", self._encoder, self._draw(1, length))
            for name, start in ("first", 0), ("middle", length // 2), ("last", length - 1):
                kept = np.broadcast_to(np.arange(length) == start, np.shape(whole.rows))
                asked = range(start, start + 1)
                cases.append(
                    replace(whole, name=f"only the {name} position", kept=kept, asked=asked)
                )
        if (mask := self._encoder.mask) and (length := min(_PADDED_LENGTH, extent.length)) > 1:
            real = np.arange(length) < np.c_[[length // 2, length, 1]][: extent.rows]
            for name, marks in ("right padding", real), ("left padding", real[:, ::-1]):
                values = (marks == _real_token(mask)).astype(mask.dtype)
                cases.append(
                    _case(name, self._encoder, self._draw(len(real), length) | {mask.name: values})
                )
        return cases

    def case_of(self, name: str, ids: np.ndarray, judged: np.ndarray | None) -> Case:
        """`[B, T]` ids, with defaults for the other inputs. `judged` narrows what is compared."""
        first, *others = self._encoder.inputs
        inputs = self._draw(*ids.shape) | {first.name: ids.astype(first.dtype)}
        inputs |= {
            p.name: np.full_like(inputs[p.name], p.default) for p in others if p.default is not None
        }
        case = _case(name, self._encoder, inputs)
        return case if judged is None else replace(case, kept=judged)

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        return self.outputs(case, draw)

    def outputs(self, case: Case, draw: int | None = None) -> Outputs:
        import torch

        from engram_deploy.checkpoints.live_calls import call
        from engram_deploy.checkpoints.widening import in_fp32
        from engram_deploy.parity.noise import fp32_noise

        encoder, module = self._encoder, self._module
        inputs = {name: torch.tensor(array) for name, array in (case.inputs or {}).items()}
        try:
            with self._state() if self._state else in_fp32(module), fp32_noise(module, draw):
                outputs = call(
                    module, encoder.arguments | inputs, encoder.positional, encoder.hidden_from
                )
        except OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"The module itself fails on the case '{case.name}': {type(error).__name__}: "
                f"{error}. If that is too long for it, export with a lower max_length."
            ) from error
        if missing := [spec.name for spec in encoder.outputs if spec.name not in outputs]:
            raise InputError(f"The module does not return {listing(missing)}, as the bundle does.")
        return flattened(
            encoder.outputs, case, {name: t.numpy().copy() for name, t in outputs.items()}
        )

    def _cost(self, length: int) -> tuple[float, float]:
        sizes = (port.sized(batch=1, length=length) for port in self._encoder.outputs)
        return module_cost(self._module, length, sum(map(math.prod, sizes)))

    def _draw(self, rows: int, length: int) -> Outputs:
        inputs, mask = {}, self._encoder.mask
        for spec in self._encoder.inputs:
            shape = spec.sized(batch=rows, length=length)
            low, high = (0, spec.limit - 1) if spec.limit else spec.example_range
            if spec is mask:
                low = high = _real_token(spec)
            values: np.ndarray
            if spec.dtype == "float32":
                values = self._rng.uniform(low, high, shape)
            else:
                values = self._rng.integers(int(low), int(high), shape, endpoint=True)
            inputs[spec.name] = np.asarray(values, spec.dtype)
        return inputs


class RecordedCall:
    """An .npz of one call: inputs and outputs under the bundle's names."""

    name = RECORDING

    def __init__(self, encoder: Encoder, arrays: Outputs) -> None:
        self._encoder, self._arrays = encoder, arrays
        ids, outputs = encoder.inputs[0].name, [spec.name for spec in encoder.outputs]
        if np.ndim(arrays.get(ids, 0)) != 2 or not any(name in arrays for name in outputs):
            raise InputError(
                f"The expected file needs {ids} of shape [B, T], and any of {listing(outputs)}. "
                f"It holds {listing(arrays) or 'nothing'}."
            )

    def cases(self, extent: Extent) -> list[Case]:
        names = [spec.name for spec in self._encoder.inputs if spec.name in self._arrays]
        return [_case("whole", self._encoder, {name: self._arrays[name] for name in names})]

    def outputs(self, case: Case) -> Outputs:
        return flattened(self._encoder.outputs, case, self._arrays)

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        return {}
