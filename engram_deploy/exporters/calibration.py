"""Running the model before export, to see how large its activations are."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from engram_deploy.models.backbone import Transformer
from engram_deploy.models.rescaling import Ranges, measure_ranges

_ROWS, _LENGTH = 4, 128
_FLOOR = 0.3  # of the median, so that no input is neglected on the evidence of so few tokens


@torch.no_grad()
def input_importance(model: Transformer) -> dict[str, Tensor]:
    """Each dense layer's inputs, by weight name. Errors in the weights of large ones cost most.

    Random ids are enough: the same few channels are large on any input.
    """
    importance: dict[str, Tensor] = {}

    def record(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        # Without the first token, whose activations are huge in many models and like no other's.
        squares = inputs[0][:, 1:].double().square().mean((0, 1))
        floored = squares + _FLOOR * squares.median()
        importance[name] = (floored / floored.max()).nan_to_num(1).clamp_min(1e-9).bfloat16()

    for name, layer in model.dense_layers().items():
        layer.register_forward_pre_hook(partial(record, name))
    model(_random_ids(model))
    return importance


def activation_ranges(model: Transformer, sample: Sequence[np.ndarray]) -> Ranges:
    """On random ids, and on the user's sample. Many models peak on a row's first token."""
    firsts = torch.linspace(0, model.spec.vocab_size - 1, _LENGTH).long()[:, None]
    rows = (torch.from_numpy(ids)[None] for ids in sample)
    return measure_ranges(model, [_random_ids(model), firsts, *rows])


def _random_ids(model: Transformer) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.spec.vocab_size, (_ROWS, _LENGTH), generator=generator)
