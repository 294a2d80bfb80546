"""Following rows and tokens through any transposes and reshapes, against NumPy."""

import math
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from engram_deploy.exporters.caching.layouts import B, Layout, Reshaper, T
from engram_deploy.exporters.graph import INT64, Graph

FEATURES = 2, 3, 4


def merged(shape, cuts):
    return tuple(math.prod(shape[a:b]) for a, b in pairwise([0, *sorted(cuts), len(shape)]))


@given(st.permutations(range(5)), st.sets(st.integers(1, 4)), st.integers(1, 3), st.integers(1, 5))
def test_tokens_come_first_and_go_back(order, cuts, rows, length):
    plain = np.arange(rows * length * math.prod(FEATURES)).reshape(rows, length, *FEATURES)
    moved = plain.transpose(order)
    layout = Layout.leading(*FEATURES)
    layout = layout.kept_in(tuple(layout.shape[axis] for axis in order))
    layout = layout.reshaped(merged(layout.shape, cuts))
    x, graph = moved.reshape(merged(moved.shape, cuts)), Graph()
    graph.input("ids", INT64, ["batch", "length"])
    reshaper = Reshaper(graph)
    first = reshaper.tokens_first(graph.input("x", INT64, x.shape), layout)
    graph.main.outputs.extend(map(graph.op.Identity, [first, reshaper.laid_out(first, layout)]))
    feed = {"ids": plain[..., 0, 0, 0], "x": x}
    found, back = ReferenceEvaluator(ir.to_proto(graph.finish())).run(None, feed)
    expected = plain.transpose(0, 1, *(axis for axis in order if axis > 1))
    np.testing.assert_array_equal(found, expected.reshape(rows, length, -1))
    np.testing.assert_array_equal(back, x)


def test_a_reshape_that_deals_tokens_out_has_no_layout():
    layout = Layout.leading(4, 8)
    assert layout.reshaped((B * T, 32)) and layout.reshaped((B, T * 4, 8))
    assert not any(map(layout.reshaped, [(B, 4, T, 8), (T, B, 32), (B, 32, T)]))
