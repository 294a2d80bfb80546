"""A LLaMA-style decoder's graph, written from its spec: one for prefill and decode alike."""

import math
from collections.abc import Mapping

import onnx_ir as ir
from torch import Tensor

from engram_deploy.bundle.manifest import ExportOptions
from engram_deploy.checkpoints import row_chunks
from engram_deploy.exporters.graph import Graph, Mark
from engram_deploy.exporters.lowering.attention_block import AttentionBlock
from engram_deploy.exporters.lowering.decoder_graph import DecoderGraph
from engram_deploy.exporters.lowering.dialects import Dialect
from engram_deploy.exporters.lowering.engram import EngramLowering
from engram_deploy.models.rescaling import FP16_MAX, Ranges
from engram_deploy.models.spec import ModelSpec

_EMBEDDING = "token_emb.weight"
_SMALLEST_TYPICAL = 2.0**-13  # twice the smallest fp16 number that has all its digits


class DecoderLowering(DecoderGraph):
    def __init__(
        self,
        dialect: Dialect,
        options: ExportOptions,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        ranges: Ranges,
    ) -> None:
        """`tensors` have been shrunk by the shifts of `ranges`."""
        super().__init__(Graph(), dialect, options, spec)
        self.gains = {branch: 2.0**shift for branch, shift in ranges.shifts.items()}
        self.spec, self.tensors = spec, tensors
        self.block = AttentionBlock(self.ops, self.attention, spec, tensors, options.capacity)
        # The residual stream is held at `factor` times its true size, which RMSNorm ignores.
        factor = stream_factor(spec, tensors[_EMBEDDING])
        is_half = dialect.half_stream and ranges.stream * factor < FP16_MAX / 2
        self.stream: Mark = "half" if is_half else "full"
        self.factor = factor if is_half else 1

    def write(self) -> Graph:
        g, spec = self.graph, self.spec
        embedding = g.weight(
            _EMBEDDING, self.tensors[_EMBEDDING], "head" if spec.tied else "embedding"
        )
        x = self._blocks(self._scaled(g.op.Gather(embedding, self.step.ids)))
        with g.scope("output"):
            head = _EMBEDDING if spec.tied else "output.weight"
            logits = self.ops.head(x, g.weight(head, self.tensors[head], "head"))
        self.add_outputs(logits, x)
        return g

    def _blocks(self, h: ir.Value) -> ir.Value:
        """From the embedded tokens to the last norm, at the positions whose logits are wanted."""
        g, spec, step = self.graph, self.spec, self.step
        memories: dict[int, ir.Value] = {}
        if spec.engram:
            engram = EngramLowering(self.ops, spec.engram, spec.dim, self.tensors, step)
            memories = self.memories(dict.fromkeys(spec.engram.layers, engram))
        delta = None  # left for the next norm to add, with which the addition fuses
        for layer in range(spec.n_layers):
            if layer in memories:
                with g.scope(f"engrams.{layer}"), g.precision(self.stream):
                    h = h if delta is None else g.op.Add(h, delta)
                    gain = self.gains.get(f"engrams.{layer}", 1)
                    projected = engram.project(layer, memories[layer])
                    delta = engram.delta(layer, h, projected, self.factor, gain)
            with g.scope(prefix := f"layers.{layer}"):
                h, x = self._add_norm(h, delta, f"{prefix}.norm1")
                delta = self.block.project(layer, self.block.mix(layer, x))
                delta = self._scaled(delta, f"{prefix}.attention")
                if layer == spec.n_layers - 1:
                    # Later operators write no state, so only the wanted positions go on.
                    h, delta = step.pick(h, delta)
                h, x = self._add_norm(h, delta, f"{prefix}.norm2")
                branch = f"{prefix}.feed_forward"
                delta = self._scaled(self._feed_forward(x, branch), branch)
        with g.scope("output"):
            return self._add_norm(h, delta, "norm")[1]

    def _add_norm(
        self, h: ir.Value, delta: ir.Value | None, norm: str
    ) -> tuple[ir.Value, ir.Value]:
        """The residual stream with `delta` added, and its norm."""
        scale = self.graph.weight(f"{norm}.weight", self.tensors[f"{norm}.weight"])
        eps = self.spec.norm_eps * self.factor**2
        with self.graph.precision(self.stream):
            if delta is None:
                return h, self.ops.norm(h, scale, eps)
            return self.ops.add_norm(h, delta, scale, eps)

    def _scaled(self, x: ir.Value, branch: str = "") -> ir.Value:
        """`x` at the stream's size. ONNX Runtime folds this into the product that comes before."""
        if (factor := self.factor * self.gains.get(branch, 1)) == 1:
            return x
        with self.graph.precision(self.stream):
            return self.graph.op.Mul(x, factor)

    def _feed_forward(self, x: ir.Value, prefix: str) -> ir.Value:
        gate = self.ops.silu(self._linear(x, f"{prefix}.w1"))
        gated = self.graph.op.Mul(gate, self._linear(x, f"{prefix}.w3"))
        return self._linear(gated, f"{prefix}.w2")

    def _linear(self, x: ir.Value, module: str) -> ir.Value:
        return self.ops.linear(x, f"{module}.weight", self.tensors[f"{module}.weight"])


def stream_factor(spec: ModelSpec, embedding: Tensor) -> float:
    """A power of two by which an fp16 residual stream cannot overflow unless one of its terms does.

    The factor stops short of that where the embedding would become too small for fp16's digits.
    """
    terms = 1 + 2 * spec.n_layers + len(spec.tables)
    typical = max(float(next(row_chunks(embedding)).float().abs().mean()), _SMALLEST_TYPICAL)
    return 2.0 ** -min(math.ceil(math.log2(terms)), int(math.log2(typical / _SMALLEST_TYPICAL)))
