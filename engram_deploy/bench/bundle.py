"""One bundle's speed and memory, optionally beside its source in PyTorch."""

from typing import TYPE_CHECKING, Any

from engram_deploy.bench.timing import (
    BenchmarkRunner,
    BundleBenchmark,
    Speed,
    Workload,
    peak_memory,
    race,
    run_once,
)
from engram_deploy.errors import InputError
from engram_deploy.models.spec import Frozen, TracedSpec
from engram_deploy.runtimes import Model

if TYPE_CHECKING:
    from engram_deploy.checkpoints import Source

OURS, EAGER = "engram-deploy", "PyTorch eager"


class BenchResult(Frozen):
    backend: str
    threads: int | None
    workload: Workload
    peak_memory_bytes: int  # of the process, taken before any baseline is loaded
    speeds: dict[str, Speed]


def bench(
    model: Model,
    workload: Workload,
    rounds: int,
    threads: int | None,
    source: "Source | None" = None,
    device: int = 0,
    trust_remote_code: bool = False,
    **source_options: Any,
) -> BenchResult:
    """`source_options` are those of `read_checkpoint`."""
    model.check_causal()
    if (length := workload.prompt_tokens + workload.new_tokens) > model.max_length:
        raise InputError(
            f"The benchmark needs {length:,} tokens, but the context holds {model.max_length:,}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    runners: dict[str, BenchmarkRunner] = {OURS: BundleBenchmark(model)}
    runners[OURS].start(workload.rows, length)  # refuses an oversized batch before ids are drawn
    run_once(runners[OURS], workload.ids(model.vocab_size), workload.prompt_tokens)
    memory = peak_memory()
    if source is not None and isinstance(model.spec, TracedSpec):
        from engram_deploy.bench.live import live_baseline
        from engram_deploy.checkpoints.decoders import read_decoder

        if source_options.pop("config", None) is not None:
            raise InputError("This bundle was traced, so --config does not apply to it.")
        live = read_decoder(source, trust_remote_code=trust_remote_code, **source_options)
        runners |= live_baseline(model, live, threads, device)
    elif source is not None:
        from engram_deploy.bench.eager import EagerBenchmark
        from engram_deploy.bench.torch_gpu import gpu_baselines
        from engram_deploy.checkpoints import read_checkpoint

        checkpoint = read_checkpoint(source, max_length=model.max_length, **source_options)
        if checkpoint.spec != model.spec:
            raise InputError("The source is not the model in this bundle: their configs differ.")
        if model.backend == "cpu":
            runners[EAGER] = EagerBenchmark(checkpoint.reference(), threads)
        else:
            precision = model.bundle.manifest.options.precision
            runners |= gpu_baselines(checkpoint.reference(), precision, device)
    return BenchResult(
        backend=model.backend,
        threads=threads,
        workload=workload,
        peak_memory_bytes=memory,
        speeds=race(runners, workload, model.vocab_size, rounds),
    )
