"""onnxscript's graph builder, with what the lowerings and passes need beside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir.passes import common
from onnxscript import GraphBuilder
from torch import Tensor

from engram_deploy.exporters.weights import Role, StreamedTensor, Weight

OPSET = 24  # the first with TensorScatter
IR_VERSION = 11
FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

# A graph is written in fp32. For the precision pass, a node or an input may say in its `meta`
# whether it must stay so ("full") or takes the bundle's precision ("half").
PRECISION = "precision"
Mark = Literal["full", "half"]


class Graph:
    """Adds to `model`, or to an empty one. Nodes may be added in any order: `finish` sorts them."""

    def __init__(self, model: ir.Model | None = None, prefix: str = "") -> None:
        self.model = model or ir.Model(
            ir.Graph([], [], nodes=[], name="decoder"), ir_version=0, producer_name="engram-deploy"
        )
        self.model.ir_version, self.model.opset_imports[""] = IR_VERSION, OPSET
        self.main = self.model.graph
        self._builder = GraphBuilder(self.main)
        self._prefix = prefix  # keeps the weights' names apart from those of a traced module
        self.defaults: dict[ir.Value, ir.TensorProtocol] = {}  # of inputs, set when it is finished
        self._constants: dict[tuple[object, ...], ir.Value] = {}

    @property
    def op(self) -> Any:
        """Writes a standard operator, as in `op.Add(x, 1)`."""
        return self._builder.op

    def custom(self, name: str, *inputs: ir.Value | None, **options: Any) -> Any:
        """Writes an operator such as `com.microsoft.QuickGelu`, typed like its first input."""
        domain, _, op_type = name.rpartition(".")
        self.model.opset_imports[domain] = 1
        result = getattr(self._builder.opset(domain), op_type)(*inputs, **options)
        for value in [result] if isinstance(result, ir.Value) else result:
            value.dtype = inputs[0].dtype  # type: ignore[union-attr]
        return result

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        return self._builder.input(name, dtype, shape)

    def output(self, value: ir.Value, name: str, shape: Sequence[int | str]) -> None:
        value.shape = ir.Shape(shape)
        self._builder.add_output(value, name)

    def optional_input(self, name: str, default: np.ndarray, axis: str) -> ir.Value:
        """A vector of any size, which a program that drives the graph itself may leave out."""
        tensor = ir.tensor(default, name=name)
        value = self.input(name, tensor.dtype, [axis])
        self.defaults[value] = tensor
        return value

    def split(self, x: ir.Value, sizes: list[int], axis: int) -> Sequence[ir.Value]:
        return [x] if len(sizes) == 1 else self.op.Split(x, sizes, axis=axis, _outputs=len(sizes))

    def size(self, x: ir.Value, axis: int) -> ir.Value:  # [1]
        size = self.op.Shape(x, start=axis, end=axis + 1)
        size.shape = ir.Shape([1])  # inference knows that only if it knows the rank of `x`
        return size

    def reshape(self, x: ir.Value, *sizes: ir.Value | list[int]) -> ir.Value:
        """To sizes that are known only at run time. TensorRT must be told that none copies one."""
        return self.op.Reshape(x, self.op.Concat(*sizes, axis=0), allowzero=1)

    def arange(self, size: ir.Value) -> ir.Value:
        return self.op.Range(0, self.op.Squeeze(size, [0]), 1)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> ir.Value:
        """An array that is small enough to keep inside the graph file."""
        array = np.asarray(values, dtype=dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = f"const_array_{len(self._constants)}"
            self._constants[key] = self.initializer(ir.tensor(array, name=name))
        return self._constants[key]

    def weight(self, name: str, tensor: Tensor, role: Role = "parameter") -> ir.Value:
        return self.initializer(Weight(name, role, tensor.shape, lambda: tensor))

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        name = self._prefix + str(tensor.name).removeprefix(self._prefix)
        if name in self.main.initializers:
            return self.main.initializers[name]
        return self._builder.initializer(tensor, name, qualify=False)

    def streamed(self) -> list[tuple[ir.Value, StreamedTensor]]:
        tensors = ((value, value.const_value) for value in self.main.initializers.values())
        return [(value, tensor) for value, tensor in tensors if isinstance(tensor, StreamedTensor)]

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Names the nodes written inside, for profilers, build logs and error messages."""
        self._builder.push_module(name)
        yield
        self._builder.pop_module()

    @contextmanager
    def precision(self, mark: Mark | None) -> Iterator[None]:
        """Marks the nodes written inside, except those that an inner block has marked."""
        graph = self._builder.graph
        last = graph[-1] if len(graph) else None
        yield
        for node in reversed(graph):
            if node is last:
                break
            node.meta.setdefault(PRECISION, mark)

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """Writes into `graph`, which may be a branch of an If."""
        outer = self._builder
        graph.opset_imports[""] = OPSET
        self._builder = GraphBuilder(graph, parent=outer)
        yield
        self._builder = outer

    def repeat(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """Writes `node` again, on other inputs. Its outputs keep their types and shapes."""
        graph, count = self._builder.graph, len(node.outputs)
        twin = ir.Node(node.domain, node.op_type, inputs, node.attributes, num_outputs=count)
        twin.meta.update(node.meta)
        for new, old in zip(twin.outputs, node.outputs, strict=True):
            new.name, new.shape = f"{old.name}_again", old.shape
            new.type = None if old.dtype is None else ir.TensorType(old.dtype)
        graph.append(twin)
        return twin.outputs

    def choose(
        self, condition: ir.Value, lower: Callable[[bool], Sequence[ir.Value]]
    ) -> Sequence[ir.Value]:
        """An If, whose two branches `lower` writes: for a true condition, and for a false one."""
        branches = {}
        for name, holds in ("then_branch", True), ("else_branch", False):
            branch = branches[name] = ir.Graph([], [], nodes=[], name=name)
            with self.inside(branch):
                branch.outputs.extend(lower(holds))
        count = len(branch.outputs)
        node = ir.node("If", [condition], branches, num_outputs=count, graph=self._builder.graph)
        for output, inner_output in zip(node.outputs, branch.outputs, strict=True):
            output.type = inner_output.type
        return node.outputs

    @contextmanager
    def replacing(self, node: ir.Node) -> Iterator[list[ir.Value]]:
        """Yields a list to fill with what takes the place of each of the node's outputs."""
        assert node.graph is not None
        values: list[ir.Value] = []
        scope, mark = str(node.name).rpartition("/")[0], node.meta.get(PRECISION)
        with self.inside(node.graph), self.scope(scope), self.precision(mark):
            yield values
        for old, new in zip(node.outputs, values, strict=True):
            new.name, new.shape = old.name, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)

    def tidy(self) -> None:
        """Puts the nodes in order, and drops what nothing uses."""
        self.main.sort()
        # The builder hands out a constant again, even if an earlier call here has dropped it.
        for value in (x for node in self.main.all_nodes() for x in node.inputs if x is not None):
            if value.const_value is not None and value.graph is None:
                self.main.register_initializer(value)
        common.RemoveUnusedNodesPass()(self.model)

    def finish(self, keep_notes: bool = False) -> ir.Model:
        self.tidy()
        for value, tensor in self.defaults.items():  # any earlier, it would pass for a constant
            value.const_value = tensor
            self.main.register_initializer(value)
        omitted = [x for node in self.main.all_nodes() for x in node.outputs if x.name == ""]
        common.NameFixPass()(self.model)
        for value in omitted:  # an optional output is left out by having no name
            value.name = ""
        if not keep_notes:  # a trace's notes hold paths and lines of the user's code
            common.ClearMetadataAndDocStringPass()(self.model)
        return self.model
