"""A decoder's example call, reduced to the ids, and eager evidence that the module is causal."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from engram_deploy.bundle.manifest import DecoderCall
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.checkpoints.decoder_calls import every_logit, own_logits, without_cache
from engram_deploy.checkpoints.live_calls import call
from engram_deploy.errors import ExportError, listing
from engram_deploy.exporters.tracing.example import Example, failing_on_example
from engram_deploy.exporters.tracing.trace import element_type

_DIFFERENCE = 1e-3  # of the logits' size: far above rounding, even where Engram's gate is singular


class DecoderExample(Example):
    """Make it inside `in_fp32`."""

    context_fields = (*Example.context_fields, "block_size")

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        super().__init__(module, inputs)
        (name, ids), *others = self.tensors.items()
        masks = {
            other: element_type(other, tensor)
            for other, tensor in others
            if tensor.shape == ids.shape
            and (other == "attention_mask" or ("mask" in other and tensor.all()))
        }
        arguments = without_cache(module, self.arguments)
        given = self.resized(2, max(2, self.length))
        given |= {mask: torch.ones_like(given[mask]) for mask in masks}
        with failing_on_example():
            outputs = call(module, arguments | given, self.positional)
        output = _logits_name(outputs)
        self.call = DecoderCall(
            ids=name, masks=masks, arguments=arguments, positional=self.positional, output=output
        )
        self.tensors, ids = {name: ids.long()}, given[name].long()
        dropped = [other for other, _ in others if other not in masks]
        logits = self._without(dropped, ids, outputs[output]) if dropped else outputs[output]
        self.vocab_size = logits.shape[-1]
        last_only = logits.shape[:-1] in ((2,), (2, 1))
        self.call = self.call.model_copy(update={"last_only": last_only})
        with failing_on_example():
            shape = self.run({name: ids})[LOGITS].shape
        if shape != (*ids.shape, self.vocab_size):
            raise ExportError(
                f"For ids of the shape {list(ids.shape)}, the module's logits have the shape "
                f"{list(logits.shape)}. A decoder gives those of every position, or those of the "
                "last, which it takes as in `hidden[:, -1]`."
            )
        if (largest := int(ids.max())) >= self.vocab_size:
            raise ExportError(
                f"The example has the id {largest}, and the module has {self.vocab_size} logits. A "
                "decoder's bundle takes only the ids that it can predict."
            )

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {LOGITS: every_logit(self.module, self.call, tensors[self.call.ids])}

    def check_prefixes(self, length: int, shorter: Iterable[int]) -> None:
        """Python code may take another path at another length, which no one trace shows."""
        ids = torch.randint(
            self.vocab_size, (2, length), generator=torch.Generator().manual_seed(0)
        )
        with failing_on_example(f"{length:,} random ids or fewer"):
            whole = self.run({self.call.ids: ids})[LOGITS]
            counts = sorted({count for count in shorter if 0 < count < length})
            lasts = {
                n: _last(own_logits(self.module, self.call, ids[:, :n]), len(ids)) for n in counts
            }
        for count, last in reversed(lasts.items()):
            if _differ(last, whole[:, count - 1]):
                raise ExportError(
                    f"The module cannot decode with a cache: the logits of token {count:,} are not "
                    f"the same in a row of {count:,} as in one of {length:,}. Its code has a "
                    "branch or a scale that depends on the length."
                )

    def _without(self, dropped: list[str], ids: Tensor, before: Tensor) -> Tensor:
        """Targets and labels only add a loss. Other inputs may be needed."""
        problem = ExportError(
            f"A decoder's bundle takes ids alone, and the module needs {listing(dropped)} too. "
            "Wrap it in a module that makes what it needs from the ids."
        )
        try:
            logits = own_logits(self.module, self.call, ids)
        except Exception as error:
            raise problem from error
        if _differ(_last(logits, len(ids)), _last(before, len(ids))):
            raise problem
        return logits


def _logits_name(outputs: Mapping[str, Tensor]) -> str:
    """A loss may come before them."""
    for name in sorted(outputs, key=lambda name: name != LOGITS):
        if outputs[name].is_floating_point() and outputs[name].dim() > 1:
            return name
    raise ExportError("The module returns no logits.")


def _last(logits: Tensor, rows: int) -> Tensor:  # [B, vocab], also where B and T were merged
    return logits.reshape(rows, -1, logits.shape[-1])[:, -1]


def _differ(first: Tensor, second: Tensor) -> bool:
    """In every row of `[B, vocab]`, so that one token's rounding decides nothing."""
    errors = (first - second).nan_to_num(0).abs().amax(1)
    return bool(errors.min() > _DIFFERENCE * second[second.isfinite()].square().mean().sqrt())
