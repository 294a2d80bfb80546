"""A traced decoder's graph for one runtime: its step, with attention and Engram lowered."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from engram_deploy.bundle.manifest import ExportOptions, StoredAs
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.exporters.caching.fusions import fuse_operators
from engram_deploy.exporters.caching.position_tables import TABLE
from engram_deploy.exporters.caching.rewrite import ATTENTION, ENGRAM, StepTrace
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.lowering.decoder_graph import DecoderGraph
from engram_deploy.exporters.lowering.dialects import Dialect
from engram_deploy.exporters.lowering.engram import EngramLowering
from engram_deploy.exporters.tracing.parameters import assign_roles
from engram_deploy.exporters.tracing.values import PLACEHOLDER_DOMAIN, operands
from engram_deploy.exporters.weights import StreamedTensor
from engram_deploy.models.spec import TracedSpec


class TracedLowering(DecoderGraph):
    def __init__(
        self,
        traced: StepTrace,
        layers: list[LiveLayer],
        dialect: Dialect,
        options: ExportOptions,
        spec: TracedSpec,
    ) -> None:
        graph = Graph(traced.model.clone(), "decoder/")
        ids = graph.main.inputs.pop()
        super().__init__(graph, dialect, options, spec)
        ids.replace_all_uses_with(self.step.ids)
        self._traced, self._capacity = traced, options.capacity
        self._engram = {
            index: EngramLowering(self.ops, layer.spec, layer.dim, layer.tensors, self.step)
            for index, layer in enumerate(layers)
        }

    def write(self, parameters: Mapping[str, Tensor]) -> dict[str, StoredAs]:
        """Returns the module's matrices that options may round."""
        g = self.graph
        stored = assign_roles(g, parameters)
        fuse_operators(self.ops)
        memories = self.memories(self._engram)
        for node in [node for node in g.main if node.domain == PLACEHOLDER_DOMAIN]:
            with g.replacing(node) as results:
                results += self._lowered(node, memories)
        g.model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)
        logits, hidden = g.main.outputs.pop(0), g.main.outputs.pop(0)
        self.add_outputs(logits, hidden)
        return stored

    def _lowered(self, node: ir.Node, memories: Mapping[int, ir.Value]) -> Sequence[ir.Value]:
        g, inputs, index = self.graph, operands(node), node.attributes.get_int("index", 0)
        if node.op_type == ATTENTION:
            heads, angles = self._traced.attention[index]
            rotation = angles and (self._angles(angles[0]), self._angles(angles[1]))
            with g.scope(f"attention.{index}"):
                return [self.attention.attend(index, heads, inputs, rotation)]
        if node.op_type == ENGRAM:
            with g.scope(f"engrams.{index}"):
                engram = self._engram[index]
                return [engram.delta(index, inputs[0], engram.project(index, memories[index]))]
        if node.op_type == TABLE:
            table, positions = self._traced.tables[index], self.step.positions
            rows = positions if len(table) > 1 else g.op.Mul(positions, 0)
            return [g.op.Gather(self._table(table), rows)]
        return self.step.pick(*inputs)

    def _angles(self, array: np.ndarray) -> ir.Value:
        """Narrowed once, as the graph is loaded, and not in each branch of each layer."""
        table = self._table(array)

        def narrowed() -> ir.Value:
            with self.graph.precision("half"):
                return self.graph.op.Identity(table)

        return self.step.once(str(table.name), narrowed)

    def _table(self, array: np.ndarray) -> ir.Value:
        """Named by its content, so that equal ones are stored once."""
        padded = (
            np.pad(array, [(0, self._capacity - len(array)), (0, 0)]) if len(array) > 1 else array
        )
        name = f"positions.{padded.shape[1]}.{hashlib.sha256(padded.data).hexdigest()[:16]}"
        dtype, rows = ir.DataType.from_numpy(array.dtype), [torch.from_numpy(padded)]
        return self.graph.initializer(
            StreamedTensor(name, dtype, padded.shape, lambda: rows, "parameter")
        )
