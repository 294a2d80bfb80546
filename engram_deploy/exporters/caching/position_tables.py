"""Static values that token-wise operators read, as tables with a row for each position."""

import hashlib

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.caching.layouts import B, Layout, Reshaper, T, shape_of
from engram_deploy.exporters.caching.refusals import refusal
from engram_deploy.exporters.caching.static_values import StaticValues
from engram_deploy.exporters.caching.token_wise import BROADCASTING
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import PLACEHOLDER_DOMAIN, scalar

TABLE = "Table"  # the placeholder that reads one
_READ_TABLES = BROADCASTING | {"Concat", "MatMul", "ScatterElements", "GatherElements", "Engram"}


class PositionTables:
    def __init__(
        self,
        graph: Graph,
        layouts: dict[ir.Value, Layout],
        statics: StaticValues,
        reshaper: Reshaper,
    ) -> None:
        self._graph, self._layouts = graph, layouts
        self._statics, self._reshaper = statics, reshaper
        self.arrays: list[np.ndarray] = []
        self._reads: dict[tuple[object, ...], ir.Value] = {}

    def read(self, node: ir.Node, value: ir.Value) -> ir.Value:
        """A static input of `node`, at each row's own positions."""
        result, shape = self._layouts[node.outputs[0]], list(shape_of(value) or ())
        is_read_whole = node.op_type in _READ_TABLES
        layout, fill = result.kept_in(tuple(shape)), scalar(value)
        if is_read_whole and layout and fill is not None and value.dtype:  # as from `zeros_like`
            return self._gathered(np.full((1, layout.features), fill, value.dtype.numpy()), layout)
        array = self._statics.table(value)
        if T not in shape and (B not in shape or node.op_type in BROADCASTING):
            return self._graph.constant(array, array.dtype)
        table = np.moveaxis(array, shape.index(T), 0) if T in shape else array
        if node.op_type in BROADCASTING:  # rows no longer share their positions
            shape = [1] * (len(result.shape) - len(shape)) + shape
            shape[result.axes[0]] = B if shape[result.axes[0]] == 1 else shape[result.axes[0]]
        layout = result.kept_in(tuple(shape))
        if layout is None or not is_read_whole:
            raise refusal([node], "reads a table of positions in a way that a cache cannot follow")
        return self._gathered(np.ascontiguousarray(table).reshape(len(table), -1), layout)

    def _gathered(self, table: np.ndarray, layout: Layout) -> ir.Value:
        """Layers often work out equal tables, which are then stored and read once."""
        key = table.dtype, table.shape, hashlib.sha256(table.data).digest()
        if key not in self._reads:
            rows = self._graph.custom(
                f"{PLACEHOLDER_DOMAIN}.{TABLE}", self._graph.main.inputs[0], index=len(self.arrays)
            )
            rows.dtype = ir.DataType.from_numpy(table.dtype)
            self._reads[key], self._layouts[rows] = rows, Layout.leading(table.shape[1])
            self.arrays.append(table)
        if (*key, layout) not in self._reads:
            value = self._reads[*key, layout] = self._reshaper.laid_out(self._reads[key], layout)
            self._layouts[value] = layout
        return self._reads[*key, layout]
