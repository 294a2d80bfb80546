"""Holding a live Engram layer to our reference, before our lowering takes its place."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.checkpoints.live_layers import LiveLayer, layer_modules, read_layer
from engram_deploy.checkpoints.widening import in_fp32
from engram_deploy.errors import OutOfMemoryError, ParityError, reporting_memory
from engram_deploy.models.spec import ModelSpec
from engram_deploy.parity.tolerances import EXACT, TYPICAL_SHARE

_ROWS, _LENGTH = 16, 256
_Call = inspect.BoundArguments


def check_layers(
    layers: Sequence[LiveLayer], vocab_size: int, context: int, run: Callable[[], object]
) -> None:
    """Call it inside `in_fp32`. `run` runs the module, to show how it calls each layer."""
    if not layers:
        return
    calls: dict[str, _Call] = {}
    with ExitStack() as undo:
        for layer in layers:
            undo.callback(setattr, layer.module, "forward", layer.module.forward)
            layer.module.forward = _recording(layer, calls)
        run()
    for layer in layers:
        if layer.name in calls:  # or else its class's code was called, and is traced as it is
            _check(layer, calls[layer.name], vocab_size, context)


def check_module(module: nn.Module, spec: ModelSpec) -> None:
    """For a live module whose graph is written from its config."""
    for name, child in layer_modules(module):
        with in_fp32(child):
            layer, signature = read_layer(name, child, 0), inspect.signature(child.forward)
            inputs = torch.zeros(1, 1, layer.dim), torch.zeros(1, 1, dtype=torch.long)
            _check(
                layer,
                signature.bind_partial(*inputs[: len(signature.parameters)]),
                spec.vocab_size,
                spec.max_seq_len,
            )


def _check(layer: LiveLayer, call: _Call, vocab_size: int, context: int) -> None:
    reference = layer.reference()
    for trial in _trials(layer, call, vocab_size, context):
        hidden, ids, *_ = trial.arguments.values()
        if problem := _difference(layer, trial, reference(hidden, ids)):
            raise _changed(layer, f"on random input {problem}")


def _changed(layer: LiveLayer, problem: str) -> ParityError:
    return ParityError(
        f"Parity FAILED: {layer.name} holds the parts of an Engram layer, but {problem}. Only the "
        "original layer can be exported."
    )


def _recording(layer: LiveLayer, calls: dict[str, _Call]) -> Callable[..., Any]:
    forward = layer.module.forward

    def record(*arguments: Any, **keywords: Any) -> Any:
        calls[layer.name] = inspect.signature(forward).bind(*arguments, **keywords)
        return forward(*arguments, **keywords)

    return record


def _trials(layer: LiveLayer, call: _Call, vocab_size: int, context: int) -> Iterator[_Call]:
    """The module's own call, with random input and then with its further tensors changed."""
    names, spec = list(call.arguments), layer.spec
    shapes = [getattr(call.arguments[name], "shape", None) for name in names[:2]]
    width = (spec.branches, layer.dim) if spec.streams else (layer.dim,)
    if len(shapes) < 2 or None in shapes or shapes[0] != (*(shapes[1] or ()), *width):
        shape = ", ".join(map(str, ("B", "T", *width)))
        raise _changed(layer, f"its first two arguments are not hidden states, [{shape}], and ids")
    others = {n: x for n, x in list(call.arguments.items())[2:] if isinstance(x, Tensor)}
    size = tuple(shapes[1] or ()) if others else (_ROWS, min(_LENGTH, context))
    generator = torch.Generator().manual_seed(0)
    # Rows of very different sizes show a changed epsilon, or a clamp.
    scales = torch.logspace(2, -4, size[0]).view(-1, 1, *[1] * len(width))
    call.arguments[names[0]] = scales * torch.randn(*size, *width, generator=generator)
    call.arguments[names[1]] = _ids(size, min(vocab_size, len(spec.id_map or ()) or vocab_size))
    yield call
    for name, tensor in others.items():  # the lowering ignores these, so the layer must
        call.arguments[name] = (tensor == 0).to(tensor.dtype)
        yield call
        call.arguments[name] = tensor


def _ids(size: tuple[int, ...], vocab_size: int) -> Tensor:
    """Half are from the two ends of the vocabulary, where the special tokens are."""
    generator, count = torch.Generator().manual_seed(0), size[0] * size[1]
    ids = torch.randint(vocab_size, (count,), generator=generator)
    ids[: count // 2] = (torch.arange(count // 2) - count // 4) % vocab_size
    return ids[torch.randperm(count, generator=generator)].view(size)


def _difference(layer: LiveLayer, call: _Call, expected: Tensor) -> str | None:
    try:
        with reporting_memory():
            actual = layer.module.forward(*call.args, **call.kwargs)
    except OutOfMemoryError:
        raise
    except Exception as error:
        return f"it fails with {type(error).__name__}: {error}"
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return "it returns something else than one tensor in the shape of its input"
    size = float(expected.square().mean().sqrt())
    errors = (actual - expected).abs().flatten(2).amax(2).nan_to_num(torch.inf, torch.inf)
    typical, worst = float(errors.quantile(TYPICAL_SHARE)), float(errors.max())
    # The gate's temperature magnifies the rounding error of its score.
    allowed = size / min(layer.spec.gate_temp, 1)
    if typical <= EXACT.typical * allowed and worst <= EXACT.worst * allowed:
        return None
    return f"its output differs by up to {worst:.2g} from the original's, whose size is {size:.2g}"
