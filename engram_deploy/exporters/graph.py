"""A terse way to write ONNX nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from engram_deploy.checkpoints import row_chunks
from engram_deploy.exporters.weight_file import WeightFile

OPSET = 24  # the first with TensorScatter
IR_VERSION = 11

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
TORCH_DTYPES = {
    FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}

Dims = Sequence[int | str]
# A list of integers stands for an int64 constant, as axes and shapes are.
Operand = ir.Value | list[int] | None


class Graph:
    def __init__(self, weights: WeightFile, prefix: str = "") -> None:
        self.weights = weights
        self.inputs: list[ir.Value] = []
        self.outputs: list[ir.Value] = []
        self.nodes: list[ir.Node] = []
        self.initializers: dict[str, ir.Value] = {}
        self.scope = ""  # names the nodes that follow, for profilers and error messages
        self._prefix = prefix
        self._constants: dict[tuple[object, ...], ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: Dims) -> ir.Value:
        self.inputs.append(ir.val(name, dtype, shape))
        return self.inputs[-1]

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Dims) -> None:
        value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
        self.outputs.append(value)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.op_outputs(1, op_type, *inputs, **attributes)[0]

    def op_outputs(
        self, count: int, op_type: str, *inputs: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        """`op_type` may start with a domain, as in `com.microsoft.QuickGelu`."""
        domain, _, op_type = op_type.rpartition(".")
        name = f"{self._prefix}{self.scope}/{op_type}_{len(self.nodes)}"
        values = [self.constant(x) if isinstance(x, list) else x for x in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=count, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
        self.nodes.append(node)
        return node.outputs

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", x, to=int(dtype))

    def size(self, x: ir.Value, axis: int) -> ir.Value:  # [1]
        return self.op("Shape", x, start=axis, end=axis + 1)

    def arange(self, size: ir.Value) -> ir.Value:
        return self.op("Range", self.constant(0), self.op("Squeeze", size, [0]), self.constant(1))

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> ir.Value:
        """A small tensor, kept inside the graph file."""
        array = np.asarray(values, dtype=dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"{self._prefix}constant_{len(self._constants)}"
            self._constants[key] = self._initializer(ir.tensor(array, name=name))
        return self._constants[key]

    def weight(self, name: str, tensor: Tensor, dtype: ir.DataType = FLOAT) -> ir.Value:
        chunks = (chunk.to(TORCH_DTYPES[dtype]) for chunk in row_chunks(tensor))
        return self.stored(name, dtype, tensor.shape, chunks)

    def stored(
        self, name: str, dtype: ir.DataType, shape: Sequence[int], chunks: Iterable[Tensor]
    ) -> ir.Value:
        """A tensor in the weight file, given as its bytes."""
        return self._initializer(self.weights.add(self._prefix + name, dtype, shape, chunks))

    def model(self) -> ir.Model:
        opsets = {node.domain: 1 for node in self.nodes} | {"": OPSET}
        graph = ir.Graph(
            self.inputs,
            self.outputs,
            nodes=self.nodes,
            initializers=list(self.initializers.values()),
            opset_imports=opsets,
            name="decoder",
        )
        return ir.Model(graph, ir_version=IR_VERSION, producer_name="engram-deploy")

    def _initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        name = str(tensor.name)
        if name not in self.initializers:
            shape = ir.Shape(tensor.shape.numpy())
            self.initializers[name] = ir.val(name, tensor.dtype, shape, const_value=tensor)
        return self.initializers[name]
