"""One bundle's speed and memory, optionally beside its source in PyTorch."""

from typing import TYPE_CHECKING

from engram_deploy.errors import InputError
from engram_deploy.runtimes import Model
from engram_deploy.spec import Frozen
from engram_deploy.speed.timing import (
    BundleContender,
    Contender,
    Speed,
    Workload,
    peak_memory,
    race,
    run_once,
)

if TYPE_CHECKING:
    from engram_deploy.checkpoints import ConfigLike, Source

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
    config: "ConfigLike" = None,
    adapter: str | None = None,
    device: int = 0,
) -> BenchResult:
    model.check_causal()
    if (length := workload.prompt_tokens + workload.new_tokens) > model.max_length:
        raise InputError(
            f"The benchmark needs {length:,} tokens, but the context holds {model.max_length:,}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    contenders: dict[str, Contender] = {OURS: BundleContender(model)}
    contenders[OURS].start(workload.rows, length)  # refuses an oversized batch before ids are drawn
    run_once(contenders[OURS], workload.ids(model.vocab_size), workload.prompt_tokens)
    memory = peak_memory()
    if source is not None:
        from engram_deploy.checkpoints import read_checkpoint
        from engram_deploy.speed.eager import EagerContender
        from engram_deploy.speed.torch_gpu import gpu_baselines

        checkpoint = read_checkpoint(source, config, adapter)
        if checkpoint.spec != model.spec:
            raise InputError("The source is not the model in this bundle: their configs differ.")
        if model.backend == "cpu":
            contenders[EAGER] = EagerContender(checkpoint.reference(), threads)
        else:
            precision = model.bundle.manifest.options.precision
            contenders |= gpu_baselines(checkpoint.reference(), precision, device)
    return BenchResult(
        backend=model.backend,
        threads=threads,
        workload=workload,
        peak_memory_bytes=memory,
        speeds=race(contenders, workload, model.vocab_size, rounds),
    )
