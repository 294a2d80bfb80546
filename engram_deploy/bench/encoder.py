"""An encoder's speed and memory, optionally beside its source in PyTorch."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from engram_deploy.bench.bundle import EAGER, OURS
from engram_deploy.bench.timing import SETTLE_SECONDS, Rate, peak_memory
from engram_deploy.bundle.manifest import Encoder
from engram_deploy.errors import BackendError, InputError
from engram_deploy.models.spec import Frozen
from engram_deploy.progress import progress
from engram_deploy.runtimes import Model

if TYPE_CHECKING:
    from torch import nn

    from engram_deploy.checkpoints import Source

Forward = Callable[[np.ndarray], np.ndarray]  # from `[B, T]` ids to the first output, on the host


class ForwardSpeed(Frozen):
    forward: Rate
    difference: float  # from the first runner's output: shows that both did the same job


class EncoderBenchResult(Frozen):
    backend: str
    threads: int | None
    rows: int
    length: int
    peak_memory_bytes: int  # of the process, taken before any baseline is loaded
    speeds: dict[str, ForwardSpeed]


def bench_encoder(
    model: Model,
    rows: int,
    length: int,
    rounds: int,
    threads: int | None,
    source: "Source | None" = None,
    device: int = 0,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> EncoderBenchResult:
    encoder = model.bundle.manifest.model
    assert encoder.kind == "encoder"
    if length > model.max_length or rows > model.rows_at_once:
        raise InputError(
            f"The benchmark takes up to {model.rows_at_once} rows of {model.max_length:,} tokens. "
            "Lower --batch or --prompt-tokens."
        )
    name = encoder.outputs[0].name
    ids = np.random.default_rng(0).integers(model.vocab_size, size=(rows, length))
    runners: dict[str, Forward] = {OURS: lambda ids: model.outputs(ids, names=[name])[name]}
    runners[OURS](ids)
    memory = peak_memory()
    with ExitStack() as stack:
        if source is not None:
            from engram_deploy.checkpoints.preservation import preserve_state
            from engram_deploy.checkpoints.pretrained import read_encoder

            module = read_encoder(source, revision, trust_remote_code).module
            runners[EAGER] = _eager(module, encoder, model, threads, device)
            stack.enter_context(preserve_state(module))
        speeds = race_forward(runners, ids, rounds)
    return EncoderBenchResult(
        backend=model.backend,
        threads=threads,
        rows=rows,
        length=length,
        peak_memory_bytes=memory,
        speeds=speeds,
    )


def race_forward(
    runners: Mapping[str, Forward], ids: np.ndarray, rounds: int
) -> dict[str, ForwardSpeed]:
    """The runners take turns, so that they share the noise. The first round warms up."""
    rates: dict[str, list[float]] = {name: [] for name in runners}
    outputs = {}
    with progress("Timing", (rounds + 1) * len(runners)) as advance:
        for _ in range(rounds + 1):
            for name, forward in runners.items():
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                outputs[name] = forward(ids)
                rates[name].append(ids.size / (time.perf_counter() - start))
                advance(1)
    first = next(iter(outputs.values()))
    if any(values.shape != first.shape for values in outputs.values()):
        raise InputError("The source is not the model in this bundle: their outputs differ.")
    return {
        name: ForwardSpeed(
            forward=Rate.of(rates[name][1:]),
            difference=float(np.abs(values.astype(np.float64) - first).max()),
        )
        for name, values in outputs.items()
    }


def _eager(
    module: "nn.Module", encoder: Encoder, model: Model, threads: int | None, index: int
) -> Forward:
    """On the bundle's device and in its precision. Only the ids are given, as is fastest."""
    import torch

    from engram_deploy.checkpoints import torch_type
    from engram_deploy.checkpoints.live_calls import call

    if threads is not None:
        torch.set_num_threads(threads)
    device = torch.device("cpu") if model.backend == "cpu" else torch.device("cuda", index)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise BackendError("The GPU baseline needs a CUDA build of PyTorch; this one has none.")
        module.to(device, torch_type(model.bundle.manifest.options.precision))

    def forward(ids: np.ndarray) -> np.ndarray:
        inputs: dict[str, Any] = {encoder.inputs[0].name: torch.from_numpy(ids).to(device)}
        try:
            outputs = call(module, encoder.arguments | inputs, encoder.positional)
            return outputs[encoder.outputs[0].name].float().cpu().numpy()
        except Exception as error:
            raise InputError(f"The source fails on the benchmark's ids: {error}") from error

    return forward
