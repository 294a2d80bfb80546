"""A user's example call: resizing it, and what eager runs of it reveal about the module."""

import bisect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pydantic import JsonValue, TypeAdapter, ValidationError
from torch import Tensor, nn

from engram_deploy.checkpoints.live_calls import backbone_name, call, named_example
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.checkpoints.widening import widened
from engram_deploy.errors import ExportError, listing

_DEFAULT_CONTEXT = 2048  # for a module that states none; longer ones take too long to try
_NEAR = 4


class Example:
    """Run it inside `in_fp32`, where a module of any type or device takes these inputs."""

    context_fields: tuple[str, ...] = ("max_position_embeddings", "max_seq_len")

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        self.module, self.hidden_from = module, backbone_name(module)
        given = inputs if isinstance(inputs, tuple) else (inputs,)
        self.positional = 0 if isinstance(inputs, Mapping) else len(given)
        named = named_example(module, inputs)
        self.tensors = {
            name: widened(v.detach()) for name, v in named.items() if isinstance(v, Tensor)
        }
        self.arguments = {name: v for name, v in named.items() if name not in self.tensors}
        for name, value in self.arguments.items():
            try:
                TypeAdapter(JsonValue).validate_python(value)
            except ValidationError:
                raise ExportError(
                    f"The example's {name} is a {type(value).__name__}. Give tensors, which become "
                    "inputs, and plain values, which are fixed in the graph."
                ) from None
        self.rows, self.length = next(iter(self.tensors.values())).shape

    def axes(self, name: str) -> tuple[str, ...]:
        """The leading axes that the input shares with the ids."""
        shape = self.tensors[name].shape
        if shape[:2] == (self.rows, self.length):
            return "batch", "length"
        return ("batch",) if shape[:1] == (self.rows,) else ()

    def resized(self, rows: int, length: int) -> dict[str, Tensor]:
        """The example, repeated or cut to this size."""
        inputs = {}
        for name, tensor in self.tensors.items():
            for axis, size in enumerate((rows, length)[: len(self.axes(name))]):
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
            inputs[name] = tensor
        return inputs

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return call(self.module, self.arguments | dict(tensors), self.positional, self.hidden_from)

    def parameters(self) -> dict[str, Tensor]:
        """A tied one has each of its names."""
        return dict(self.module.named_parameters(remove_duplicate=False))

    def check_layers_run(self, layers: list[LiveLayer]) -> None:
        """A layer whose hook was never registered leaves a model that works, and is wrong."""
        idle = {layer.module: layer.name for layer in layers}
        with ExitStack() as hooks:
            for layer in layers:  # on a part of it, in case its `forward` is called directly
                part = layer.module.get_submodule("value_proj")
                hook = part.register_forward_hook(lambda *_, m=layer.module: _drop(idle, m))
                hooks.callback(hook.remove)
            with failing_on_example():
                outputs = self.run(self.tensors)
        if not outputs:
            raise ExportError("The module returns no tensor.")
        if idle:
            raise ExportError(
                f"These Engram layers never ran on the example: {listing(idle.values())}. "
                "Check that they are called or hooked in, or remove them."
            )

    def default(self, name: str, length: int) -> int | None:
        """The constant, 1 or 0, that gives what the module gives without this input."""
        inputs = self.resized(2, length)
        given = inputs.pop(name)
        try:
            without = self.run(inputs)
            for constant in 1, 0:
                filled = self.run(inputs | {name: torch.full_like(given, constant)})
                pairs = zip(without.values(), filled.values(), strict=True)
                if all(torch.allclose(a, b, rtol=1e-5, atol=1e-5) for a, b in pairs):
                    return constant
        except Exception:  # it is required, or the constant is not valid for it
            return None
        return None

    def context(self) -> int:
        """The longest input that the module's config allows and that the module runs."""
        configs = (getattr(child, "config", None) for child in self.module.modules())
        fields = (getattr(c, n, None) for c in configs for n in self.context_fields)
        stated = next(filter(None, fields), None)
        length = stated if isinstance(stated, int) and stated > 0 else _DEFAULT_CONTEXT
        # Some models count only the positions that are not padding, so each probe repeats one id.
        ids = next(iter(self.tensors.values()))
        tokens: list[int | None] = [
            t for t in {int(ids.min()), int(ids.max())} if not self._fails(self.length, t)
        ]

        def fails(size: int) -> bool:
            return any(self._fails(size, token) for token in tokens or [None])

        if length > _DEFAULT_CONTEXT or not fails(length):
            return max(length, self.length)
        # The limit is most often just below the stated one.
        low = near if (near := length - _NEAR) > self.length and not fails(near) else self.length
        return bisect.bisect(range(length), False, lo=low, key=fails) - 1

    def _fails(self, length: int, token: int | None) -> bool:
        inputs, first = self.resized(1, length), next(iter(self.tensors))
        if token is not None:
            inputs[first] = torch.full_like(inputs[first], token)
        try:
            self.run(inputs)
        except Exception:
            return True
        return False


@contextmanager
def failing_on_example(inputs: str = "the example") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExportError(
            f"The module fails on {inputs}: {type(error).__name__}: {error}"
        ) from error


def _drop(idle: dict[nn.Module, str], layer: nn.Module) -> None:
    idle.pop(layer, None)
