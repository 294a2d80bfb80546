"""Keeping activations within fp16's range, by powers of two, which change no digit.

A branch whose values are too large is computed at a smaller size, by shrinking one of its
matrices, and its result is multiplied back in fp32.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from engram_deploy.models.backbone import Transformer

FP16_MAX = 65504
# Other inputs give other peaks, so a branch is shrunk well before it overflows, and well below.
_SHRINK_ABOVE, _SHRINK_TO = FP16_MAX / 4, 4096
# By a branch's last name: the layers whose weights are shrunk, and the layer that they feed.
_BRANCHES = {
    "attention": (("wv",), "wo"),
    "feed_forward": (("w3",), "w2"),
    "engrams": (("key_proj", "value_proj"), None),
}
Shifts = Mapping[str, int]  # by branch, as in "layers.3.feed_forward": the power of two


@dataclass(frozen=True)
class Ranges:
    shifts: Shifts = field(default_factory=dict)
    stream: float = 0  # the residual stream's largest magnitude
    overflows: dict[tuple[str, str], float] = field(default_factory=dict)  # beyond any shift


@torch.no_grad()
def measure_ranges(model: Transformer, batches: Iterable[Tensor]) -> Ranges:
    """Overflows are keyed by a weight's name, and by "input" or "output"."""
    peaks: dict[tuple[str, str], float] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for side, values in ("input", inputs[0]), ("output", output):
            peak = float(values.abs().max().nan_to_num(math.inf, math.inf))
            peaks[name, side] = max(peaks.get((name, side), 0), peak)

    norms = [m for n, m in model.named_modules() if n == "norm" or n.endswith(("norm1", "norm2"))]
    with ExitStack() as hooks:
        for name, layer in [*model.dense_layers().items(), *(("", norm) for norm in norms)]:
            hooks.callback(layer.register_forward_hook(partial(record, name)).remove)
        for ids in batches:
            model(ids)
    stream, shifts = peaks.pop(("", "input")), {}
    del peaks["", "output"]  # the layers that read it have it as their input
    for branch in _branches(model):
        shrunk, fed = _layers_of(branch)
        keys = [(f"{name}.weight", "output") for name in shrunk]
        keys += [(f"{fed}.weight", side) for side in ("input", "output") if fed]
        if _SHRINK_ABOVE < (peak := max(peaks[key] for key in keys)) < math.inf:
            shifts[branch] = math.ceil(math.log2(peak / _SHRINK_TO))
            peaks.update(dict.fromkeys(keys, 0))
    return Ranges(shifts, stream, {key: peak for key, peak in peaks.items() if peak > FP16_MAX})


def shrunk(tensors: Mapping[str, Tensor], shifts: Shifts) -> dict[str, Tensor]:
    result = dict(tensors)
    for branch, shift in shifts.items():
        for layer in _layers_of(branch)[0]:
            for name in result.keys() & {f"{layer}.weight", f"{layer}.bias"}:
                result[name] = result[name].float() * 2.0**-shift
    return result


def restore_sizes(model: Transformer, shifts: Shifts) -> None:
    """Has a model of `shrunk` tensors multiply each branch back, as the graph does."""
    for branch, shift in shifts.items():
        layers, fed = _layers_of(branch)
        for name in [fed] if fed else layers:
            model.get_submodule(name).register_forward_hook(partial(_times, 2.0**shift))


def _times(factor: float, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output * factor


def _branches(model: Transformer) -> Iterator[str]:
    yield from (f"engrams.{layer}" for layer in model.engrams)
    for layer in range(len(model.layers)):
        yield from (f"layers.{layer}.attention", f"layers.{layer}.feed_forward")


def _layers_of(branch: str) -> tuple[list[str], str | None]:
    layers, fed = _BRANCHES[branch.rstrip(".0123456789").rpartition(".")[2]]
    return [f"{branch}.{layer}" for layer in layers], fed and f"{branch}.{fed}"
