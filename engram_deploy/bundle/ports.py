"""A graph's inputs and outputs, other than its state. docs/bundle.md describes them."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Literal

from pydantic import NonNegativeInt

from engram_deploy.errors import InputError
from engram_deploy.models.spec import DecoderSpec, Frozen

INPUT_IDS = "input_ids"
RECENT_IDS = "recent_ids"
TABLE_ROWS = "table_rows"
PAST_LENGTHS = "past_lengths"
LOGIT_POSITIONS = "logit_positions"
CACHE_WINDOW = "cache_window"
OUTPUT_POSITIONS = "output_positions"
ROW_LENGTHS = "row_lengths"
UNMASKED = "unmasked"
LOGITS = "logits"
HIDDEN = "last_hidden_state"
HASH_ROWS = "hash_rows"
TOP_LOGITS, TOP_INDICES, TOP_SUMS = "top_logits", "top_indices", "top_sums"

# A GPU graph deals the vocabulary into groups, by id modulo their number, and gives the largest
# logits of each. CUDA's fast TopK kernel takes up to 32, and users often ask for a top-k of 50.
TOP_GROUPS, TOP_COUNT = 4, 32
TOP_POSITIONS = 16  # enough for a step that checks guessed tokens
_SMALL_VOCABULARY = 1024  # copying this many logits costs less than choosing among them

ElementType = Literal["bool", "uint8", "int32", "int64", "float32"]


class Port(Frozen):
    name: str
    dtype: ElementType
    shape: tuple[NonNegativeInt | str, ...]  # a string is arithmetic on named sizes

    def sized(self, **sizes: int) -> tuple[int, ...]:
        return tuple(size_of(size, **sizes) for size in self.shape)


class Ports(Frozen):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def has(self, name: str) -> bool:
        return any(port.name == name for port in (*self.inputs, *self.outputs))


def port(name: str, dtype: ElementType, *shape: int | str) -> Port:
    return Port(name=name, dtype=dtype, shape=shape)


def decoder_ports(
    spec: DecoderSpec,
    *,
    host_tables: bool,
    window: bool = False,
    top_logits: bool = False,
    hidden: bool = False,
) -> Ports:
    """Export declares a graph's inputs from these, and records them for the runtimes."""
    inputs = [
        port(INPUT_IDS, "int64", "batch", "length"),
        port(PAST_LENGTHS, "int64", "batch"),
        port(LOGIT_POSITIONS, "int64", "batch", "wanted"),
    ]
    outputs = [port(LOGITS, "float32", "batch", "wanted", spec.vocab_size)]
    if engram := spec.engram:
        heads = len(engram.layers) * engram.heads
        if host_tables:
            inputs.append(port(TABLE_ROWS, "float32", "batch", "length", heads * engram.d_mem))
        else:
            outputs.append(port(HASH_ROWS, "int64", "batch", "length", heads))
            if engram.span > 1:
                inputs.append(port(RECENT_IDS, "int64", "batch", engram.span - 1))
    if hidden:
        outputs.append(port(HIDDEN, "float32", "batch", "wanted", spec.dim))
    if window:
        inputs.append(port(CACHE_WINDOW, "int32", "window"))
    if top_logits and spec.vocab_size > _SMALL_VOCABULARY:
        groups = "batch", f"Min(wanted, {TOP_POSITIONS})", TOP_GROUPS
        outputs += [
            port(TOP_LOGITS, "float32", *groups, TOP_COUNT),
            port(TOP_INDICES, "int64", *groups, TOP_COUNT),
            port(TOP_SUMS, "float32", *groups),
        ]
    return Ports(inputs=tuple(inputs), outputs=tuple(outputs))


_OPERATIONS: dict[object, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "Min": min,
    "Max": max,
}


def size_of(size: int | str, **sizes: int) -> int:
    """Works out a size such as `(length + 1) // 2`. Nothing in it is run as code."""
    try:
        return size if isinstance(size, int) else _value(_parsed(size), sizes)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
        raise InputError(f"Cannot work out the size {size!r:.60}.") from None


@lru_cache(256)
def _parsed(size: str) -> ast.expr:
    return ast.parse(size, mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, sizes)
        case ast.BinOp(left, operation, right):
            return _OPERATIONS[type(operation)](_value(left, sizes), _value(right, sizes))
        case ast.Call(ast.Name(name), arguments):
            return _OPERATIONS[name]([_value(argument, sizes) for argument in arguments])
    raise ValueError(node)
