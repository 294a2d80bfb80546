"""Products that depend on the token alone, done once for each token of a small vocabulary."""

import onnx_ir as ir

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import made_by, operands, sizes

_SMALL_VOCABULARY = 512


def tabulate_first_products(graph: Graph) -> None:
    """With rotary positions, the first layer's queries, keys and values are such a product.

    ONNX Runtime works each table out as it loads the graph.
    """
    for node in [node for node in graph.main if node.op_type == "MatMul"]:
        x, weight = operands(node)
        whole = operands(cut)[0] if (cut := made_by(weight, "Slice")) else weight
        if whole.is_initializer() and len(sizes(weight)) == 2 and (found := _lookup(graph, x)):
            with graph.replacing(node) as result:
                result.append(graph.op.Gather(graph.op.MatMul(found[0], weight), found[1]))


def _lookup(graph: Graph, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """A `[vocab, width]` table, and the ids by which `value` could be read from it."""
    if (node := made_by(value, "Gather", "Identity", "LayerNormalization")) is None:
        return None
    x, *others = operands(node)
    if node.op_type == "Gather":
        is_table = x.is_initializer() and len(sizes(x)) == 2 and not node.attributes.get_int("axis")
        return (x, others[0]) if is_table and int(sizes(x)[0] or 0) <= _SMALL_VOCABULARY else None
    if node.attributes.get_int("axis", -1) != -1 or not all(y.is_initializer() for y in others):
        return None
    found = _lookup(graph, x)
    return found and (
        getattr(graph.op, node.op_type)(found[0], *others, **node.attributes),
        found[1],
    )
