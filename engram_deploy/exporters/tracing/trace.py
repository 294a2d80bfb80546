"""Tracing a user's module to ONNX, with a placeholder node for each call of an Engram layer."""

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args

import onnx_ir as ir
import torch
from onnxscript import optimizer
from onnxscript.rewriter import onnx_fusions
from torch import Tensor, nn

from engram_deploy.bundle.ports import ElementType, Port, size_of
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.checkpoints.preservation import preserve_state
from engram_deploy.errors import ExportError, InputError
from engram_deploy.exporters.tracing.example import Example
from engram_deploy.exporters.tracing.stack import with_room
from engram_deploy.exporters.tracing.translations import TRANSLATIONS, write_out_complex_axes
from engram_deploy.exporters.tracing.values import BATCH, LENGTH, PLACEHOLDER_DOMAIN

# From 23, torch writes the Attention operator, whose masks the runtimes restrict. Later versions
# only add types to the other operators, so the graph may be labelled with ours.
_TRACED_OPSET = 21
PREFIX = "module."  # of the parameters' names in the graph
TRACED_LENGTH = 19  # a prime, which no stride or block size in the module is likely to divide
_ROWS = 3  # an example size of 1 would be frozen into the graph


@dataclass(frozen=True)
class Trace:
    model: ir.Model
    outputs: tuple[Port, ...]
    shortest: int  # below this length, the module's own code may take another path
    longest: int | None  # set where the module's own code takes another path past this length

    @property
    def per_token(self) -> tuple[str, ...]:
        """The outputs that have one entry for each token."""
        return tuple(
            port.name
            for port in self.outputs
            if port.shape[:2] == (BATCH, LENGTH) and all(isinstance(n, int) for n in port.shape[2:])
        )


class _Flat(nn.Module):
    def __init__(self, example: Example) -> None:
        super().__init__()
        self.module, self._run = example.module, example.run
        self._names = list(example.tensors)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._run(dict(zip(self._names, tensors, strict=True))).values())


def trace(example: Example, layers: list[LiveLayer], length: int) -> Trace:
    """Patches the layers in place, since a copy's hooks would still call the original.

    The caller restores the module.
    """
    return with_room(_trace, example, layers, length)


def _trace(example: Example, layers: list[LiveLayer], length: int) -> Trace:
    inputs = example.resized(_ROWS, length)
    dynamic = torch.export.Dim.DYNAMIC
    axes = [dict.fromkeys(range(len(example.axes(name))), dynamic) for name in inputs]
    try:
        with preserve_state(example.module):  # or it might keep angles for just this length
            names = list(
                example.run(example.resized(_ROWS, min(length, max(example.length, TRACED_LENGTH))))
            )
        if shared := set(names) & set(inputs):
            raise ValueError(f"{min(shared)} names both an input and an output")
        for index, layer in enumerate(layers):
            layer.module.forward = _placeholder(layer.module, index)
        for part in example.module.modules():
            if isinstance(part, nn.TransformerEncoder):
                part.register_forward_pre_hook(_using_its_mask, with_kwargs=True)
        with _quietly():
            program = torch.export.export(
                _Flat(example), (list(inputs.values()),), dynamic_shapes=(axes,), strict=False
            )
            write_out_complex_axes(program)
            converted = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=names,
                opset_version=_TRACED_OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
            assert converted is not None
            _simplify(converted.model, example)
        # Only now has a tensor that is returned twice become two values.
        for value, name in zip(converted.model.graph.outputs, names, strict=True):
            value.name = name
    except Exception as error:
        cause = error.__cause__ or error
        reason = " ".join(str(cause).split())[:600]
        raise ExportError(
            "torch.export cannot trace the module with a free batch size and length: "
            f"{type(cause).__name__}: {reason}"
        ) from error
    return Trace(converted.model, *_shapes(program, names))


def _simplify(model: ir.Model, example: Example) -> None:
    """As the exporter would, but each matrix keeps its name, by which verification finds it."""
    symbols = {
        str(size): axis
        for value, name in zip(model.graph.inputs, example.tensors, strict=True)
        for size, axis in zip(value.shape or (), example.axes(name), strict=False)
    }
    values = [*model.graph.inputs, *(x for node in model.graph.all_nodes() for x in node.outputs)]
    for value in values:
        if value.shape is not None:
            value.shape = ir.Shape(
                [
                    size if isinstance(size, int) else _renamed(size.value, symbols)
                    for size in value.shape
                ]
            )
    # As inputs, they are neither folded nor merged with others that hold the same numbers.
    names = {PREFIX + name for name, weight in example.parameters().items() if weight.dim() == 2}
    matrices = [value for name, value in model.graph.initializers.items() if name in names]
    tensors = [value.const_value for value in matrices]
    for value in matrices:
        model.graph.initializers.pop(str(value.name))
        value.const_value = None
    model.graph.inputs.extend(matrices)
    optimizer.optimize_ir(model)
    onnx_fusions.fuse(model)
    for value, tensor in zip(matrices, tensors, strict=True):
        model.graph.inputs.remove(value)
        value.const_value = tensor
        model.graph.register_initializer(value)


def _renamed(size: str | None, symbols: dict[str, str]) -> str | None:
    return size and re.sub(r"\w+", lambda word: symbols.get(word[0], word[0]), size)


def element_type(name: str, tensor: Tensor) -> ElementType:
    dtype: Any = str(tensor.dtype).removeprefix("torch.")
    if dtype not in get_args(ElementType):
        raise ExportError(f"{name} is {dtype}; a bundle takes {', '.join(get_args(ElementType))}.")
    return dtype


def _placeholder(layer: nn.Module, index: int) -> Callable[..., Tensor]:
    signature = inspect.signature(layer.forward)

    def forward(*arguments: Any, **keywords: Any) -> Tensor:
        hidden, ids, *_ = signature.bind(*arguments, **keywords).arguments.values()
        return torch.onnx.ops.symbolic(
            f"{PLACEHOLDER_DOMAIN}::Engram",
            (hidden, ids.long()),
            {"index": index},
            dtype=hidden.dtype,
            shape=hidden.shape,
            version=1,
        )

    return forward


def _using_its_mask(
    encoder: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Unless it is told, PyTorch reads the mask to see if it is causal, which a trace cannot do."""
    call = inspect.signature(encoder.forward).bind(*arguments, **keywords)
    if "is_causal" in call.signature.parameters and call.arguments.get("is_causal") is None:
        call.arguments["is_causal"] = False
    return call.args, call.kwargs


def _shapes(
    program: torch.export.ExportedProgram, names: list[str]
) -> tuple[tuple[Port, ...], int, int | None]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    ids: Any = values[str(signature.user_inputs[0])]
    symbols = dict(zip(map(str, ids.shape), (BATCH, LENGTH), strict=True))
    outputs = []
    for name, node in zip(names, signature.user_outputs, strict=True):
        tensor: Any = values[str(node)]
        texts = [str(_renamed(str(size), symbols)) for size in tensor.shape]
        shape = tuple(int(text) if text.isdecimal() else text for text in texts)
        try:
            for size in shape:
                size_of(size, batch=2, length=2)
        except InputError:
            raise ExportError(
                f"The shape of the output {name} depends on the inputs' values. Wrap the module "
                "so that it does not return it."
            ) from None
        outputs.append(Port(name=name, dtype=element_type(name, tensor), shape=shape))
    lengths = program.range_constraints[ids.shape[1].node.expr]
    return (
        tuple(outputs),
        int(lengths.lower),
        int(lengths.upper) if lengths.upper < 1 << 31 else None,
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of torchvision's absence, its own deprecations and hooks' attributes."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
