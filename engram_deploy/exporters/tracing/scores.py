"""Reading attention's two products, and what lies between them, from around a traced softmax."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from engram_deploy.exporters.graph import FLOAT
from engram_deploy.exporters.tracing.masks import ABSORBS, HIDES
from engram_deploy.exporters.tracing.values import (
    axes_of,
    hiding,
    made_by,
    operands,
    scalar,
    sizes,
    with_scalar,
)

# A boolean, whether it is true for the scores that stay, and what the others become. Or a value,
# and the arithmetic operator that applies it to the scores.
Masking = tuple[ir.Value, bool, float] | tuple[ir.Value, str]


@dataclass(frozen=True)
class Scores:
    product: ir.Node
    scale: float = 1.0
    softcap: float | None = None  # the factor after a tanh
    maskings: tuple[Masking, ...] = ()
    is_reshaped: bool = False  # so its masks have other leading axes than its product

    @property
    def queries(self) -> ir.Value:  # [..., T, size]
        return operands(self.product)[0]

    @property
    def keys(self) -> ir.Value:  # [..., size, S]
        return operands(self.product)[1]


def weighs_tokens(node: ir.Node) -> bool:
    shape = sizes(node.outputs[0])
    if node.op_type != "Softmax" or node.attributes.get_int("axis", -1) not in (-1, len(shape) - 1):
        return False
    return len(shape) > 2 and not any(isinstance(size, int) for size in shape[-2:])


def find_scores(softmax: ir.Node) -> Scores | None:
    """Follows what it reads back to a product: through masks, a cap and then a scale."""
    value = operands(softmax)[0]
    if (shift := made_by(value, "Sub")) and _is_row_maximum(*operands(shift)[::-1]):
        value = operands(shift)[0]  # the softmax ignores such a shift
    return _scores(value)


def _scores(value: ir.Value) -> Scores | None:
    if (node := value.producer()) is None or value.dtype != FLOAT:
        return None
    parts = operands(node)
    if node.op_type == "MatMul":
        return Scores(node)
    if node.op_type in ("Cast", "Identity"):
        return _scores(parts[0])
    if _regroups_heads(node):
        return (inner := _scores(parts[0])) and replace(inner, is_reshaped=True)
    if node.op_type == "Max" and (floor := with_scalar(node)) and floor[1] <= ABSORBS:
        return _scores(floor[0])  # it only keeps a hidden score finite
    if node.op_type == "Tanh" and (inner := _scores(parts[0])):
        return None if inner.maskings or inner.softcap else replace(inner, softcap=1.0)
    scaled = with_scalar(node) if node.op_type == "Mul" else None
    if node.op_type == "Div" and (divisor := scalar(parts[1])):
        scaled = parts[0], 1 / divisor
    if scaled and scaled[1] > 0 and (inner := _scores(scaled[0])) and not inner.maskings:
        # cap * tanh(score / cap), with both the cap and the score multiplied by the factor.
        softcap = inner.softcap and inner.softcap * scaled[1]
        return replace(inner, scale=inner.scale * scaled[1], softcap=softcap)
    choices: list[tuple[ir.Value, Masking]] = []
    if node.op_type in ("Add", "Sub", "Mul", "Div"):
        orders = [parts, parts[::-1]] if node.op_type in ("Add", "Mul") else [parts]
        choices = [(kept, (other, node.op_type)) for kept, other in orders]
    elif found := hiding(node, HIDES):
        choices = [(found[3], found[:3])]
    for kept, masking in choices:
        if sizes(kept) == sizes(value) and (inner := _scores(kept)):
            return replace(inner, maskings=(*inner.maskings, masking))
    return None


def weighted_sum(weights: ir.Value, scores: Scores) -> ir.Node | None:
    """The product that reads the softmax. Hidden keys' weights may be set to zero before it."""
    for node, slot in weights.uses():
        if node.op_type == "MatMul" and slot == 0:
            return node if sizes(weights)[:-2] == sizes(scores.product.outputs[0])[:-2] else None
        keeps_values = node.op_type in ("Cast", "Identity") or _regroups_heads(node)
        if keeps_values and node.outputs[0].dtype == FLOAT:
            return weighted_sum(node.outputs[0], scores)
        if node.op_type == "Where" and slot == 1 and scalar(node.inputs[2]) == 0:
            visible, finite = node.inputs[0], made_by(node.inputs[0], "Greater")
            same: tuple[object, ...] = (visible, True, -math.inf)
            if finite and scalar(finite.inputs[1]) == -math.inf:
                same = (finite.inputs[0], "Add")
            if scores.maskings == (same,):
                return weighted_sum(node.outputs[0], scores)
    return None


def _is_row_maximum(value: ir.Value, scores: ir.Value) -> bool:
    node, rank = made_by(value, "ReduceMax"), len(sizes(scores))
    is_last = node and node.inputs[0] is scores and axes_of(node, 1, rank) == [rank - 1]
    return bool(is_last) and len(sizes(value)) == rank


def _regroups_heads(node: ir.Node) -> bool:
    """As between `[B * heads, T, S]` and `[B, heads, T, S]`."""
    if node.op_type != "Reshape":
        return False
    before, after = sizes(node.inputs[0])[-2:], sizes(node.outputs[0])[-2:]
    return before == after and None not in after
