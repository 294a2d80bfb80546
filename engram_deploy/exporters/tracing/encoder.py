"""An encoder's graph for one runtime: its trace, with attention and Engram lowered."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir
from torch import Tensor

from engram_deploy.bundle.manifest import ExportOptions
from engram_deploy.bundle.ports import TABLE_ROWS
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.errors import ExportError
from engram_deploy.exporters.graph import FLOAT, PRECISION, Graph
from engram_deploy.exporters.lowering.dialects import Dialect
from engram_deploy.exporters.lowering.encoder_attention import EncoderAttention, Tokens
from engram_deploy.exporters.lowering.engram import EngramLowering
from engram_deploy.exporters.lowering.folded_engram import choose_folding
from engram_deploy.exporters.lowering.limb_hash import MAX_IDS
from engram_deploy.exporters.tracing.attention import PATTERN, recognize_attention
from engram_deploy.exporters.tracing.first_products import tabulate_first_products
from engram_deploy.exporters.tracing.joint_products import part_joint_products
from engram_deploy.exporters.tracing.parameters import assign_roles
from engram_deploy.exporters.tracing.positions import POSITIONS, pick_positions
from engram_deploy.exporters.tracing.trace import Trace
from engram_deploy.exporters.tracing.values import (
    BATCH,
    LENGTH,
    PLACEHOLDER_DOMAIN,
    Size,
    made_by,
    operands,
    sizes,
)


class EncoderLowering:
    def __init__(
        self,
        traced: Trace,
        layers: list[LiveLayer],
        dialect: Dialect,
        options: ExportOptions,
        vocab_size: int,
    ) -> None:
        self.graph = Graph(traced.model.clone(), "engram/")
        self._traced, self._layers, self.dialect, self._options = traced, layers, dialect, options
        # Products are tabulated or parted only where that was measured to pay, and nothing rounds.
        self._rearranges = dialect.runtime == "cpu" and not options.rounds
        self._vocab_size = vocab_size
        self._positions: dict[Size, ir.Value] = {}
        self._host_rows = cache(self._host_rows_once)

    def write(self, parameters: Mapping[str, Tensor]) -> Graph:
        """Also sets `plain_layers`, which counts unrecognised attention, and `stored`."""
        g, options = self.graph, self._options
        self.plain_layers = recognize_attention(g)
        self.stored = assign_roles(g, parameters)
        if self._rearranges:
            part_joint_products(g)
            tabulate_first_products(g)
        _keep_positions_wide(g, set(self.stored))
        pick_positions(g, self._traced.per_token, options.max_length)
        attention = EncoderAttention(g, self.dialect.runtime, options.precision)
        for node in [node for node in g.main.all_nodes() if node.domain == PLACEHOLDER_DOMAIN]:
            with g.replacing(node) as result:
                is_attention = PATTERN in node.meta
                result.append(
                    self._attention(node, attention) if is_attention else self._engram(node)
                )
        g.model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
        return g

    def _attention(self, node: ir.Node, attention: EncoderAttention) -> ir.Value:
        g, (q, k, v) = self.graph, operands(node)[:3]
        positions = node.meta.get(POSITIONS) or (self._all_positions(q), self._all_positions(k))
        key_bias, query_marks = [*node.inputs, None, None][3:5]
        tokens = Tokens(positions[0], positions[1], key_bias, query_marks)
        with g.scope("attention"):
            return attention.attend(q, k, v, node.meta[PATTERN], tokens)

    def _all_positions(self, x: ir.Value) -> ir.Value:
        """One value for each length, so that layers share what they make of it."""
        g, length = self.graph, sizes(x)[1]
        if length not in self._positions:
            self._positions[length] = g.arange(
                g.size(g.main.inputs[0] if length == LENGTH else x, 1)
            )
        return self._positions[length]

    def _engram(self, node: ir.Node) -> ir.Value:
        g, index, (hidden, ids) = self.graph, node.attributes["index"].as_int(), operands(node)
        layer, spec = self._layers[index], self._layers[index].spec
        lowering = EngramLowering(self.dialect.operators(g), spec, layer.dim, layer.tensors)
        with g.scope(f"engram/{index}"):
            if self._options.tables_on == "host":
                if not self._is_the_input(ids):
                    raise ExportError(
                        f"{layer.name} hashes other ids than the module is given, and with "
                        "--tables-on host the runtime hashes those. Keep the tables on the device."
                    )
                return lowering.delta(
                    index, hidden, lowering.project(index, self._host_rows()[index])
                )
            with g.scope("hash"):
                # Sized by the hidden state, or every layer's rows would be read first, and held.
                padded, indices = ids, g.arange(g.size(hidden, 1))
                if spec.span > 1:  # CUDA has no Pad kernel for int64
                    start = g.constant(np.full((1, spec.span - 1), spec.pad_id))
                    start = g.op.Expand(start, g.op.Concat(g.size(ids, 0), [1], axis=0))
                    padded = g.op.Concat(start, ids, axis=1)
                # The module may hash other ids than it was given, so the vocabulary is no bound.
                rows = self.dialect.hash(g, spec, MAX_IDS, padded, indices)
            may_fold = self._rearranges and self._is_the_input(ids)
            if may_fold and (folding := choose_folding(lowering, index, self._vocab_size)):
                return lowering.delta(index, hidden, folding.project(padded, indices, rows))
            return lowering.delta(
                index, hidden, lowering.project(index, lowering.memory(index, rows))
            )

    def _host_rows_once(self) -> list[ir.Value]:
        g, widths = self.graph, [layer.spec.heads * layer.spec.d_mem for layer in self._layers]
        rows = g.input(TABLE_ROWS, FLOAT, [BATCH, LENGTH, sum(widths)])
        with g.precision("half"):
            return list(g.split(rows, widths, axis=2))

    def _is_the_input(self, ids: ir.Value) -> bool:
        while node := made_by(ids, "Cast", "Identity"):
            ids = operands(node)[0]
        return ids is self.graph.main.inputs[0]


def _keep_positions_wide(graph: Graph, matrices: set[str]) -> None:
    """What no weight has gone into stays in fp32: fp16 cannot count positions past 2,048."""
    graph.tidy()
    learned = {value for name, value in graph.main.initializers.items() if name in matrices}
    for node in graph.main:
        if node.op_type != "Shape" and not learned.isdisjoint(node.inputs):
            learned.update(node.outputs)
        else:
            node.meta[PRECISION] = "full"
