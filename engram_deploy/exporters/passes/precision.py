"""Narrowing a graph to fp16 or bf16.

Matrix products, attention and the weights that they read are narrowed. Norms and sums stay in fp32,
since the square of 300 overflows fp16. Any other operator is narrow if all its inputs are. A mark
on a node overrides all of this.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.graph import FLOAT, PRECISION, Graph
from engram_deploy.exporters.weights import StreamedTensor, converted, onnx_type
from engram_deploy.options import Precision

_NARROW_OPERATORS = {
    *("MatMul", "FusedMatMul", "MatMulNBits", "Gemm"),
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"),
}
_WIDE_OPERATORS = {
    *("RMSNormalization", "LayerNormalization", "SkipSimplifiedLayerNormalization", "EngramGate"),
    *("Softmax", "LogSoftmax", "ReduceSum", "ReduceMean", "ReduceL2", "CumSum", "Pow", "Exp"),
    "SkipLayerNormalization",
}
_NARROW_ROLES = {"matrix", "head", "embedding", "table", "scales"}


def set_precision(graph: Graph, precision: Precision, wide_parameters: bool = False) -> None:
    """With `wide_parameters`, biases and the like are stored in fp32, and narrowed on loading."""
    if precision == "fp32":
        return
    graph.tidy()
    narrowing = _Narrowing(graph, precision, wide_parameters)
    for value, tensor in graph.streamed():
        if tensor.role in _NARROW_ROLES:
            value.const_value, value.dtype = converted(tensor, precision), narrowing.dtype
    for value in graph.main.inputs:
        if value.meta.get(PRECISION) == "half":
            value.dtype = narrowing.dtype
    narrowing.visit(graph.main)
    for index, value in enumerate(graph.main.outputs):
        if value.dtype == narrowing.dtype and value.meta.get(PRECISION) != "half":
            wide = narrowing.cast(value, FLOAT, graph.main)
            wide.shape, wide.name, value.name = value.shape, value.name, f"{value.name}_narrow"
            graph.main.outputs[index] = wide


class _Narrowing:
    def __init__(self, graph: Graph, precision: Precision, wide_parameters: bool) -> None:
        self._wide_parameters = wide_parameters
        self._graph, self._precision, self.dtype = graph, precision, onnx_type(precision)
        self._limit = float(ml_dtypes.finfo(self.dtype.numpy()).max)
        self._casts: dict[tuple[ir.Value, ir.DataType, ir.Graph], ir.Value] = {}
        self._parameters: dict[ir.Value, ir.Value] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if node.op_type == "If":
                for branch in node.attributes.values():
                    self.visit(branch.as_graph())
                for output, inner in zip(node.outputs, branch.as_graph().outputs, strict=True):
                    output.type = inner.type
            elif node.op_type not in ("Cast", "Shape"):  # these take any type
                self._convert(node, graph)

    def cast(self, value: ir.Value, dtype: ir.DataType, graph: ir.Graph) -> ir.Value:
        if value.dtype == dtype:
            return value
        if _adapts(value) and not (self._wide_parameters and self._fits(value)):
            return self._narrow_parameter(value)
        if (maker := value.producer()) and maker.op_type == "Cast":
            source = maker.inputs[0]
            if source is not None and source.dtype == dtype == self.dtype:  # there and back
                return source
        if (value, dtype, graph) not in self._casts:
            with self._graph.inside(graph):
                self._casts[value, dtype, graph] = self._graph.op.Cast(value, to=dtype)
        return self._casts[value, dtype, graph]

    def _convert(self, node: ir.Node, graph: ir.Graph) -> None:
        floats = {i: x for i, x in enumerate(node.inputs) if x and x.dtype in (FLOAT, self.dtype)}
        if not floats:
            return
        if mark := node.meta.get(PRECISION):
            narrow = mark == "half"
        elif node.op_type in _NARROW_OPERATORS | _WIDE_OPERATORS:
            narrow = node.op_type in _NARROW_OPERATORS
        else:
            narrow = {x.dtype for x in floats.values() if not _adapts(x)} == {self.dtype}
        dtype = self.dtype if narrow else FLOAT
        for slot, value in floats.items():
            node.replace_input_with(slot, self.cast(value, dtype, graph))
        for output in node.outputs:
            if output.dtype == FLOAT:
                output.type = ir.TensorType(dtype)

    def _fits(self, value: ir.Value) -> bool:
        tensor = value.const_value
        assert tensor is not None
        return isinstance(tensor, StreamedTensor) or bool(
            np.all(abs(tensor.numpy()) <= self._limit)
        )

    def _narrow_parameter(self, value: ir.Value) -> ir.Value:
        if value not in self._parameters:
            tensor = value.const_value
            assert tensor is not None
            if isinstance(tensor, StreamedTensor):
                narrow = converted(tensor, self._precision)
                # The narrow copy takes the name. The wide one is dropped unless a node reads it.
                value.name = f"{value.name}_fp32"
                self._parameters[value] = self._graph.initializer(narrow)
            else:  # a mask's lowest fp32 number must not become infinite
                limit, values = self._limit, tensor.numpy()
                values = np.where(np.isinf(values), values, values.clip(-limit, limit))
                self._parameters[value] = self._graph.constant(values, self.dtype.numpy())
        return self._parameters[value]


def _adapts(value: ir.Value) -> bool:
    """Whether it is a constant that is stored in the type of the node that reads it."""
    if value.dtype != FLOAT or not value.is_initializer():
        return False
    tensor = value.const_value
    return not isinstance(tensor, StreamedTensor) or tensor.role == "parameter"
