"""The baselines: each row in PyTorch, eager, or compiled and replayed as CUDA graphs.

The graphs are captured here. `mode="reduce-overhead"` would leave out, with only a warning, any
step that writes to a cache.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import scripts
from benchmarks.gpu_check.plan import TOP_P, Row, Subject
from engram_deploy.bench.eager import last_logits
from engram_deploy.bench.torch_gpu import CapturedStep, StaticPast
from engram_deploy.models.backbone import Transformer

_LENGTH_MULTIPLE = 32  # so that reads of 80 to 150 bases compile three shapes


class Baseline:
    def __init__(self, subject: Subject, module: Any, device: str, compiled: bool) -> None:
        self._subject, self._compiled, self._device = subject, compiled, torch.device(device)
        self.module = module.to(self._device)
        for weight in module.parameters():  # `half` would also round RoPE's frequencies
            weight.data = weight.data.half()
        if isinstance(module, Transformer):
            module.frequencies = module.frequencies.to(self._device)

    @torch.inference_mode()
    def prepare(self, row: Row, folder: Path) -> Callable[[], Any]:
        """A function that runs the row, from its files or prompts to results on the host."""
        if row.job == "generate":
            return self._generation(row)
        run = self._fixed_shapes() if self._compiled else self._as_it_comes
        multiple = _LENGTH_MULTIPLE if self._compiled and not row.length else 1

        def batches(step: scripts.Step, module: Any, rows: list[Tensor]) -> Tensor:
            tokens = self._subject.batch_tokens
            return scripts.batched(partial(run, step), module, rows, tokens, multiple)

        window = [row.length] if row.job == "variants" else []
        return partial(getattr(scripts, row.job), self.module, *row.files(folder), *window, batches)

    def _as_it_comes(self, step: scripts.Step, module: Any, ids: Tensor) -> Tensor:
        return step(module, self._upload(ids))

    def _fixed_shapes(self) -> Callable[[scripts.Step, Any, Tensor], Tensor]:
        """Each length has one graph, of a full batch."""

        @cache
        def graph(step: scripts.Step, length: int) -> tuple[Tensor, Callable[[], Tensor]]:
            shape = self._subject.batch_tokens // length, length
            batch = torch.ones(shape, dtype=torch.int64, device=self._device)
            step(self.module, batch[:1])  # transformers' first call takes an untraceable lock
            return batch, self._replayed(partial(self._compile(step), self.module, batch))

        def run(step: scripts.Step, module: Any, ids: Tensor) -> Tensor:
            batch, replay = graph(step, ids.shape[1])
            batch[: len(ids)] = self._upload(ids)
            return replay()[: len(ids)].clone()

        return run

    def _generation(self, row: Row) -> Callable[[], Tensor]:
        """Each token is chosen and fed back on the device, so the host waits only at the end."""
        module, device = self.module, self._device
        prompts = torch.tensor(row.prompts(module.spec.vocab_size))
        past = StaticPast(prompts.shape[1] + row.length, device)
        first, latest = prompts.to(device), prompts[:, :1].to(device, copy=True)
        choose = self._compile(_sample if row.sampled else _greedy)
        forward = self._compile(last_logits)

        def prefill() -> Tensor:
            past.length.zero_()
            latest.copy_(choose(last_logits(module, first, past)))
            past.length.add_(first.shape[1])
            return latest

        def step() -> Tensor:
            latest.copy_(choose(forward(module, latest, past)))
            past.length.add_(1)
            return latest

        prefill()  # it allocates the cache, which a graph must find in place
        start, advance = self._replayed(prefill), self._replayed(step)

        @torch.inference_mode()
        def generate() -> Tensor:
            first.copy_(prompts)
            tokens = [start().clone(), *(advance().clone() for _ in range(row.length - 1))]
            return torch.cat(tokens, 1).cpu()

        return generate

    def _compile(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        if not self._compiled:
            return function
        return torch.compile(function, fullgraph=True, dynamic=False)

    def _replayed(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return CapturedStep(step) if self._compiled and self._device.type == "cuda" else step

    def _upload(self, ids: Tensor) -> Tensor:
        """From pinned memory, so that the host prepares the next batch while this one runs."""
        staged = ids.pin_memory() if self._device.type == "cuda" else ids
        return staged.to(self._device, non_blocking=True)


def nucleus_floor(logits: Tensor, share: float) -> Tensor:  # [..., vocab] -> [..., 1]
    """The lowest logit among the fewest tokens that hold `share` of the probability."""
    ranked = logits.sort(descending=True).values
    chances = ranked.softmax(-1)
    return ranked.masked_fill(chances.cumsum(-1) - chances > share, torch.inf).amin(-1, True)


def _greedy(logits: Tensor) -> Tensor:
    return logits.argmax(1, keepdim=True)


def _sample(logits: Tensor) -> Tensor:
    """Gumbel noise draws the token, since `multinomial` may wait for the device."""
    logits = logits.float()
    noisy = logits - torch.empty_like(logits).exponential_().log()
    return _greedy(noisy.masked_fill(logits < nucleus_floor(logits, TOP_P), -torch.inf))
