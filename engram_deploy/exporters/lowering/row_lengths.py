"""The inputs by which an encoder's GPU graph learns where each row ends."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from engram_deploy.bundle.ports import ROW_LENGTHS, UNMASKED
from engram_deploy.exporters.graph import INT32, INT64, Graph


class RowLengths:
    """The graph gets the inputs when a layer first asks for a value, which all layers share."""

    def __init__(self, graph: Graph, runtime: str, max_length: int) -> None:
        self._graph, self._runtime, self._max_length = graph, runtime, max_length

    @cached_property
    def counts(self) -> ir.Value:  # [B], or [1] if the input is left out
        g = self._graph
        with g.inside(g.main):
            return g.op.Cast(self._inputs[0], to=INT64)

    @cached_property
    def real(self) -> ir.Value:
        """`[B or 1, T]`: true for a row's own tokens."""
        g = self._graph
        with g.inside(g.main):
            places = g.arange(g.size(g.main.inputs[0], 1))
            return g.op.Less(places, g.op.Unsqueeze(self.counts, [1]))

    @cached_property
    def is_unmasked(self) -> ir.Value:
        """Whether the caller promises that only the lengths hide tokens. The host knows it."""
        g = self._graph
        with g.inside(g.main):
            return g.op.Equal(g.size(self._inputs[1], 0), 1)

    @cached_property
    def _inputs(self) -> list[ir.Value]:
        g = self._graph
        if self._runtime == "cuda":
            return [g.input(ROW_LENGTHS, INT32, ["rows"]), g.input(UNMASKED, INT32, ["unmasked"])]
        return [g.optional_input(ROW_LENGTHS, np.array([self._max_length], np.int32), "rows")]
