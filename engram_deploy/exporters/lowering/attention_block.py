"""A written decoder's attention, with its projections, norms and rotation."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from engram_deploy.exporters.lowering.attention import Attention, Heads, padded_size
from engram_deploy.exporters.lowering.operators import StandardOperators
from engram_deploy.exporters.weights import Weight
from engram_deploy.models.backbone import rope_angles
from engram_deploy.models.spec import ModelSpec


class AttentionBlock:
    """Heads are padded with zero weights, so that the padding costs no operator."""

    def __init__(
        self,
        ops: StandardOperators,
        attention: Attention,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        capacity: int,
    ) -> None:
        self.ops, self.graph, self.attention = ops, ops.graph, attention
        self.spec, self.tensors = spec, tensors
        size = padded_size(spec.head_dim)
        self.heads = Heads(spec.n_heads, spec.n_kv_heads, size, 1 / math.sqrt(spec.head_dim))
        angles = F.pad(rope_angles(spec, capacity), (0, (size - spec.head_dim) // 2))
        self.rotation = (
            self.graph.weight("rope.cos", angles.cos()),
            self.graph.weight("rope.sin", angles.sin()),
        )

    def mix(self, layer: int, x: ir.Value) -> ir.Value:  # [B, T, dim] -> [B, T, heads * size]
        g, spec, prefix = self.graph, self.spec, f"layers.{layer}.attention"
        weight = Weight(
            f"{prefix}.wqkv.weight",
            "matrix",
            (sum(self.heads.counts) * self.heads.size, spec.dim),
            partial(self._packed, prefix, "weight"),
            transposed=True,
            measured_as=f"{prefix}.wq.weight",
        )
        qkv = self.ops.multiply(x, weight)
        if spec.qkv_bias:
            qkv = g.op.Add(qkv, g.weight(f"{prefix}.wqkv.bias", self._packed(prefix, "bias")))
        parts = self._normed(prefix, qkv) if spec.qk_norm else [qkv]
        return self.attention.attend(layer, self.heads, parts, self.rotation)

    def project(self, layer: int, mixed: ir.Value) -> ir.Value:  # -> [B, T, dim]
        name = f"layers.{layer}.attention.wo.weight"
        if self.heads.size != self.spec.head_dim:
            real = self._pad_heads(torch.ones(self.tensors[name].shape[1])).nonzero()[:, 0]
            mixed = self.graph.op.Gather(mixed, self.graph.constant(real.numpy()), axis=2)
        return self.ops.linear(mixed, name, self.tensors[name])

    def _normed(self, prefix: str, qkv: ir.Value) -> Sequence[ir.Value]:
        """The fused operator's own inputs for these norms have no CPU kernel."""
        q, k, v = self.attention.by_head(self.heads, [qkv])
        q = self._head_norm(q, f"{prefix}.q_norm.weight")
        k = self._head_norm(k, f"{prefix}.k_norm.weight")
        with self.graph.precision("half"):
            return [self.graph.op.Reshape(x, [0, 0, -1]) for x in (q, k, v)]

    def _head_norm(self, x: ir.Value, name: str) -> ir.Value:
        share = self.spec.head_dim / self.heads.size  # the padding's zeros dilute the mean square
        scale = self.graph.weight(name, self._pad_heads(self.tensors[name].float() * share**0.5))
        return self.ops.norm(x, scale, self.spec.norm_eps * share)

    def _packed(self, prefix: str, kind: str) -> Tensor:
        parts = [self.tensors[f"{prefix}.{name}.{kind}"] for name in ("wq", "wk", "wv")]
        return self._pad_heads(torch.cat(parts))

    def _pad_heads(self, tensor: Tensor) -> Tensor:
        """Pads each half of each head along the first axis: the rotation pairs the halves."""
        half, padded_half = self.spec.head_dim // 2, self.heads.size // 2
        if half == padded_half:
            return tensor
        halves = tensor.unflatten(0, (-1, half))
        zeros = halves.new_zeros(len(halves), padded_half - half, *tensor.shape[1:])
        return torch.cat([halves, zeros], dim=1).flatten(0, 1)
