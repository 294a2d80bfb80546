"""PyTorch operators whose stock translation to ONNX changes a result, or hides its structure."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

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


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention
}
