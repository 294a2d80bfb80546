"""An encoder's graph for one runtime: its trace, with attention and Engram lowered."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir
from torch import Tensor

from engram_deploy.bundle.manifest import Encoder, ExportOptions
from engram_deploy.bundle.ports import TABLE_ROWS
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.errors import ExportError
from engram_deploy.exporters.graph import FLOAT, PRECISION, Graph
from engram_deploy.exporters.lowering.dialects import Dialect
from engram_deploy.exporters.lowering.encoder_attention import (
    RUN_MULTIPLE,
    EncoderAttention,
    Tokens,
)
from engram_deploy.exporters.lowering.engram import EngramLowering
from engram_deploy.exporters.lowering.folded_engram import choose_folding
from engram_deploy.exporters.lowering.limb_hash import MAX_IDS
from engram_deploy.exporters.lowering.row_lengths import RowLengths
from engram_deploy.exporters.tracing.attention import PATTERN, recognize_attention
from engram_deploy.exporters.tracing.compared_ids import compare_within_rows
from engram_deploy.exporters.tracing.description import have_joint_spec, joint_spec
from engram_deploy.exporters.tracing.first_products import tabulate_first_products
from engram_deploy.exporters.tracing.joint_products import part_joint_products, split_joint_products
from engram_deploy.exporters.tracing.masks import is_uniform
from engram_deploy.exporters.tracing.parameters import assign_roles
from engram_deploy.exporters.tracing.positions import POSITIONS, pick_positions
from engram_deploy.exporters.tracing.residual_norms import fuse_residual_norms, mark_residual_norms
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
from engram_deploy.models.spec import EngramSpec

_LISTED_POSITIONS = 1 << 16  # beyond this, tables of rotary angles would take much memory


class EncoderLowering:
    def __init__(
        self,
        traced: Trace,
        layers: list[LiveLayer],
        dialect: Dialect,
        options: ExportOptions,
        encoder: Encoder,
    ) -> None:
        self.graph = Graph(traced.model.clone(), "engram/")
        self._traced, self._layers, self.dialect, self._options = traced, layers, dialect, options
        # Products are tabulated or parted only where that was measured to pay, and nothing rounds.
        self._rearranges = dialect.runtime == "cpu" and not options.rounds
        self._vocab_size, self._lengths = encoder.vocab_size, None
        if dialect.runtime != "cpu":  # a CPU gains nothing from padding rows into one step
            self._lengths = RowLengths(self.graph, dialect.runtime, options.max_length)
        inputs = zip(self.graph.main.inputs, encoder.inputs, strict=True)
        self._with_defaults = {value for value, port in inputs if port.default is not None}
        self._positions: dict[Size, ir.Value] = {}
        self._host_rows, self._all_rows = cache(self._host_rows_once), cache(self._all_rows_once)

    def write(self, parameters: Mapping[str, Tensor]) -> Graph:
        """Also sets `plain_layers`, which counts unrecognised attention, and `stored`."""
        g, options = self.graph, self._options
        on_cuda = self.dialect.runtime == "cuda"
        is_short = options.max_length <= _LISTED_POSITIONS
        self.plain_layers = recognize_attention(
            g, options.max_length if on_cuda and is_short else None
        )
        self.stored = assign_roles(g, parameters)
        if self._lengths:
            compare_within_rows(g, self._lengths)
        if self._rearranges:
            part_joint_products(g)
            tabulate_first_products(g)
        if on_cuda:
            if not options.weights:
                part_joint_products(g, most=2)  # a second product launches no more than a Split
            split_joint_products(g)
        if on_cuda and options.precision != "fp32":  # the fused kernel's variance is less exact
            mark_residual_norms(g)
        _keep_positions_wide(g, set(self.stored))
        # CUDA repacks a quantised matrix for each node that reads it, so a fork would hold two.
        forks, multiple = on_cuda and not options.weights, RUN_MULTIPLE if on_cuda else 1
        pick_positions(g, self._traced.per_token, options.max_length, multiple, forks)
        attention = EncoderAttention(g, self.dialect.runtime, options.precision)
        for node in [node for node in g.main.all_nodes() if node.domain == PLACEHOLDER_DOMAIN]:
            with g.replacing(node) as result:
                is_attention = PATTERN in node.meta
                result.append(
                    self._attention(node, attention) if is_attention else self._engram(node)
                )
        fuse_residual_norms(g)
        g.model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
        return g

    def _attention(self, node: ir.Node, attention: EncoderAttention) -> ir.Value:
        g, (q, k, v) = self.graph, operands(node)[:3]
        picked = node.meta.get(POSITIONS)
        queries, keys = picked or (self._all_positions(q), self._all_positions(k))
        key_bias, query_marks = masks = [*node.inputs, None, None][3:5]
        rows = sizes(node.outputs[0])[0], LENGTH if picked else sizes(k)[1]
        lengths = self._lengths if rows == (BATCH, LENGTH) else None
        is_plain = all(x is None or is_uniform(x, self._with_defaults) for x in masks)
        tokens = Tokens(queries, keys, key_bias, query_marks, lengths, not picked, is_plain)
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
        lengths = self._lengths if sizes(node.outputs[0])[:2] == (BATCH, LENGTH) else None
        operators = self.dialect.operators(g)
        lowering = EngramLowering(operators, spec, layer.dim, layer.tensors, lengths=lengths)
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
            if self.dialect.runtime == "cuda" and have_joint_spec(self._layers):
                memory = lowering.memory(index, self._all_rows(ids)[index])
                return lowering.delta(index, hidden, lowering.project(index, memory))
            # Sized by the hidden state, or every layer's rows would be read first, and held.
            indices = g.arange(g.size(hidden, 1))
            padded, rows = self._hashed(spec, ids, indices)
            may_fold = self._rearranges and self._is_the_input(ids)
            if may_fold and (folding := choose_folding(lowering, index, self._vocab_size)):
                return lowering.delta(index, hidden, folding.project(padded, indices, rows))
            return lowering.delta(
                index, hidden, lowering.project(index, lowering.memory(index, rows))
            )

    def _hashed(
        self, spec: EngramSpec, ids: ir.Value, indices: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """The ids with those that stand before the start, and their `[B, T, heads]` table rows."""
        g = self.graph
        with g.scope("hash"):
            if spec.span > 1:  # CUDA has no Pad kernel for int64
                start = g.constant(np.full((1, spec.span - 1), spec.pad_id))
                start = g.op.Expand(start, g.op.Concat(g.size(ids, 0), [1], axis=0))
                ids = g.op.Concat(start, ids, axis=1)
            # The module may hash other ids than it was given, so the vocabulary is no bound.
            return ids, self.dialect.hash(g, spec, MAX_IDS, ids, indices)

    def _all_rows_once(self, ids: ir.Value) -> list[ir.Value]:
        """One hash for all layers takes no more launches than one for each."""
        spec = joint_spec(self._layers, "A joint hash")
        _, rows = self._hashed(spec, ids, self._all_positions(ids))
        return list(self.graph.split(rows, [spec.heads] * len(self._layers), axis=2))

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
