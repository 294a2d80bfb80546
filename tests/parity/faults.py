"""The faults that verification must catch. Each takes a bundle and damages it."""

import numpy as np
import onnx_ir as ir

from tests.tampering import change_weight, editing_graph


def changed_multiplier(bundle):
    with editing_graph(bundle) as graph:
        product = next(n for n in graph if n.name.startswith("hash/Mul"))
        constant = product.inputs[1]
        values = constant.const_value.numpy().copy()
        values.flat[-1] += 2
        constant.const_value = ir.tensor(values, name=constant.name)


def dropped_conv_state(bundle):
    """Each call starts from zero frames, so only cached decoding goes wrong."""
    with editing_graph(bundle) as graph:
        write = next(n for n in graph if n.name.startswith("engrams.1/TensorScatter"))
        zeros = ir.node("Sub", [write.inputs[0], write.inputs[0]])
        graph.insert_before(write, zeros)
        write.replace_input_with(0, zeros.outputs[0])


def rope_offset(bundle):
    """Positions from 16 on are one too far, as when a cache miscounts."""
    for name in "rope.cos", "rope.sin":
        change_weight(bundle, name, lambda table: np.vstack([table[:16], table[17:], table[-1:]]))


def missing_output(bundle):
    with editing_graph(bundle) as graph:
        graph.outputs.remove(next(value for value in graph.outputs if value.name == "hash_rows"))


def nan_weight(bundle):
    change_weight(bundle, "norm.weight", lambda weight: weight * np.nan)


FAULTS = [changed_multiplier, dropped_conv_state, rope_offset, missing_output, nan_weight]
