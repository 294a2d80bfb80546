"""Turning the trace of a whole row into that of a step: some new tokens, at any positions.

A value that does not depend on the ids is worked out once, for the whole context, and read by
position. Attention and Engram become placeholders, which get their state when they are lowered.
Every other operator must act on each token alone, and stays as it is.
"""

import copy
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from engram_deploy.errors import ExportError
from engram_deploy.exporters.caching.attention import (
    Angles,
    AttentionReplacer,
    TracedAttention,
    find_attention,
)
from engram_deploy.exporters.caching.causal_masks import CausalMasks
from engram_deploy.exporters.caching.features import origins
from engram_deploy.exporters.caching.layouts import Layout, Reshaper, is_fixed, shape_of
from engram_deploy.exporters.caching.position_tables import PositionTables
from engram_deploy.exporters.caching.static_values import StaticValues, ancestors
from engram_deploy.exporters.caching.token_wise import (
    is_whole_slice,
    mixing,
    result_layouts,
)
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.lowering.attention import Heads
from engram_deploy.exporters.tracing.products import write_out_einsums, write_out_gemms
from engram_deploy.exporters.tracing.trace import PREFIX
from engram_deploy.exporters.tracing.values import PLACEHOLDER_DOMAIN, operands, sizes

ATTENTION, ENGRAM, PICK = "Attention", "Engram", "Pick"


@dataclass(frozen=True)
class StepTrace:
    """Its graph gives the logits and the last hidden state. Placeholders index these lists."""

    model: ir.Model
    attention: list[tuple[Heads, Angles | None]]
    tables: list[np.ndarray]  # each `[context, features]`, or with one row for all positions
    dim: int


def step_trace(model: ir.Model, context: int, engram_names: list[str]) -> StepTrace:
    """Changes `model`. Raises ExportError, naming an operator, if it cannot have a cache."""
    return _Rewriter(Graph(model, "step/"), context, engram_names).rewrite()


class _Rewriter:
    def __init__(self, graph: Graph, context: int, engram_names: list[str]) -> None:
        self.graph, self.ids, self._engram_names = graph, graph.main.inputs[0], engram_names
        self.statics, self.reshaper = StaticValues(graph, context), Reshaper(graph)
        self.layouts = {self.ids: Layout.leading()}
        self.tables = PositionTables(graph, self.layouts, self.statics, self.reshaper)

    def rewrite(self) -> StepTrace:
        g = self.graph
        write_out_gemms(g)
        write_out_einsums(g)
        self._complete_shapes()
        by_token = self._dependents()
        attention = find_attention(g, by_token)
        self._follow_tokens(by_token, attention)
        self._check_engram_layers()
        traced = [node for node in g.main if node.outputs[0] in self.layouts]
        self._size_from_ids(by_token)
        masks = CausalMasks(g, self.statics, self.reshaper)
        kinds = [masks.classify(found.softmax, found.scores.maskings) for found in attention]
        replacer = AttentionReplacer(g, self.layouts, self.statics, self.reshaper)
        # From the last, so that no input of one is replaced before it is read.
        layers = [replacer.replace(attention[i], kinds[i], i) for i in range(len(attention))[::-1]]
        g.tidy()
        traced = [node for node in traced if node.graph is not None]
        sized = {x for node in self._readers_of_sizes() for x in node.outputs}
        dim = self._add_hidden_state(traced)
        for node in traced:
            self._free_of_length(node, sized)
        self._pick_positions()
        model = g.finish()
        for name, value in list(model.graph.initializers.items()):
            if not name.startswith(PREFIX):  # the next builder numbers its constants afresh
                value.name = f"trace/{name}"
        return StepTrace(model, layers[::-1], self.tables.arrays, dim)

    def _complete_shapes(self) -> None:
        """The exporter gives none to the values inside its translation of one operator."""
        for node in self.graph.main:  # inference cannot follow a size through an idle Reshape
            shapes = {sizes(x) for x in (*node.inputs[:1], *node.outputs)}
            if node.op_type == "Reshape" and shapes == {(1,)}:
                node.outputs[0].replace_all_uses_with(operands(node)[0])
        model = self.graph.finish(keep_notes=True)
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)

    def _dependents(self) -> set[ir.Value]:
        """The values that depend on the ids' values, and not just on their shape."""
        found = {self.ids}
        for node in self.graph.main:
            has_branches = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
            if has_branches or (node.op_type != "Shape" and not found.isdisjoint(node.inputs)):
                found.update(node.outputs)
        return found

    def _readers_of_sizes(self) -> list[ir.Node]:
        """The nodes that depend on the ids in any way."""
        reached, nodes = {self.ids}, []
        for node in self.graph.main:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
                nodes.append(node)
        return nodes

    def _follow_tokens(self, by_token: set[ir.Value], attention: list[TracedAttention]) -> None:
        layouts, last = self.layouts, {found.product: found for found in attention}
        inner = {node for found in attention for node in found.inner}
        for node in self.graph.main:
            if node in last:
                layouts[node.outputs[0]] = last[node].layout(layouts)
            elif node.outputs[0] in by_token and node not in inner:
                read = [x for x in operands(node) if x in by_token]
                if not read or any(x not in layouts for x in read):
                    raise mixing(node)
                layouts.update(result_layouts(node, layouts))
        logits = layouts.get(self.graph.main.outputs[0])
        if logits is None or not logits.is_leading:
            raise ExportError("The module's logits do not follow from the ids, token by token.")

    def _check_engram_layers(self) -> None:
        seen = set()
        for node in (node for node in self.graph.main if node.domain == PLACEHOLDER_DOMAIN):
            name, ids = self._engram_names[node.attributes["index"].as_int()], operands(node)[1]
            sources = origins(ids, np.zeros(1, int), self.layouts)
            if not any(value is self.ids for value, _ in sources):
                raise ExportError(
                    f"{name} hashes other ids than the module is given, and a decoder's bundle "
                    "keeps only those."
                )
            if name in seen:
                raise ExportError(f"{name} is called twice, and a bundle keeps one state for it.")
            seen.add(name)

    def _size_from_ids(self, by_token: set[ir.Value]) -> None:
        """Static values can then be evaluated without running the model."""
        g = self.graph
        for node in [node for node in g.main if node.op_type == "Shape"]:
            if (x := operands(node)[0]) in by_token and x is not self.ids:
                if (shape := shape_of(x)) is None:
                    raise mixing(x.producer() or node)
                part = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
                with g.replacing(node) as result:
                    result.append(g.op.Concat(*map(self.reshaper.size, part), axis=0))

    def _add_hidden_state(self, traced: list[ir.Node]) -> int:
        """It is what the last dense layer reads. Returns its width."""
        dense = (
            n for n in reversed(traced) if n.op_type == "MatMul" and n.inputs[1] not in self.layouts
        )
        hidden = next((operands(node)[0] for node in dense), self.graph.main.outputs[0])
        layout = self.layouts[hidden]
        flat = self.reshaper.tokens_first(hidden, layout)
        self.graph.main.outputs.append(self.graph.op.Identity(flat))
        return layout.features

    def _free_of_length(self, node: ir.Node, sized: set[ir.Value]) -> None:
        """Has a token-wise node read nothing that was worked out from the number of tokens."""
        g, x, result = self.graph, operands(node)[0], node.outputs[0]
        layout = self.layouts[result]
        if node.op_type == "Reshape" or is_whole_slice(node):
            new = self.reshaper.reshape(x, self.layouts[x].shape, layout.shape)
            new = g.op.Identity(new) if result.is_graph_output() and new is x else new
            new.shape, self.layouts[new] = result.shape, layout
            result.replace_all_uses_with(new, replace_graph_outputs=True)
        elif node.op_type == "Expand":
            node.replace_input_with(1, g.constant([n if is_fixed(n) else 1 for n in layout.shape]))
        else:
            for slot, value in enumerate(node.inputs):
                if value in sized and value not in self.layouts:
                    node.replace_input_with(slot, self.tables.read(node, value))

    def _pick_positions(self) -> None:
        """Operators after the last one with a state run only where logits are wanted."""
        g, layouts = self.graph, self.layouts
        g.tidy()
        placeholders = [node.outputs[0] for node in g.main if node.domain == PLACEHOLDER_DOMAIN]
        early, by_token = set(ancestors(placeholders)), self._dependents()
        for index, value in enumerate(g.main.outputs):
            if value.producer() in early:
                g.main.outputs[index] = g.op.Identity(value)
        readers: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
        for node in (node for node in g.main if node not in early and node.op_type != "Shape"):
            for slot, x in enumerate(node.inputs):
                if x in by_token and (x is self.ids or x.producer() in early):
                    readers.setdefault(x, []).append((node, slot))
        flat = [self.reshaper.tokens_first(x, layouts[x]) for x in readers]
        pick = ir.node(PICK, flat, domain=PLACEHOLDER_DOMAIN, num_outputs=len(flat), graph=g.main)
        for (x, uses), picked in zip(readers.items(), pick.outputs, strict=True):
            picked.type = copy.copy(x.type)
            value = self.reshaper.laid_out(picked, layouts[x])
            value.shape = x.shape
            for node, slot in uses:
                node.replace_input_with(slot, value)
