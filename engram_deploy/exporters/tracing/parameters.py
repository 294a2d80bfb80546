"""Giving a traced module's parameters the roles by which the passes round them."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from engram_deploy.bundle.manifest import StoredAs
from engram_deploy.checkpoints import row_chunks
from engram_deploy.exporters.graph import FLOAT, Graph
from engram_deploy.exporters.tracing.products import write_out_gemms
from engram_deploy.exporters.tracing.values import operands, permutation, sizes
from engram_deploy.exporters.weights import StreamedTensor, Weight

_INLINE_BYTES = 1024  # shapes and axes must stay in the graph file, where inference reads them


def assign_roles(graph: Graph, parameters: Mapping[str, Tensor]) -> dict[str, StoredAs]:
    """`parameters` go by their names in the graph. Returns those that options may round."""
    write_out_gemms(graph)
    graph.tidy()  # drops the Engram layers' own weights, which the lowering writes
    stored = {}
    for name, value in list(graph.main.initializers.items()):
        tensor = value.const_value
        assert tensor is not None
        is_matrix = name in parameters and value.dtype == FLOAT and len(tensor.shape) == 2
        if is_matrix and (role := _store_matrix(graph, value, parameters[name].detach())):
            stored[name] = role
        elif tensor.nbytes > _INLINE_BYTES:
            shape, chunks = tensor.shape.numpy(), partial(_chunks, tensor)
            value.const_value = StreamedTensor(name, tensor.dtype, shape, chunks, "parameter")
    return stored


def _store_matrix(graph: Graph, value: ir.Value, tensor: Tensor) -> StoredAs | None:
    """None for a matrix that is read in any other way than by products or by rows."""
    name, uses = str(value.name), list(value.uses())
    lookups = [node for node, slot in uses if _reads_rows(node, slot)]
    flips = [
        node for node, _ in uses if node.op_type == "Transpose" and permutation(node) == [1, 0]
    ]
    products = [use for flip in flips for use in flip.outputs[0].uses()]
    by_columns = all(map(_multiplies, uses))  # as GPT-2 keeps its weights
    if by_columns:
        products, tensor = uses, tensor.T
    elif len(lookups) + len(flips) < len(uses) or not all(map(_multiplies, products)):
        return None
    is_head = bool(lookups) or any(_is_output(node.outputs[0]) for node, _ in products)
    stored = StoredAs(role="head" if is_head else "matrix", by_columns=by_columns)
    # The rows of a quantised matrix can be read only by `[B, T]` ids.
    if not products or any(len(sizes(node.inputs[1])) != 2 for node in lookups):
        stored = StoredAs(role="embedding")
    weight = Weight(name, stored.role, tensor.shape, lambda: tensor, transposed=not lookups)
    value.const_value, value.shape = weight, weight.shape
    for flip in () if lookups else flips:
        flip.outputs[0].replace_all_uses_with(value)
        graph.main.remove(flip, safe=True)
    for node in lookups:  # the rows start the residual stream, which stays in fp32
        with graph.replacing(node) as result:
            rows = graph.op.Gather(*node.inputs)
            with graph.precision("full"):
                result.append(graph.op.Identity(rows))
    return stored


def _reads_rows(node: ir.Node, slot: int) -> bool:
    return node.op_type == "Gather" and slot == 0 and node.attributes.get_int("axis", 0) == 0


def _multiplies(use: tuple[ir.Node, int]) -> bool:
    return use[0].op_type == "MatMul" and use[1] == 1


def _is_output(value: ir.Value) -> bool:
    """As it is, or with a bias."""
    biased = (node.outputs[0] for node in value.consumers() if _adds_bias(node))
    return any(x.is_graph_output() for x in (value, *biased))


def _adds_bias(node: ir.Node) -> bool:
    return node.op_type == "Add" and any(x.is_initializer() for x in operands(node))


def _chunks(tensor: ir.TensorProtocol) -> Iterator[Tensor]:
    return row_chunks(torch.from_numpy(np.require(tensor.numpy(), requirements=["C", "W"])))
