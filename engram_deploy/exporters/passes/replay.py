"""Making an encoder's CUDA graph fit to be replayed, and telling whether that worked."""

import onnx_ir as ir

from engram_deploy.exporters.graph import INT32, INT64, Graph
from engram_deploy.exporters.passes.branch_work import defer_to_branches
from engram_deploy.exporters.passes.host_values import (
    HOST_SLOTS,
    copy_constants_into_branches,
    make_on_device,
    repeat_in_branches,
    shape_values,
    varying_values,
)

# The dry run shows that these only launch kernels. Others may upload tables, wait or need cuDNN.
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Min", "Max", "Equal", "Where"}
ONLY_LAUNCH = {
    *_ARITHMETIC,
    *("Pow", "Mod", "BitwiseXor", "Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Clip", "Floor"),
    *("Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Softplus", "Relu", "Gelu"),
    *("And", "Or", "Not", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Cast", "Identity"),
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Slice", "Pad", "Tile", "Trilu"),
    *("Gather", "GatherND", "GatherElements", "Range", "ConstantOfShape", "If"),
    *("Concat", "Split", "ReduceSum", "ReduceMean", "CumSum", "Softmax", "LogSoftmax"),
    *("MatMul", "FusedMatMul", "MatMulNBits", "Attention", "RotaryEmbedding"),
    *("LayerNormalization", "SkipLayerNormalization", "RMSNormalization"),
    *("EngramGate", "CausalConvWithState", "QuickGelu"),
}
_MOST_PARTS = 32  # a kernel takes this many addresses as arguments, and more as an uploaded table


def prepare_replay(graph: Graph) -> bool:
    """Whether a pass then neither waits for the host nor copies from it, in any branch."""
    make_on_device(graph)
    defer_to_branches(graph)
    repeat_in_branches(graph)
    on_host, varying = shape_values(graph)[0], varying_values(graph)
    replays = on_host.isdisjoint(graph.main.outputs) and all(
        _only_launches(node) and _reads_in_place(node, on_host, varying)
        for node in graph.main.all_nodes()
        if node.outputs[0] in varying and node.outputs[0] not in on_host
    )
    copy_constants_into_branches(graph)
    graph.finish()
    return replays


def _reads_in_place(node: ir.Node, on_host: set[ir.Value], varying: set[ir.Value]) -> bool:
    """Whether each input lies where the kernel wants it."""
    return all(
        (value in on_host) == (slot in HOST_SLOTS.get(node.op_type, ()))
        for slot, value in enumerate(node.inputs)
        if value in varying
    )


def _only_launches(node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value is not None]
    match node.op_type:
        case "Concat":
            return len(inputs) <= _MOST_PARTS
        case "Split":  # those whose sizes are constants were made even
            sizes = {str(value.shape) for value in node.outputs}
            is_even = inputs[-1].const_value is not None or (len(sizes) == 1 and sizes != {"None"})
            return is_even and len(node.outputs) <= _MOST_PARTS
        case "ReduceMean":  # over any but the last axis, it needs cuDNN
            last = len(inputs[0].shape or ()) - 1
            axes = inputs[-1].const_value
            return axes is not None and axes.numpy().tolist() in ([-1], [last])
        case "MatMul" | "FusedMatMul":  # to broadcast, it uploads the matrices' addresses
            left, right = (value.shape for value in inputs)
            if right is not None and len(right) == 2:
                return True
            batch = list(right or [ir.SymbolicDim(None)] * 3)[:-2]
            return ir.SymbolicDim(None) not in batch and batch == list(left or ())[:-2]
        case name if name in _ARITHMETIC:  # for other types, the CPU may stand in
            dtype = inputs[-1].dtype
            return dtype is not None and (dtype.is_floating_point() or dtype in (INT32, INT64))
    return node.op_type in ONLY_LAUNCH
