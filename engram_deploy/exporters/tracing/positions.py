"""Computing only the positions that are asked for, and what those read.

Going back from the outputs, an operator that acts on each token alone needs only the asked
positions, and windowed attention needs its window around them. Anything else needs all.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from engram_deploy.bundle.ports import LOGIT_POSITIONS, LOGITS, OUTPUT_POSITIONS
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.attention import PATTERN
from engram_deploy.exporters.tracing.values import (
    BATCH,
    ELEMENTWISE,
    LENGTH,
    axes_of,
    sizes,
)

# A margin is how many tokens on each side of the asked positions a value is needed for.
_ALL, _ONLY_LOGITS = math.inf, -1.0
POSITIONS = "positions"  # in the `meta` of attention: those of its queries, and of its keys
# These cannot act across the tokens without changing their number.
_KEEP_TOKENS_APART = {
    *("Split", "Squeeze", "Unsqueeze", "Transpose", "Concat", "RotaryEmbedding"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"),
}


def pick_positions(
    graph: Graph, picked: Sequence[str], max_length: int, multiple: int = 1, forks: bool = False
) -> None:
    """Gives the outputs in `picked` only at the positions that two new inputs name.

    A run of keys has a `multiple` of that many tokens, unless it is the whole row. If it `forks`,
    a step that asks for every position takes a branch that cuts nothing.
    """
    wanted = {x: 0.0 for x in graph.main.outputs if x.name in picked}
    if len(graph.main.outputs) > 1:  # the head can then be skipped by itself
        wanted |= {x: _ONLY_LOGITS for x in wanted if x.name == LOGITS}
    needs: dict[tuple[ir.Node, int], float] = {}
    held: dict[ir.Value, float] = {}
    nodes = list(graph.main)
    for node in reversed(nodes):
        margins = [needs.get(use, _ALL) for x in node.outputs for use in x.uses()]
        margins += [wanted.get(x, _ALL) for x in node.outputs if x.is_graph_output()]
        margin = max(margins, default=_ALL)
        if PATTERN in node.meta:
            margin = max(margin, 0.0)
        if margin < _ALL and (inputs := _input_margins(node, margin)):
            needs |= {(node, slot): needed for slot, needed in inputs.items()}
            held |= dict.fromkeys(node.outputs, margin)

    cutter = _Cutter(graph, held, max_length, multiple)
    if forks and any(PATTERN in node.meta for node, _ in needs):
        for old, new in _fork(graph, cutter, held).items():
            for node, slot in [use for use in old.uses() if needs.get(use) == _ONLY_LOGITS]:
                node.replace_input_with(slot, new)
            if old in wanted:
                graph.main.outputs[list(graph.main.outputs).index(old)] = new
                new.name, old.name, wanted[new] = old.name, f"{old.name}_cut", wanted[old]
    for (node, slot), margin in needs.items():
        node.replace_input_with(slot, cutter.cut(node.inputs[slot], margin))
        if node.op_type == "Reshape":
            shape = sizes(node.outputs[0])
            fixed = [size if isinstance(size, int) else 0 for size in shape]
            node.replace_input_with(1, graph.constant(fixed))
            node.attributes.pop("allowzero", None)
        elif PATTERN in node.meta and slot == 0:
            node.meta[POSITIONS] = cutter.positions(margin), cutter.positions(needs[node, 1])
    for index, value in enumerate(graph.main.outputs):
        if value in wanted and (result := cutter.cut(value, wanted[value])) is not value:
            result.name, value.name = value.name, f"{value.name}_uncut"
            graph.main.outputs[index] = result


def _fork(graph: Graph, cutter: "_Cutter", held: dict[ir.Value, float]) -> dict[ir.Value, ir.Value]:
    """Writes the nodes that are about to be cut once more, and joins the two ways before the head.

    Returns the joined value for each of their results. A later pass moves each way into its branch.
    """
    whole: dict[ir.Value | None, ir.Value] = {}
    for node in [node for node in graph.main if held.get(node.outputs[0], _ONLY_LOGITS) >= 0]:
        again = graph.repeat(node, [whole.get(x, x) for x in node.inputs])
        whole.update(zip(node.outputs, again, strict=True))
    ends = [
        x
        for x, margin in held.items()
        if margin >= 0
        and (
            x.is_graph_output()
            or any(held.get(y.outputs[0]) == _ONLY_LOGITS for y in x.consumers())
        )
    ]
    ways = {True: [whole[x] for x in ends], False: [cutter.cut(x, 0.0) for x in ends]}
    joined = graph.choose(cutter.asks_all(), lambda holds: [*map(graph.op.Identity, ways[holds])])
    for old, new in zip(ends, joined, strict=True):
        new.shape, held[new] = old.shape, 0.0
    return dict(zip(ends, joined, strict=True))


class _Cutter:
    def __init__(
        self, graph: Graph, held: dict[ir.Value, float], max_length: int, multiple: int
    ) -> None:
        self._graph, self._held, self._every = graph, held, np.arange(max_length)
        self._multiple, self._input = multiple, cache(self._input_once)
        self.cut, self.positions = cache(self._cut_once), cache(self._positions_once)

    def asks_all(self) -> ir.Value:
        g = self._graph
        length = g.size(g.main.inputs[0], 1)
        return g.op.Equal(g.op.Min(g.size(self._input(OUTPUT_POSITIONS), 0), length), length)

    def _input_once(self, name: str) -> ir.Value:
        axis = "wanted" if name == OUTPUT_POSITIONS else "wanted_logits"
        return self._graph.optional_input(name, self._every, axis)

    def _cut_once(self, value: ir.Value, margin: float) -> ir.Value:
        if (held := self._held.get(value, _ALL)) == margin:
            return value
        op, axis = self._graph.op, sizes(value).index(LENGTH)
        if (held, margin) == (0, _ONLY_LOGITS):
            indices = op.Slice(self._input(LOGIT_POSITIONS), [0], self._graph.size(value, axis))
        elif held < _ALL:
            indices = op.Sub(self.positions(margin), op.Slice(self.positions(held), [0], [1]))
        else:
            indices = self.positions(margin)
        return op.Gather(value, indices, axis=axis)

    def _positions_once(self, margin: float) -> ir.Value:
        """A run that would pass an end of the row is moved inwards, so its size is known early."""
        g, op = self._graph, self._graph.op
        length = g.size(g.main.inputs[0], 1)
        if margin == _ALL:
            return g.arange(length)
        if margin == 0:
            return op.Slice(self._input(OUTPUT_POSITIONS), [0], length)
        asked = self.positions(0.0)
        if margin == _ONLY_LOGITS:
            return op.Gather(asked, op.Slice(self._input(LOGIT_POSITIONS), [0], g.size(asked, 0)))
        # Each part is rounded up, so that a wider margin's run still holds a narrower one's.
        unit, count = self._multiple, g.size(asked, 0)
        side = int(margin) + -int(margin) % unit
        if unit > 1:
            count = op.Mul(op.Div(op.Add(count, unit - 1), unit), unit)
        count = op.Min(op.Add(count, 2 * side), length)
        first = op.Max(op.Sub(op.Slice(asked, [0], [1]), side), 0)
        return op.Add(op.Min(first, op.Sub(length, count)), g.arange(count))


def _input_margins(node: ir.Node, margin: float) -> dict[int, float]:
    """By slot, for the inputs that have tokens. Empty if the node must run on all of them."""
    if not all(map(_has_tokens, node.outputs)):
        return {}
    inputs = {slot: x for slot, x in enumerate(node.inputs) if x is not None}
    if pattern := node.meta.get(PATTERN):
        reads_mean = pattern.averages and len(inputs) > 3  # only padding leaves a query no key
        reach = max(pattern.window) if pattern.window and not reads_mean else _ALL
        return {0: margin, 1: margin + reach, 2: margin + reach} if _has_tokens(inputs[1]) else {}
    slots = [slot for slot, x in inputs.items() if _has_tokens(x)]
    others = (size for slot, x in inputs.items() if slot not in slots for size in sizes(x))
    is_sized = all(isinstance(size, int) or size == BATCH for size in others)
    return dict.fromkeys(slots, margin) if is_sized and _acts_on_each_token(node, slots) else {}


def _has_tokens(value: ir.Value) -> bool:
    symbols = [size for size in sizes(value) if not isinstance(size, int)]
    return symbols in ([LENGTH], [BATCH, LENGTH], [LENGTH, BATCH])


def _acts_on_each_token(node: ir.Node, slots: list[int]) -> bool:
    if node.op_type in ELEMENTWISE | _KEEP_TOKENS_APART:
        return True
    if slots != [0]:
        return False
    shape, result = sizes(node.inputs[0]), sizes(node.outputs[0])
    axis, rank = shape.index(LENGTH), len(shape)
    match node.op_type:
        case "MatMul":
            return axis < rank - 1
        case "LayerNormalization" | "RMSNormalization":
            return axis < node.attributes.get_int("axis", -1) % rank
        case "Softmax" | "LogSoftmax":
            return axis != node.attributes.get_int("axis", -1) % rank
        case "Gather":
            return axis != node.attributes.get_int("axis", 0) % rank
        case "Slice":
            return axis not in (axes_of(node, 3, rank) or [axis])
        case "Reshape":
            leading = max(i for i, size in enumerate(shape) if not isinstance(size, int)) + 1
            return shape[:leading] == result[:leading] and 0 not in result
    return False
