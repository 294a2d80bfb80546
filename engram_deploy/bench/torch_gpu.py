"""The GPU baselines: the PyTorch model with a static cache, eager and under a CUDA graph."""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from engram_deploy.bench.eager import last_logits
from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.errors import BackendError
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.engram import NgramHash
from engram_deploy.models.past import Past
from engram_deploy.options import Precision
from engram_deploy.plugins.kernel import HashKernel
from engram_deploy.runtimes.backends.device import open_device

_WARM_UP_STEPS = 3


class StaticPast(Past):
    """Buffers of a fixed size, and a length that lives on the device, as a CUDA graph needs."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.length = torch.zeros((), dtype=torch.int64, device=device)
        self._slots = torch.arange(capacity, device=device)
        self._buffers: dict[str, Tensor] = {}

    def positions(self, ids: Tensor) -> Tensor:
        """Called once at the start of each step, so it also prepares the step's mask."""
        self._positions = super().positions(ids) + self.length
        self._visible = self._slots <= self._positions[:, None]
        self._mask: Tensor | None = None  # made by the first layer, which knows the heads and type
        return self._positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shape = (*k.shape[:2], len(self._slots), k.shape[3])
        keys = self._buffer(f"keys.{layer}", k, shape, 0).index_copy_(2, self._positions, k)
        values = self._buffer(f"values.{layer}", v, shape, 0).index_copy_(2, self._positions, v)
        # With a mask, `enable_gqa` leaves PyTorch only its unfused kernel. So the heads that share
        # keys are stacked, as if they were more tokens of one head.
        stacked = q.reshape(*k.shape[:2], -1, q.shape[3])
        if self._mask is None:
            hidden = ~self._visible.repeat(q.shape[1] // k.shape[1], 1)
            self._mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -math.inf)
        return F.scaled_dot_product_attention(stacked, keys, values, self._mask).reshape(q.shape)

    def prepend(self, name: str, new: Tensor, count: int, fill: int) -> Tensor:
        shape = (len(new), count + len(self._slots), *new.shape[2:])
        buffer = self._buffer(name, new, shape, fill).index_copy_(1, self._positions + count, new)
        return buffer.index_select(
            1, self.length + torch.arange(count + new.shape[1], device=new.device)
        )

    def _buffer(self, name: str, like: Tensor, shape: tuple[int, ...], fill: int) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = like.new_full(shape, fill)
        return self._buffers[name]


class KernelHash(nn.Module):
    """The reference hash in one launch, so that the baseline does not lose on launches alone."""

    def __init__(self, original: NgramHash, kernel: HashKernel) -> None:
        super().__init__()
        self._original, self._kernel = original, kernel
        primes = original.primes
        self._constants = [original.multipliers.T.contiguous(), primes, torch.zeros_like(primes)]

    def forward(self, ids: Tensor, past: Past) -> Tensor:
        heads = len(self._original.primes)
        window = self._original.window(ids, past).contiguous()
        rows = ids.new_empty(*ids.shape, heads)
        inputs = [tensor.data_ptr() for tensor in (window, *self._constants)]
        stream = torch.cuda.current_stream(ids.device).cuda_stream
        self._kernel.launch(
            inputs, [*ids.shape, self._original.span, heads], rows.data_ptr(), stream
        )
        return rows


class StaticBenchmark:
    """Eager PyTorch with a static cache, on whichever device the model is."""

    def __init__(self, model: Transformer) -> None:
        self._model, self._device = model, model.token_emb.weight.device
        self._shape = (0, 0)

    @torch.inference_mode()
    def start(self, rows: int, length: int) -> None:
        if self._shape != (rows, length):
            self._shape, self._past = (rows, length), StaticPast(length, self._device)
            self._prepare(rows)
        self._past.length.zero_()

    @torch.inference_mode()
    def feed(self, ids: np.ndarray) -> np.ndarray:
        return self._step(torch.from_numpy(ids).to(self._device)).cpu().numpy()

    def _prepare(self, rows: int) -> None:
        pass

    def _step(self, ids: Tensor) -> Tensor:
        logits = last_logits(self._model, ids, self._past).float()
        self._past.length += ids.shape[1]
        return logits


class GraphBenchmark(StaticBenchmark):
    """The same, with the hash kernel, and with each decode step replayed as a CUDA graph."""

    def _prepare(self, rows: int) -> None:
        self._ids = torch.zeros(rows, 1, dtype=torch.int64, device=self._device)
        with torch.cuda.device(self._device):
            self._replay = CapturedStep(lambda: self._step(self._ids), self._past.length.zero_)

    @torch.inference_mode()
    def feed(self, ids: np.ndarray) -> np.ndarray:
        if ids.shape[1] > 1:
            return super().feed(ids)
        self._ids.copy_(torch.from_numpy(ids))
        return self._replay().cpu().numpy()


class CapturedStep:
    """A step that is replayed as a CUDA graph. Its result is always the same tensor."""

    def __init__(
        self, step: Callable[[], Tensor], reset: Callable[[], object] = lambda: None
    ) -> None:
        """The step must first run a few times, each of which `reset` undoes."""
        self._step = step  # it keeps alive the tensors whose addresses the graph holds
        self._graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_STEPS):
                step()
                reset()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(self._graph, stream=side):
            self._result = step()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result


def gpu_baselines(
    model: Transformer, precision: Precision, index: int
) -> dict[str, StaticBenchmark]:
    if not torch.cuda.is_available():
        raise BackendError("The GPU baselines need a CUDA build of PyTorch; this one has none.")
    device, kernel = torch.device("cuda", index), HashKernel(open_device(index))
    eager = copy.deepcopy(model).to(device, getattr(torch, DTYPES[precision].name))
    eager.frequencies = eager.frequencies.to(device)
    graphed = copy.deepcopy(eager, {id(weight): weight for weight in eager.parameters()})
    for engram in graphed.engrams.values():
        assert isinstance(engram.hash, NgramHash)
        engram.hash = KernelHash(engram.hash, kernel)
    return {"PyTorch eager": StaticBenchmark(eager), "PyTorch CUDA graph": GraphBenchmark(graphed)}
