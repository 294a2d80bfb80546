"""Adding to the residual stream and normalising the sum in one kernel."""

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import made_by, operands, sizes

_FOLLOWS_SUM = "follows_sum"  # in a norm's `meta`


def mark_residual_norms(graph: Graph) -> None:
    """Shapes are known only until positions are picked, which needs the separate operators."""
    for node in graph.main:
        if node.op_type == "LayerNormalization" and (total := made_by(node.inputs[0], "Add")):
            shape = sizes(total.outputs[0])
            node.meta[_FOLLOWS_SUM] = (
                len(shape) == 3
                and None not in shape
                and all(sizes(term) == shape for term in total.inputs)
                and all(sizes(x) == shape[-1:] for x in operands(node)[1:])
                and node.attributes.get_int("axis", -1) in (-1, 2)
                and len(node.outputs) == 1
            )


def fuse_residual_norms(graph: Graph) -> None:
    for node in [node for node in graph.main if node.meta.get(_FOLLOWS_SUM)]:
        if total := made_by(node.inputs[0], "Add"):
            with graph.replacing(node) as result:
                normed, mean, deviation, added = graph.custom(
                    "com.microsoft.SkipLayerNormalization",
                    *total.inputs,
                    *operands(node)[1:],
                    epsilon=node.attributes.get_float("epsilon", 1e-5),
                    _outputs=4,
                )
                mean.name = deviation.name = ""  # training outputs, omitted
                result.append(normed)
            with graph.replacing(total) as result:
                result.append(added)
