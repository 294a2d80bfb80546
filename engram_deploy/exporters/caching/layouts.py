"""Where the rows and the tokens lie in a traced tensor, and reshaping it at any length.

Shapes are worked out with a large prime for the batch size and another for the length. The axis
that holds either is then the one that its prime divides, even after axes have been merged.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Self

import onnx_ir as ir

from engram_deploy.bundle.ports import size_of
from engram_deploy.errors import InputError
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import sizes

B, T = 1_000_003, 1_000_033
Shape = tuple[int, ...]
_size_of = cache(size_of)


def shape_of(value: ir.Value, batch: int = B, length: int = T) -> Shape | None:
    """None unless each size is a fixed multiple of the batch size, the length, both or neither."""
    try:
        shapes = [
            tuple(
                _size_of("?" if size is None else size, batch=b, length=t) for size in sizes(value)
            )
            for b, t in ((batch, length), (B, T), (1, 1))
        ]
    except InputError:
        return None
    return shapes[0] if _for_one_token(shapes[1]) == shapes[2] else None


def _for_one_token(shape: Shape) -> Shape:
    return tuple(size and size // math.gcd(size, B * T) for size in shape)


def axes_with(prime: int, shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size and size % prime == 0]


def is_fixed(size: int) -> bool:
    return not axes_with(B, (size,)) and not axes_with(T, (size,))


@dataclass(frozen=True)
class Layout:
    """Of a tensor that has the same number of features for each token of each row."""

    shape: Shape
    strides: tuple[int, int]  # from one row to the next, and from one token, if it were flattened

    @classmethod
    def leading(cls, *features: int) -> Self:
        count = math.prod(features)
        return cls((B, T, *features), (T * count, count))

    @cached_property
    def axes(self) -> tuple[int, int]:
        return axes_with(B, self.shape)[0], axes_with(T, self.shape)[0]

    @cached_property
    def places(self) -> tuple[tuple[int, int], ...]:
        """For rows and for tokens: the size of their axis, and their stride within it."""
        pairs = zip(self.axes, self.strides, strict=True)
        return tuple((self.shape[a], s // math.prod(self.shape[a + 1 :])) for a, s in pairs)

    @property
    def features(self) -> int:
        return math.prod(self.shape) // (B * T)

    @property
    def one_token(self) -> Shape:
        """The shape for one row of one token."""
        return _for_one_token(self.shape)

    @property
    def is_leading(self) -> bool:
        return self.shape[:2] == (B, T)

    def reshaped(self, shape: Shape) -> Self | None:
        """None if that would spread the rows or the tokens over several axes."""
        for prime, stride in zip((B, T), self.strides, strict=True):
            if len(axes := axes_with(prime, shape)) != 1:
                return None
            inner, rest = divmod(stride, math.prod(shape[axes[0] + 1 :]))
            if rest or shape[axes[0]] % (inner * prime):
                return None
        return type(self)(shape, self.strides)

    def kept_in(self, shape: Shape) -> Self | None:
        """The layout of a result that keeps the axes of rows and tokens whole, in any place."""
        strides = []
        for prime, (size, inner) in zip((B, T), self.places, strict=True):
            if len(axes := axes_with(prime, shape)) != 1 or shape[axes[0]] != size:
                return None
            strides.append(inner * math.prod(shape[axes[0] + 1 :]))
        return type(self)(shape, (strides[0], strides[1]))

    def separated(self) -> tuple[Shape, list[int]]:
        """A shape with rows and tokens on axes of their own, and an order with those first."""
        (small, inner), (large, outer) = sorted(zip(self.strides, (B, T), strict=True))
        parts = (
            math.prod(self.shape) // (large * outer),
            outer,
            large // (small * inner),
            inner,
            small,
        )
        shape = tuple(size for size in parts if size > 1)
        first = [shape.index(B), shape.index(T)]
        return shape, first + [axis for axis in range(len(shape)) if axis not in first]


class Reshaper:
    """Its nodes take the number of tokens from their input, so they also suit picked tokens."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._ids = graph, graph.main.inputs[0]
        self.size = cache(self._size_once)

    def reshape(self, x: ir.Value, have: Shape, want: Shape) -> ir.Value:
        if have == want:
            return x
        free = [
            i for i, size in enumerate(want) if not is_fixed(size) and have[i : i + 1] != (size,)
        ]
        if len(free) < 2:
            target = [size if is_fixed(size) else -(i in free) for i, size in enumerate(want)]
            return self._graph.op.Reshape(x, target)
        return self._graph.reshape(
            x, *([-1] if size % T == 0 else self.size(size) for size in want)
        )

    def tokens_first(self, x: ir.Value, layout: Layout) -> ir.Value:
        """`x` as `[B, T, features]`."""
        shape, order = layout.separated()
        if order == sorted(order):
            shape = layout.shape
        else:
            x = self._graph.op.Transpose(self.reshape(x, layout.shape, shape), perm=order)
            shape = tuple(shape[axis] for axis in order)
        return self.reshape(x, shape, (B, T, layout.features))

    def laid_out(self, x: ir.Value, layout: Layout) -> ir.Value:
        """The inverse of `tokens_first`."""
        (shape, order), flat = layout.separated(), (B, T, layout.features)
        if order == sorted(order):
            return self.reshape(x, flat, layout.shape)
        x = self.reshape(x, flat, tuple(shape[axis] for axis in order))
        x = self._graph.op.Transpose(x, perm=[order.index(axis) for axis in range(len(order))])
        return self.reshape(x, shape, layout.shape)

    def _size_once(self, size: int) -> ir.Value:  # [1]
        """Worked out from the shape of the ids."""
        g, factors = self._graph, []
        for axis, prime in enumerate((B, T)):
            while size and size % prime == 0:
                size //= prime
                factors.append(g.size(self._ids, axis))
        if size != 1 or not factors:
            factors.append(g.constant([size]))
        return reduce(g.op.Mul, factors)
