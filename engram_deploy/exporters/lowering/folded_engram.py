"""Engram's key and value projections of its short n-grams, worked out at export.

A genome model has so few tokens that all its n-grams of three or four can be listed. One row of
that list then takes the place of a lookup and a product for each head that reads no further back.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from engram_deploy.exporters.graph import FLOAT
from engram_deploy.exporters.lowering.engram import EngramLowering
from engram_deploy.exporters.lowering.hashing import windows
from engram_deploy.exporters.weights import StreamedTensor, Weight
from engram_deploy.models.hashing import Hasher
from engram_deploy.models.spec import table_name

_LARGEST_BYTES = 64 << 20
_SHARE_OF_TABLE = 0.25  # so that the bundle grows by no more than this
_CHUNK = 4096


@dataclass(frozen=True)
class Folding:
    lowering: EngramLowering
    layer: int
    vocab_size: int
    order: int  # of the n-grams that are listed
    folded: np.ndarray  # [heads]: true for those that read no more tokens than that

    def project(self, ids: ir.Value, token_indices: ir.Value, rows: ir.Value) -> ir.Value:
        """From `[B, span - 1 + T]` ids and their `[B, T, heads]` table rows, to keys and values."""
        lowering, g, spec = self.lowering, self.lowering.graph, self.lowering.spec
        name, width = f"engrams.{self.layer}.folded", lowering.channels + lowering.dim
        shape = self.vocab_size**self.order, width
        listed = g.initializer(StreamedTensor(f"{name}.ngrams", FLOAT, shape, self._listed))
        digits = g.op.Mul(
            windows(g, spec, ids, token_indices), g.constant(self._place_values[:, None])
        )
        known = g.op.Gather(listed, g.op.ReduceSum(digits, [2, 3], keepdims=0))
        if self.folded.all():
            return known
        others = g.op.Gather(rows, g.constant(np.flatnonzero(~self.folded)), axis=2)
        weight = self._weight(~self.folded)
        matrix = Weight(f"{name}.weight", "matrix", weight.shape, lambda: weight, transposed=True)
        return g.op.Add(known, lowering.ops.multiply(lowering.memory(self.layer, others), matrix))

    @property
    def _place_values(self) -> np.ndarray:  # [span], oldest token first
        newest = self.vocab_size ** np.arange(self.order)[::-1]
        return np.pad(newest, (self.lowering.spec.span - self.order, 0))

    def _listed(self) -> Iterator[Tensor]:
        table, weight = self.lowering.tensors[table_name(self.layer)], self._weight(self.folded)
        hasher, count = Hasher(self.lowering.spec), self.vocab_size**self.order
        for start in range(0, count, _CHUNK):
            numbers = np.arange(start, min(start + _CHUNK, count))[:, None]
            ngrams = numbers // np.maximum(self._place_values, 1) % self.vocab_size
            rows = torch.from_numpy(hasher.rows(ngrams)[:, 0, self.folded])
            yield (table[rows].flatten(1).double() @ weight.double().T).float()

    def _weight(self, heads: np.ndarray) -> Tensor:
        by_head = self.lowering.key_value_weight(self.layer).unflatten(1, (len(heads), -1))
        return by_head[:, torch.from_numpy(heads)].flatten(1)


def choose_folding(lowering: EngramLowering, layer: int, vocab_size: int) -> Folding | None:
    """The longest n-grams whose list is small, if there are any."""
    spec, constants = lowering.spec, lowering.spec.layers[layer]
    if spec.id_map is not None or not 0 <= spec.pad_id < vocab_size:
        return None
    orders = spec.span - (np.array(constants.multipliers) != 0).argmax(1)
    most = min(_LARGEST_BYTES, _SHARE_OF_TABLE * 4 * constants.rows * spec.d_mem)
    row_bytes = 4 * (lowering.channels + lowering.dim)
    fitting = [order for order in orders.tolist() if vocab_size**order * row_bytes <= most]
    return (
        Folding(lowering, layer, vocab_size, max(fitting), orders <= max(fitting))
        if fitting
        else None
    )
