"""Writing a trace's other forms of matrix product as MatMul, which later steps look for."""

import onnx_ir as ir

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import operands


def write_out_gemms(graph: Graph) -> None:
    """A dense layer on one vector for each row becomes a MatMul, like those on tokens."""
    for node in [node for node in graph.main if node.op_type == "Gemm"]:
        x, weight, *bias = operands(node)
        settings = node.attributes
        factors = settings.get_float("alpha", 1), settings.get_float("beta", 1)
        if factors == (1, 1) and not settings.get_int("transA", 0):
            with graph.replacing(node) as result:
                if settings.get_int("transB", 0):
                    weight = graph.op.Transpose(weight, perm=[1, 0])
                product = graph.op.MatMul(x, weight)
                result.append(graph.op.Add(product, *bias) if bias else product)


def write_out_einsums(graph: Graph) -> None:
    """Those of attention: one letter is summed over, and each side has one letter of its own."""
    for node in [node for node in graph.main if node.op_type == "Einsum"]:
        equation = node.attributes.get_string("equation", "").replace(" ", "")
        if len(terms := equation.replace("->", ",").split(",")) != 3 or "->" not in equation:
            continue
        if any(len(set(term)) < len(term) for term in terms):
            continue
        left, right, result = terms
        shared = "".join(letter for letter in result if letter in left and letter in right)
        row, column = ("".join(set(term) & set(result) - set(shared)) for term in (left, right))
        summed = "".join(set(left) - set(result))
        if len(row) == len(column) == len(summed) == 1 and set(right) - set(result) == {summed}:
            with graph.replacing(node) as results:
                first = _reordered(graph, operands(node)[0], left, shared + row + summed)
                second = _reordered(graph, operands(node)[1], right, shared + summed + column)
                product = graph.op.MatMul(first, second)
                results.append(_reordered(graph, product, shared + row + column, result))


def _reordered(graph: Graph, x: ir.Value, have: str, want: str) -> ir.Value:
    return x if have == want else graph.op.Transpose(x, perm=list(map(have.index, want)))
