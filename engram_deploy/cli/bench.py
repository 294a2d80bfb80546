from typing import TYPE_CHECKING, Annotated

import typer

from engram_deploy.cli.shared import (
    AdapterOption,
    BackendOption,
    BundleArgument,
    ConfigOption,
    DeviceOption,
    JsonOption,
    RevisionOption,
    ThreadsOption,
    TrainedBaseOption,
    megabytes,
    say,
    say_json,
    say_table,
)

if TYPE_CHECKING:
    from engram_deploy.bench.timing import Speed

_TOKENS = typer.Option(min=1, show_default="128, or half the context")


def bench(
    bundle: BundleArgument,
    source: Annotated[
        str | None, typer.Option(help="Also time this checkpoint in PyTorch, with a correct cache.")
    ] = None,
    config: ConfigOption = None,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    trained_base: TrainedBaseOption = False,
    batch: Annotated[int, typer.Option(min=1, help="Rows decoded together.")] = 1,
    prompt_tokens: Annotated[int | None, _TOKENS] = None,
    new_tokens: Annotated[int | None, _TOKENS] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds, after one to warm up.")] = 3,
    backend: BackendOption = "auto",
    threads: ThreadsOption = None,
    device: DeviceOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Measure prefill speed, decode speed and peak memory."""
    from engram_deploy.bench.bundle import bench as measure
    from engram_deploy.bench.timing import Workload
    from engram_deploy.runtimes import load

    with load(bundle, backend, threads, device) as model:
        default = max(1, min(128, model.max_length // 2))
        workload = Workload(batch, prompt_tokens or default, new_tokens or default)
        result = measure(
            model,
            workload,
            rounds,
            threads,
            source,
            device,
            config=config,
            revision=revision,
            adapter=adapter,
            trained_base=trained_base,
        )
    if as_json:
        say_json(result)
        return
    say(
        f"Tokens a second on {result.backend}: median (range) of {rounds} rounds. Batch {batch}, "
        f"{workload.prompt_tokens} prompt and {workload.new_tokens} new tokens."
    )
    say_speeds(result.speeds)
    say(f"Peak memory: {megabytes(result.peak_memory_bytes)}, mapped weights included.")


def say_speeds(speeds: dict[str, "Speed"]) -> None:
    """The first entry is ours."""
    rows = [(name, str(speed.prefill), str(speed.decode)) for name, speed in speeds.items()]
    say_table([("", "prefill", "decode"), *rows])
    (_, ours), *others = speeds.items()
    for name, speed in others:
        say(
            f"Against {name}: decode {ours.decode.over(speed.decode).median:.1f} times, prefill "
            f"{ours.prefill.over(speed.prefill).median:.1f} times; last logits differ by "
            f"{speed.difference:.0e}."
        )
