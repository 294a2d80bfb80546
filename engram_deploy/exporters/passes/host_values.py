"""Keeping arithmetic on shapes on the host, with no copy between it and the device.

ONNX Runtime runs a node on the CPU if it reads only shapes and small constants of its own graph.
If a kernel then reads the result as data, it is uploaded, which a CUDA graph cannot replay.
"""

import math

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.graph import INT32, INT64, Graph

# The inputs that each operator's CUDA kernel reads from the host's memory.
HOST_SLOTS = {
    **dict.fromkeys(["Reshape", "Expand", "Squeeze", "Unsqueeze", "Split", "Tile"], (1,)),
    **dict.fromkeys(["ReduceSum", "ReduceMean", "CumSum", "Trilu"], (1,)),
    **dict.fromkeys(["If", "ConstantOfShape"], (0,)),
    "Range": (0, 1, 2),
    "Pad": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
# Those that the CUDA backend lets the CPU run.
_ARITHMETIC = {
    *("Cast", "Concat", "Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Expand"),
    *("Add", "Sub", "Mul", "Div", "Min", "Max", "Equal", "Where"),
}
_WHOLE = INT64, INT32, ir.DataType.BOOL
_SMALL = 100  # the most entries of a constant that ONNX Runtime counts as part of a shape


def _graphs(graph: Graph) -> list[ir.Graph]:
    return [graph.main, *graph.main.subgraphs()]


def shape_values(graph: Graph) -> tuple[set[ir.Value], set[ir.Value]]:
    """What the CPU computes from shapes, and what it folds from small constants at load."""
    graph.tidy()
    on_host: set[ir.Value] = set()
    folded: set[ir.Value] = set()
    for node in graph.main.all_nodes():
        given = ((slot, x) for slot, x in enumerate(node.inputs) if x and x not in folded)
        inputs = {slot: x for slot, x in given if not _is_small_constant(x)}
        if node.op_type == "Shape":
            on_host.update(node.outputs)
        elif node.op_type in _ARITHMETIC and node.outputs[0].dtype in _WHOLE:
            is_for_device = not inputs.keys().isdisjoint(HOST_SLOTS.get(node.op_type, ()))
            if not is_for_device and on_host.issuperset(inputs.values()):
                (on_host if inputs else folded).update(node.outputs)
    return on_host, folded


def varying_values(graph: Graph) -> set[ir.Value]:
    """Those that depend on an input. ONNX Runtime folds the others at load."""
    varying = set(graph.main.inputs)
    for node in graph.main.all_nodes():
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return varying


def _is_small_constant(value: ir.Value) -> bool:
    """An input's default is no constant."""
    tensor = value.const_value
    return tensor is not None and tensor.size <= _SMALL and not value.is_graph_input()


def make_on_device(graph: Graph) -> None:
    """Has a kernel write each host value that is read as data: Range takes it as an argument."""
    on_host, _ = shape_values(graph)
    for scope in _graphs(graph):
        made: dict[ir.Value, ir.Value] = {}
        for node in [node for node in scope if on_host.isdisjoint(node.outputs)]:
            for slot, value in enumerate(node.inputs):
                if (
                    value is None
                    or value not in on_host
                    or slot in HOST_SLOTS.get(node.op_type, ())
                ):
                    continue
                if value not in made:
                    with graph.inside(scope):
                        made[value] = _on_device(graph, value)
                node.replace_input_with(slot, made[value])


def _on_device(graph: Graph, value: ir.Value) -> ir.Value:
    """A value of unknown size stays as it is, to be uploaded."""
    if value.shape is None or not value.shape.is_static() or 0 in (shape := value.shape.numpy()):
        return value
    op = graph.op
    entries = op.Reshape(op.Cast(value, to=INT64), [-1])
    numbers = (op.Gather(entries, index) for index in range(math.prod(shape)))
    first, *others = (op.Range(number, op.Add(number, 1), 1) for number in numbers)
    joined = op.Concat(first, *others, axis=0) if others else first
    return op.Cast(op.Reshape(joined, graph.constant(np.array(shape))), to=value.dtype)


def repeat_in_branches(graph: Graph) -> None:
    """Gives each branch its own shape arithmetic. An outer result would count as the device's."""
    on_host = set.union(*shape_values(graph))
    for scope in _graphs(graph):
        with graph.inside(scope):
            own: dict[ir.Value, ir.Value] = {}
            for node in list(scope):
                for slot, value in enumerate(node.inputs):
                    node.replace_input_with(slot, _local(graph, scope, value, on_host, own))


def _local(
    graph: Graph,
    scope: ir.Graph,
    value: ir.Value | None,
    on_host: set[ir.Value],
    own: dict[ir.Value, ir.Value],
) -> ir.Value | None:
    if value is None or value not in on_host or value.graph is scope:
        return value
    if value not in own:
        node = value.producer()
        assert node is not None
        inputs = [_local(graph, scope, x, on_host, own) for x in node.inputs]
        (own[value],) = graph.repeat(node, inputs)
    return own[value]


def copy_constants_into_branches(graph: Graph) -> None:
    """An outer constant lies in one place, and is copied for each branch that wants the other."""
    for index, branch in enumerate(graph.main.subgraphs()):
        for node in branch:
            for slot, value in enumerate(node.inputs):
                if not (value and value.const_value is not None and _is_small_constant(value)):
                    continue
                if value.dtype in _WHOLE or slot in HOST_SLOTS.get(node.op_type, ()):
                    if (name := f"{value.name}_in_{index}") not in branch.initializers:
                        tensor = ir.tensor(value.const_value.numpy(), name=name)
                        branch.register_initializer(
                            ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
                        )
                    node.replace_input_with(slot, branch.initializers[name])
