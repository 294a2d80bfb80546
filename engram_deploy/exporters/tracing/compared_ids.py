"""Keeping the ids that pad a row out of the module's own counts, such as ESM's of mask tokens."""

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.lowering.row_lengths import RowLengths
from engram_deploy.exporters.tracing.values import with_scalar


def compare_within_rows(graph: Graph, lengths: RowLengths) -> None:
    """Past the end of a row, `ids == n` becomes false for every `n`."""
    ids = graph.main.inputs[0]
    for node in [node for node in ids.consumers() if node.op_type == "Equal" and with_scalar(node)]:
        if node.outputs[0].shape == ids.shape:
            with graph.replacing(node) as result:
                result.append(graph.op.And(*graph.repeat(node, node.inputs), lengths.real))
