"""Cases for an encoder, and its two references: the live module, or a recording."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from engram_deploy.bundle.manifest import Encoder, EncoderInput
from engram_deploy.bundle.ports import Port
from engram_deploy.errors import InputError, OutOfMemoryError, listing
from engram_deploy.parity.cases import Case, Extent
from engram_deploy.parity.references import RECORDING, Outputs

if TYPE_CHECKING:
    from torch import nn

_MASKS = ("attention_mask", "mask")
_SHAPES = ((1, 1), (1, 2), (2, 5), (1, 9), (3, 26), (2, 64))


def flattened(ports: Iterable[Port], case: Case, outputs: Mapping[str, np.ndarray]) -> Outputs:
    """Each output as `[entries, values]`. One with an entry for each token loses its padding."""
    flat = {}
    for spec in ports:
        if (values := outputs.get(spec.name)) is not None and values.size:
            if spec.shape[:2] == ("batch", "length") and values.shape[:2] == np.shape(case.rows):
                values = values[case.kept]
            values = values.reshape(len(values) if values.ndim else 1, -1)
            flat[spec.name] = values if values.dtype.kind == "f" else values.astype(np.int64)
    return flat


def _mask(encoder: Encoder) -> EncoderInput | None:
    return next((i for i in encoder.inputs if i.name in _MASKS and len(i.shape) == 2), None)


def _real_token(mask: EncoderInput) -> int:
    """What marks a real token: 1, except in modules whose masks mark the padding."""
    return int(mask.example_range[1] > 0) if mask.default is None else mask.default


def _case(name: str, encoder: Encoder, inputs: Outputs) -> Case:
    ids, mask = inputs[encoder.inputs[0].name], _mask(encoder)
    kept = np.ones(ids.shape, bool)
    if mask and mask.name in inputs:
        kept = inputs[mask.name] == _real_token(mask)
    return Case(name, list(ids), [], inputs=inputs, kept=kept)


class ModuleReference:
    """The module's own forward pass, at other shapes than the one traced."""

    name = "your module"

    def __init__(self, encoder: Encoder, module: "nn.Module") -> None:
        self._encoder, self._module = encoder, module
        self._rng = np.random.default_rng(0)

    def cases(self, extent: Extent) -> list[Case]:
        shapes = [*_SHAPES, (extent.rows, 5), (1, extent.affordable(self._cost))]
        shapes = [(min(rows, extent.rows), min(length, extent.length)) for rows, length in shapes]
        cases = [
            _case(f"{rows} x {length}", self._encoder, self._draw(rows, length))
            for rows, length in dict.fromkeys(shapes)
        ]
        if (mask := _mask(self._encoder)) and (length := min(40, extent.length)) > 1:
            real = np.arange(length) < np.c_[[length // 2, length, 1]][: extent.rows]
            for name, marks in ("right padding", real), ("left padding", real[:, ::-1]):
                values = (marks == _real_token(mask)).astype(mask.dtype)
                cases.append(
                    _case(name, self._encoder, self._draw(len(real), length) | {mask.name: values})
                )
        return cases

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        return self.outputs(case, draw)

    def outputs(self, case: Case, draw: int | None = None) -> Outputs:
        import torch

        from engram_deploy.checkpoints.live_calls import call
        from engram_deploy.parity.live_module import running
        from engram_deploy.parity.noise import fp32_noise

        encoder, module = self._encoder, self._module
        inputs = {name: torch.tensor(array) for name, array in (case.inputs or {}).items()}
        try:
            with running(module), fp32_noise(module, draw):
                outputs = call(module, encoder.arguments | inputs, encoder.positional)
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
        """As for a transformer of its size, whose graph holds every head's scores several times."""
        from torch import nn

        tables = [m.weight for m in self._module.modules() if isinstance(m, nn.Embedding)]
        width = max((table.shape[1] for table in tables), default=64)
        weights = sum(p.numel() for p in self._module.parameters()) - sum(t.numel() for t in tables)
        sizes = (port.sized(batch=1, length=length) for port in self._encoder.outputs)
        held = 16 * (width // 32 + 1) * length**2 + 16 * sum(map(math.prod, sizes))
        return 2 * weights * length * (1 + length / (6 * width)), held

    def _draw(self, rows: int, length: int) -> Outputs:
        inputs, mask = {}, _mask(self._encoder)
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
