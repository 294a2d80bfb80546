"""The model's building blocks, in standard ONNX and in ONNX Runtime's fused operators."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir
from torch import Tensor

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.weights import Weight
from engram_deploy.models.spec import EngramSpec

_FEW_LETTERS = 16


class StandardOperators:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def linear(self, x: ir.Value, name: str, weight: Tensor) -> ir.Value:
        """`x @ weight.T`."""
        return self.multiply(
            x, Weight(name, "matrix", weight.shape, lambda: weight, transposed=True)
        )

    def multiply(self, x: ir.Value, weight: Weight) -> ir.Value:
        """`x` is `[B, T, width]`. Shape inference loses that, and a later pass needs to know."""
        if x.shape is None:
            x.shape = ir.Shape([None, None, weight.source_shape[1]])
        with self.graph.precision("half"):
            return self.graph.op.MatMul(x, self.graph.initializer(weight))

    def head(self, x: ir.Value, matrix: ir.Value) -> ir.Value:
        """`linear`, on the weight as an embedding stores it, so that a tied one is stored once."""
        assert matrix.shape is not None
        op, (letters, width) = self.graph.op, matrix.shape.numpy()
        if letters <= min(_FEW_LETTERS, width):
            # TensorRT would pad so few columns for its product, and cut them off in another kernel.
            with self.graph.precision("full"):
                return op.ReduceSum(op.Mul(op.Unsqueeze(x, [-2]), matrix), [-1], keepdims=0)
        return op.MatMul(x, op.Transpose(matrix, perm=[1, 0]))

    def norm(self, x: ir.Value, scale: ir.Value, eps: float) -> ir.Value:
        return self.graph.op.RMSNormalization(x, scale, axis=-1, epsilon=eps)

    def add_norm(
        self, h: ir.Value, delta: ir.Value, scale: ir.Value, eps: float
    ) -> tuple[ir.Value, ir.Value]:
        """`h + delta`, and its norm."""
        h = self.graph.op.Add(h, delta)
        return h, self.norm(h, scale, eps)

    def branch_norm(self, x: ir.Value, scale: ir.Value, dim: int, eps: float) -> ir.Value:
        """`[..., branches or 1, dim]`, with a `[branches, dim]` scale."""
        ones = self.graph.constant(np.ones(dim), np.float32)
        return self.graph.op.Mul(self.norm(x, ones, eps), scale)

    def silu(self, x: ir.Value) -> ir.Value:
        return self.graph.op.Mul(x, self.graph.op.Sigmoid(x))

    def sum_rows(self, x: ir.Value, count: int) -> ir.Value:
        """`[..., count, width]` to `[..., width]`."""
        return self.graph.op.ReduceSum(x, [-2], keepdims=0)

    def conv(self, spec: EngramSpec, x: ir.Value, weights: ir.Value) -> ir.Value:
        """The depthwise conv of whole `[B, T, channels]` rows, by `[kernel, channels]` weights.

        It goes tap by tap: a whole row's taps side by side would be an encoder's largest tensor.
        """
        g, op = self.graph, self.graph.op
        padded = op.Pad(x, [spec.lookback, spec.lookahead], None, [1])
        terms = (
            op.Mul(
                op.Slice(padded, [start], op.Add(g.size(x, 1), start), [1]), op.Gather(weights, tap)
            )
            for tap, start in enumerate(range(0, spec.reach + 1, spec.dilation))
        )
        return reduce(op.Add, terms)

    def gate(
        self,
        spec: EngramSpec,
        dim: int,
        keys: ir.Value,  # [B, T, branches, dim]
        query: ir.Value,  # [B, T, 1, dim], or one for each branch
        value: ir.Value,  # [B, T, dim]
        key_scale: ir.Value,  # [branches, dim]
        query_scale: ir.Value,
    ) -> ir.Value:  # [B, T, branches, dim]
        op = self.graph.op
        keys = self.branch_norm(keys, key_scale, dim, spec.norm_eps)
        queries = self.branch_norm(query, query_scale, dim, spec.norm_eps)
        score = op.Div(op.ReduceSum(op.Mul(keys, queries), [-1], keepdims=1), math.sqrt(dim))
        signed = op.Mul(op.Sign(score), op.Sqrt(op.Max(op.Abs(score), 1e-6)))
        return op.Mul(op.Sigmoid(op.Div(signed, spec.gate_temp)), op.Unsqueeze(value, [2]))


class FusedOperators(StandardOperators):
    def head(self, x: ir.Value, matrix: ir.Value) -> ir.Value:
        return self.graph.custom("com.microsoft.FusedMatMul", x, matrix, transB=1)

    def add_norm(
        self, h: ir.Value, delta: ir.Value, scale: ir.Value, eps: float
    ) -> tuple[ir.Value, ir.Value]:
        normed, mean, deviation, total = self.graph.custom(
            "com.microsoft.SkipSimplifiedLayerNormalization",
            *(h, delta, scale),
            epsilon=eps,
            _outputs=4,
        )
        mean.name = deviation.name = ""  # training outputs, omitted
        return total, normed

    def silu(self, x: ir.Value) -> ir.Value:
        return self.graph.custom("com.microsoft.QuickGelu", x, alpha=1.0)

    def gate(
        self,
        spec: EngramSpec,
        dim: int,
        keys: ir.Value,
        query: ir.Value,
        value: ir.Value,
        key_scale: ir.Value,
        query_scale: ir.Value,
    ) -> ir.Value:
        if spec.gate_temp != 1:  # the fused operator has no temperature
            return super().gate(spec, dim, keys, query, value, key_scale, query_scale)
        if spec.branches > 1 and not spec.streams:
            query = self.graph.op.Expand(query, [1, 1, spec.branches, 1])
        inputs = (keys, query, value, key_scale, query_scale)
        return self.graph.custom("com.microsoft.EngramGate", *inputs, epsilon=spec.norm_eps)


class CudaOperators(FusedOperators):
    def sum_rows(self, x: ir.Value, count: int) -> ir.Value:
        """A product is one launch, and a sum over an inner axis needs cuDNN."""
        ones = self.graph.constant(np.ones((count, 1)), np.float32)
        sums = self.graph.custom("com.microsoft.FusedMatMul", x, ones, transA=1)
        return self.graph.op.Squeeze(sums, [-1])

    def conv(self, spec: EngramSpec, x: ir.Value, weights: ir.Value) -> ir.Value:
        """A centred conv is a causal one whose results come `lookahead` tokens late."""
        g, op, late = self.graph, self.graph.op, spec.lookahead
        padded = op.Pad(x, [0, 0, 0, 0, late, 0]) if late else x
        kernel = op.Unsqueeze(op.Transpose(weights, perm=[1, 0]), [1])
        settings = {"dilation": spec.dilation, "channels_last": 1, "_outputs": 2}
        mixed, _ = g.custom("com.microsoft.CausalConvWithState", padded, kernel, **settings)
        return op.Slice(mixed, [late], g.size(padded, 1), [1]) if late else mixed
