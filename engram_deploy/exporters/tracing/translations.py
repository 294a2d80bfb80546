"""PyTorch operators whose stock translation to ONNX changes a result, or hides its structure."""

import math
import sys
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_select_scatter, aten_slice_scatter

op: Any = opset18  # its annotations do not describe traced values


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Written as models write it by hand, so that one pattern finds both.

    A query that may see no key gives zeros in PyTorch, and a mean or NaN in the stock graph. Such
    queries are padding, but a non-causal Engram conv carries them into real tokens.
    """
    if dropout_p:
        raise ValueError("its attention applies dropout even in eval mode")
    rank = len(query.shape)
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    keys = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = op.Mul(op.MatMul(query, keys), op.Constant(value_float=scale))
    if is_causal:
        pairs = op.Shape(scores, start=-2)
        attn_mask = op.Trilu(op.Expand(op.Constant(value=ir.tensor([True])), pairs), upper=0)
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    hidden = op.Constant(value_float=-math.inf)
    if is_causal or attn_mask.dtype == ir.DataType.BOOL:
        visible, scores = attn_mask, op.Where(attn_mask, scores, hidden)
    else:
        visible, scores = op.Greater(attn_mask, hidden), op.Add(scores, attn_mask)
    weights = op.Where(visible, op.Softmax(scores, axis=-1), op.Constant(value_float=0.0))
    return op.MatMul(weights, value)


def _repeat_heads(x: Any, heads: int) -> Any:
    sources = [head * x.shape[-3] // heads for head in range(heads)]
    return op.Gather(x, op.Constant(value_ints=sources), axis=-3)


def _slice_scatter(
    self: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """An assignment to a slice. The stock graph hides from shape inference which axis it is on."""
    size, is_known = self.shape[dim], all(isinstance(x, int | None) for x in (start, end, step))
    if is_known and not start and step == 1 and (end is None or end >= sys.maxsize):
        return op.Identity(src)
    if not (is_known and isinstance(size, int)):
        return aten_slice_scatter(self, src, dim, start, end, step)
    sources = list(range(size))
    sources[start:end:step] = range(size, size + len(sources[start:end:step]))
    return op.Gather(op.Concat(self, src, axis=dim), op.Constant(value_ints=sources), axis=dim)


def _select_scatter(self: Any, src: Any, dim: int, index: Any) -> Any:
    if not (isinstance(index, int) and isinstance(self.shape[dim], int)):
        return aten_select_scatter(self, src, dim, index)
    return _slice_scatter(self, op.Unsqueeze(src, [dim]), dim, index, index + 1 or None)


def write_out_complex_axes(program: torch.export.ExportedProgram) -> None:
    """The exporter cannot add an axis to complex numbers, as code for rotary angles often does."""
    aten, graph = torch.ops.aten, program.graph
    for node in graph.find_nodes(op="call_function", target=aten.unsqueeze.default):
        if (value := node.meta["val"]).is_complex():
            with graph.inserting_before(node):
                pairs = graph.call_function(aten.view_as_real.default, node.args[:1])
                wider = graph.call_function(
                    aten.unsqueeze.default, (pairs, node.args[1] % value.dim())
                )
            node.target, node.args = aten.view_as_complex.default, (wider,)
    program.graph_module.recompile()


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.slice_scatter.default: _slice_scatter,
    torch.ops.aten.select_scatter.default: _select_scatter,
}
