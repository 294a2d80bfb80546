"""Reading a traced attention mask as a window and padding, without ever building it.

The reading follows the operators that make the mask, and so holds at every length and for every
input. Trying the mask on some inputs would miss one that opens up for a rare token.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.graph import FLOAT, Graph
from engram_deploy.exporters.tracing.values import (
    ELEMENTWISE,
    axes_of,
    hiding,
    made_by,
    operands,
    permutation,
    scalar,
    sizes,
    with_scalar,
)

HIDES = -1e4  # a score this far below the others has a weight of exactly 0
ABSORBS = -1e9  # a score that is added to this is lost, so a row of them attends evenly

_HOLD_POSITIONS = ir.DataType.INT64, ir.DataType.INT32, FLOAT
_MOVE_VALUES = {
    *("Reshape", "Unsqueeze", "Squeeze", "Transpose", "Expand", "Slice", "Gather", "GatherND"),
}

# What each axis of a value runs over in the scores: batch, head, query or key.
Roles = str
SCORE_ROLES = "bhqk"
# With x on the left: whether each comparison bounds x from above, and whether it is strict.
_COMPARISONS = {
    "Less": (True, True),
    "LessOrEqual": (True, False),
    "Greater": (False, True),
    "GreaterOrEqual": (False, False),
}


class UnknownMask(Exception):
    """The mask is more than a window and padding."""


@dataclass
class Mask:
    """A query sees the keys from `left` before it to `right` after it that are not padding."""

    left: float = math.inf
    right: float = math.inf
    key_biases: list[ir.Value] = field(default_factory=list)  # [B or 1, T]: added to the scores
    queries: list[ir.Value] = field(default_factory=list)  # [B or 1, T]: false sees nothing
    fills: list[float] = field(default_factory=list)  # what each step gives a hidden score
    sums: int = 0  # how often two masks were added up


class MaskReader:
    """Each method narrows `mask` by one more part, or raises UnknownMask."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._op, self.mask = graph, graph.op, Mask()

    def hide(self, value: ir.Value, shown: bool, fill: float, roles: Roles = SCORE_ROLES) -> None:
        """Scores become `fill` wherever the boolean `value` is not `shown`."""
        self.mask.fills.append(fill)
        self._require(value, _aligned(roles, value), shown, fill)

    def add(self, value: ir.Value, roles: Roles = SCORE_ROLES) -> None:
        """`value` is added to the scores."""
        value, roles = _beneath_views(value, _aligned(roles, value))
        if scalar(value) == 0:
            return
        if found := hiding(value.producer(), HIDES):
            self.hide(*found[:3], roles)
            self.add(found[3], roles)
        elif (bias := self._along(value, roles, "k")) is not None:
            self.mask.key_biases.append(bias)
            self.mask.fills.append(ABSORBS)
        elif node := made_by(value, "Add"):
            self.mask.sums += 1
            for term in operands(node):
                self.add(term, roles)
        elif (node := made_by(value, "Mul")) and (scaled := with_scalar(node)):
            if scaled[1] > HIDES or not _is_binary(scaled[0]):
                raise UnknownMask
            self.hide(scaled[0], False, scaled[1], roles)
        else:
            raise UnknownMask

    def _require(self, value: ir.Value, roles: Roles, shown: bool, fill: float) -> None:
        """A key is visible only where `value`, taken as a boolean, is `shown`."""
        value, roles = _beneath_views(value, roles)
        node = value.producer()
        kind, parts = (node.op_type, operands(node)) if node else (None, [])
        if (number := scalar(value)) is not None:
            if bool(number) != shown:
                raise UnknownMask
        elif kind in (("And", "Mul") if shown else ("Or",)) and all(map(_is_binary, parts)):
            for part in parts:
                self._require(part, _aligned(roles, part), shown, fill)
        elif (inner := _same_or_negated(value)) is not None:
            self._require(inner[0], _aligned(roles, inner[0]), shown == inner[1], fill)
        elif node and kind == "Trilu":
            self._triangle(node, roles, shown, fill)
        elif not (node and kind in _COMPARISONS and self._bound(node, roles, shown)):
            self._padding(value, roles, shown, fill)

    def _padding(self, value: ir.Value, roles: Roles, shown: bool, fill: float) -> None:
        for role in "kq":
            if (marks := self._along(value, roles, role)) is not None:
                marks = self._op.Cast(marks, to=ir.DataType.BOOL)
                marks = marks if shown else self._op.Not(marks)
                if role == "k":
                    self.mask.key_biases.append(self._op.Where(marks, 0.0, max(fill, ABSORBS)))
                else:
                    self.mask.queries.append(marks)
                return
        raise UnknownMask

    def _triangle(self, node: ir.Node, roles: Roles, shown: bool, fill: float) -> None:
        x, *rest = operands(node)
        diagonal = scalar(rest[0]) if rest else 0
        if diagonal is None or roles[-2:] != "qk" or not (shown or scalar(x)):
            raise UnknownMask
        if shown:
            self._require(x, roles, True, fill)
        upper = bool(node.attributes.get_int("upper", 1))
        sign = -1 if upper == shown else 1
        self._limit(np.array([-sign, sign, -sign * diagonal + (not shown)]))

    def _bound(self, node: ir.Node, roles: Roles, shown: bool) -> bool:
        """Reads a comparison of positions. False if it compares anything else."""
        above, strict = _COMPARISONS[node.op_type]
        small, large = operands(node)[:: 1 if above == shown else -1]
        margin = np.array([0, 0, strict == shown])  # positions are whole numbers
        try:
            limit = _linear(large, _aligned(roles, large))
            forms = list(_alternatives(small, _aligned(roles, small)))
        except UnknownMask:
            return False
        for form in forms:
            self._limit(form - limit + margin)
        return True

    def _limit(self, form: np.ndarray) -> None:
        """Visible only where `form` (a factor for the query, one for the key, a term) is <= 0."""
        query, key, term = form.tolist()
        if (query, key) == (1, -1):
            self.mask.left = min(self.mask.left, -term)
        elif (query, key) == (-1, 1):
            self.mask.right = min(self.mask.right, -term)
        elif max(query, key, term) > 0:  # or else it always holds
            raise UnknownMask

    def _along(self, value: ir.Value, roles: Roles, role: str) -> ir.Value | None:
        """`value` as `[B or 1, T]`, if of the tokens' roles it depends on `role` alone."""
        varying = [r for r, size in zip(roles, sizes(value), strict=False) if size != 1]
        if len(roles) == len(sizes(value)) and varying in ([role], ["b", role]):
            return self._graph.reshape(value, [-1], self._graph.size(value, roles.index(role)))
        inner, inner_roles = _beneath_views(value, roles)
        if inner is not value:
            return self._along(inner, inner_roles, role)
        if (node := made_by(value, *ELEMENTWISE)) is None:
            return None
        parts = [
            x if x is None or sizes(x) == () else self._along(x, _aligned(roles, x), role)
            for x in node.inputs
        ]
        if parts.count(None) > list(node.inputs).count(None):
            return None
        return getattr(self._op, node.op_type)(*parts, **node.attributes)


def is_uniform(value: ir.Value, filled: Collection[ir.Value]) -> bool:
    """Whether all its entries are equal, given that those of each input in `filled` are."""
    if value in filled or scalar(value) is not None:
        return True
    if node := made_by(value, *_MOVE_VALUES):
        return is_uniform(operands(node)[0], filled)
    node = made_by(value, *ELEMENTWISE)
    return node is not None and all(is_uniform(x, filled) for x in operands(node))


def _aligned(roles: Roles, value: ir.Value) -> Roles:
    """Broadcasting aligns the last axes."""
    if value.shape is None or len(value.shape) > len(roles):
        raise UnknownMask
    return roles[len(roles) - len(value.shape) :]


def _beneath_views(value: ir.Value, roles: Roles) -> tuple[ir.Value, Roles]:
    """Looks through the operators that only move or repeat values."""
    node = value.producer()
    if node is None or not node.inputs or (x := node.inputs[0]) is None or x.shape is None:
        return value, roles
    if node.op_type in ("Expand", "Identity"):
        return _beneath_views(x, _aligned(roles, x))
    if node.op_type == "Transpose":
        order = permutation(node)
        return _beneath_views(x, "".join(roles[order.index(axis)] for axis in range(len(order))))
    if node.op_type in ("Reshape", "Unsqueeze", "Squeeze"):
        kept = [(r, size) for r, size in zip(roles, sizes(value), strict=True) if size != 1]
        while True:  # a chain of them counts as one, if it only adds and drops axes of size 1
            shape = sizes(x)
            if None not in shape and [size for _, size in kept] == [s for s in shape if s != 1]:
                names = iter(r for r, _ in kept)
                return _beneath_views(x, "".join("-" if s == 1 else next(names) for s in shape))
            if not (earlier := made_by(x, "Reshape", "Unsqueeze", "Squeeze")):
                break
            x = operands(earlier)[0]
        if node.op_type == "Unsqueeze" and (added := axes_of(node, 1, len(roles))):
            remaining = "".join(r for axis, r in enumerate(roles) if axis not in added)
            return _beneath_views(operands(node)[0], remaining)
    return value, roles


def _is_binary(value: ir.Value) -> bool:
    """Whether it holds only zeros and ones."""
    if value.dtype == ir.DataType.BOOL or scalar(value) in (0, 1):
        return True
    if node := made_by(value, "Cast", "Trilu", "Expand", "Reshape", "Unsqueeze", "Transpose"):
        return _is_binary(operands(node)[0])
    if node := made_by(value, "Sub"):
        return scalar(node.inputs[0]) == 1 and _is_binary(operands(node)[1])
    node = made_by(value, "Mul")
    return node is not None and all(map(_is_binary, operands(node)))


def _same_or_negated(value: ir.Value) -> tuple[ir.Value, bool] | None:
    """An earlier value that is true just where this one is (True), or where it is not (False)."""
    if node := made_by(value, "Not"):
        return operands(node)[0], False
    if (node := made_by(value, "Equal")) and (pair := with_scalar(node)) and pair[1] == 0:
        return pair[0], False
    if node := made_by(value, "Cast"):
        x = operands(node)[0]
        return (x, True) if value.dtype == ir.DataType.BOOL or _is_binary(x) else None
    if (node := made_by(value, "Sub")) and _is_binary(value):
        return operands(node)[1], False
    return None


def _alternatives(value: ir.Value, roles: Roles) -> Iterator[np.ndarray]:
    """Linear forms of which `value` is the largest."""
    value, roles = _beneath_views(value, roles)
    if node := made_by(value, "Abs"):
        form = _linear(operands(node)[0], roles)
        yield from (form, -form)
    else:
        yield _linear(value, roles)


def _linear(value: ir.Value, roles: Roles) -> np.ndarray:
    """`value` as a factor for the query's position, one for the key's, and a whole number."""
    value, roles = _beneath_views(value, roles)
    if (number := scalar(value)) is not None and number.is_integer():
        return np.array([0, 0, number])
    if node := made_by(value, "Range"):
        start, _, step = map(scalar, node.inputs)
        is_axis = roles in ("q", "k") and isinstance(sizes(value)[0], str)
        if is_axis and step == 1 and start is not None and start.is_integer():
            return np.array([roles == "q", roles == "k", start])
    elif node := made_by(value, "Add", "Sub"):
        first, second = (_linear(x, _aligned(roles, x)) for x in operands(node))
        return first + second if node.op_type == "Add" else first - second
    elif (node := made_by(value, "Cast")) and value.dtype in _HOLD_POSITIONS:
        return _linear(operands(node)[0], roles)
    raise UnknownMask
