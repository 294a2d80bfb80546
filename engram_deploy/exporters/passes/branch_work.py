"""Doing the work that only some branches need only when those are taken.

A lowering writes what its layers share outside their Ifs, where every step would run it.
"""

from collections.abc import Iterator

import onnx_ir as ir

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.passes.host_values import repeat_in_branches, varying_values

_CONDITION = "condition"  # in an If's `meta`: its input, before each branch got a copy of that
_Side = tuple[ir.Value, bool]  # a condition, and whether it holds
_NAMES = {True: "then_branch", False: "else_branch"}


def defer_to_branches(graph: Graph) -> None:
    for node in graph.main.all_nodes():
        if node.op_type == "If":
            node.meta[_CONDITION] = node.inputs[0]
    # No value of the host's may leave a branch, since it would be taken to the device.
    repeat_in_branches(graph)
    graph.tidy()
    _defer(graph, graph.main)


def _defer(graph: Graph, scope: ir.Graph) -> None:
    ifs = [node for node in scope if _CONDITION in node.meta]
    for condition in dict.fromkeys(node.meta[_CONDITION] for node in reversed(ifs)):
        for holds in _NAMES:
            _defer_side(graph, scope, (condition, holds))
    for node in [node for node in ifs if node.graph is scope]:
        for name in _NAMES.values():
            _defer(graph, node.attributes[name].as_graph())


def _defer_side(graph: Graph, scope: ir.Graph, side: _Side) -> None:
    """Moves the nodes into the one branch that reads them, or else into an If of their own."""
    ifs = [node for node in scope.all_nodes() if node.meta.get(_CONDITION) is side[0]]
    branches = [node.attributes[_NAMES[side[1]]].as_graph() for node in ifs]
    readers = {node for branch in branches for node in branch.all_nodes()}
    # What follows from such an If cannot be done before it, and constants are folded at load.
    late, varying = set(ifs), varying_values(graph)
    for node in scope:
        if any(x in late or not late.isdisjoint(x.predecessors()) for x in _with_inner(node)):
            late.add(node)
    moved: list[ir.Node] = []
    for node in reversed(scope):
        is_free = node not in late and not any(x.is_graph_output() for x in node.outputs)
        if is_free and node.outputs[0] in varying and readers.issuperset(node.successors()):
            moved.insert(0, node)
            readers.update(_with_inner(node))
    if not moved:
        return
    scope.remove(moved)
    if len(ifs) == 1:
        branches[0].extend(moved)
        _drop_last_copies(branches[0])
    else:
        _guard(graph, scope, moved, side)
    graph.main.sort()


def _guard(graph: Graph, scope: ir.Graph, nodes: list[ir.Node], side: _Side) -> None:
    """On the other side, empty tensors stand for the nodes' results."""
    inner = {x for node in nodes for x in _with_inner(node)}
    uses = {
        value: outside
        for node in nodes
        for value in node.outputs
        if (outside := [use for use in value.uses() if use.node not in inner])
    }

    def lower(holds: bool) -> list[ir.Value]:
        if holds == side[1]:
            return list(uses)
        empty = graph.op.Slice(graph.main.inputs[0], [0], [0])  # a constant would be uploaded
        return [graph.op.Cast(empty, to=value.dtype) for value in uses]

    with graph.inside(scope):
        results = graph.choose(side[0], lower)
    guard = results[0].producer()
    assert guard is not None
    guard.attributes[_NAMES[side[1]]].as_graph().extend(nodes)
    for result, outside in zip(results, uses.values(), strict=True):
        for node, slot in outside:
            node.replace_input_with(slot, result)


def _drop_last_copies(branch: ir.Graph) -> None:
    """An Identity only gave the branch an output of its own, while the work was outside it."""
    for index, value in enumerate(branch.outputs):
        node = value.producer()
        source = node.inputs[0] if node and node.op_type == "Identity" else None
        if source and source.producer() and source.graph is branch and not source.is_graph_output():
            branch.outputs[index] = source


def _with_inner(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for name in _NAMES.values():
        if name in node.attributes:
            yield from node.attributes[name].as_graph().all_nodes()
