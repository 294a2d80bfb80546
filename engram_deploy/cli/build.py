from typing import Annotated

import typer

from engram_deploy.cli.shared import (
    BundleArgument,
    DeviceOption,
    JsonOption,
    megabytes,
    say,
    say_json,
)
from engram_deploy.options import Library


def build(
    bundle: BundleArgument,
    max_batch: Annotated[
        int, typer.Option(help="Build the engine for batches of up to this many sequences.")
    ] = 8,
    max_chunk: Annotated[
        int | None,
        typer.Option(
            help="Build the engine for up to this many tokens of each sequence in one step. A "
            "decoder takes longer prompts in chunks.",
            show_default="256; 2048 for a model that cannot decode",
        ),
    ] = None,
    library: Annotated[
        Library | None,
        typer.Option(
            help="Build the engine with this library.",
            show_default="tensorrt if installed, else tensorrt-rtx",
        ),
    ] = None,
    turing: Annotated[
        bool | None,
        typer.Option(
            "--turing/--no-turing",
            help="Build for Turing (RTX 20) GPUs instead of later ones. This applies only to "
            "tensorrt-rtx.",
            show_default="on if this machine has a Turing GPU",
        ),
    ] = None,
    device: DeviceOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Build a TensorRT engine, and store it in the bundle."""
    from engram_deploy.exporters.engines.build import build_engine

    built = build_engine(
        bundle,
        max_batch=max_batch,
        max_chunk=max_chunk,
        library=library,
        device=device,
        turing=turing,
    )
    if as_json:
        say_json(built)
        return
    record = built.record
    say(f"Wrote {built.path}: {megabytes(record.file.size)}, {record}.")
    kernels = f" A step has {len(built.kernels)} kernels." if built.kernels else ""
    memory = megabytes(built.peak_memory_bytes)
    say(f"It took {built.seconds:.0f} s and {memory} of memory.{kernels}")
    state = "has passed its self-check" if built.self_checked else "has not been run"
    say(f"The engine {state}. Check it fully on the GPU with `verify --backend tensorrt`.")
