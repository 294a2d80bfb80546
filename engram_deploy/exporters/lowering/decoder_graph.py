"""What the graphs of written and traced decoders share: ports, attention and Engram's lookups."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from engram_deploy.bundle import ports
from engram_deploy.bundle.manifest import ExportOptions
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.lowering.dialects import Dialect
from engram_deploy.exporters.lowering.engram import EngramLowering
from engram_deploy.exporters.lowering.step import StepInputs
from engram_deploy.exporters.lowering.top_logits import top_logits
from engram_deploy.models.spec import DecoderSpec


class DecoderGraph:
    def __init__(
        self, graph: Graph, dialect: Dialect, options: ExportOptions, spec: DecoderSpec
    ) -> None:
        self.graph, self.dialect, self._spec = graph, dialect, spec
        self.ports = ports.decoder_ports(
            spec,
            host_tables=options.tables_on == "host",
            window=dialect.attention.windowed and spec.n_layers > 0,
            top_logits=dialect.top_logits and spec.causal,
            hidden=True,
        )
        self.ops = dialect.operators(graph)
        self.step = StepInputs(graph, self.ports, dialect.capacity, dialect.branching)
        self.attention = dialect.attention(self.step, options.precision)
        self._outputs: dict[str, ir.Value] = {}

    def memories(self, lowerings: Mapping[int, EngramLowering]) -> dict[int, ir.Value]:
        """Each Engram layer's table rows, `[B, T, heads * d_mem]`."""
        if (engram := self._spec.engram) is None:
            return {}
        g, inputs, count = self.graph, self.step.inputs, len(engram.layers)
        if ports.TABLE_ROWS in inputs:
            with g.scope("tables"), g.precision("half"):
                parts = g.split(inputs[ports.TABLE_ROWS], [engram.heads * engram.d_mem] * count, 2)
            return dict(zip(engram.layers, parts, strict=True))

        def hashed(step: StepInputs) -> Sequence[ir.Value]:
            ids = step.ids
            if ports.RECENT_IDS in inputs:
                ids = g.op.Concat(inputs[ports.RECENT_IDS], ids, axis=1)
            return [self.dialect.hash(g, engram, self._spec.vocab_size, ids, step.token_indices)]

        with g.scope("hash"):
            (self._outputs[ports.HASH_ROWS],) = self.step.by_width(hashed)
            parts = g.split(self._outputs[ports.HASH_ROWS], [engram.heads] * count, axis=2)
        with g.scope("tables"):
            return {
                layer: lowerings[layer].memory(layer, part)
                for layer, part in zip(engram.layers, parts, strict=True)
            }

    def add_outputs(self, logits: ir.Value, hidden: ir.Value) -> None:
        g, outputs = self.graph, self._outputs | {ports.LOGITS: logits, ports.HIDDEN: hidden}
        if self.ports.has(ports.TOP_LOGITS):
            with g.scope("output"):
                outputs |= top_logits(g, logits, self._spec.vocab_size)
        for index, port in enumerate(self.ports.outputs):  # tools that take one take the first
            g.output(outputs[port.name], port.name, port.shape)
            g.main.outputs.insert(index, g.main.outputs.pop())
