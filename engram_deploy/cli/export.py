from pathlib import Path
from typing import Annotated

import typer

from engram_deploy.cli.shared import (
    AdapterOption,
    ConfigOption,
    JsonOption,
    megabytes,
    say,
    say_json,
)
from engram_deploy.options import HashKind, Precision, Target


def export(
    source: Annotated[str, typer.Argument(help="A folder, a weights file or a Hugging Face id.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")
    ],
    config: ConfigOption = None,
    adapter: AdapterOption = None,
    target: Annotated[Target, typer.Option(help="The runtime to write for.")] = "onnxruntime",
    precision: Annotated[
        Precision, typer.Option(help="Of weights and attention. Norms and the gate stay fp32.")
    ] = "fp32",
    hash: Annotated[
        HashKind | None, typer.Option(help="Hash in a TensorRT plugin, which has no size limits.")
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(
            help="The context, in tokens.",
            show_default="the model's own; at most 8192 for TensorRT",
        ),
    ] = None,
    verify: Annotated[bool, typer.Option(help="Compare with PyTorch before writing.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint as an ONNX bundle, and verify it."""
    from engram_deploy import pipeline

    bundle = pipeline.export(
        source,
        output,
        config=config,
        adapter=adapter,
        target=target,
        precision=precision,
        hash=hash,
        max_length=max_length,
        verify=verify,
    )
    options, verification = bundle.manifest.options, bundle.manifest.verification
    if as_json:
        summary = bundle.manifest.model_dump(include={"options", "verification"})
        say_json({"bundle": str(bundle.path), "size": bundle.size} | summary)
        return
    say(
        f"Wrote {output}: {megabytes(bundle.size)}, {options.precision} for {options.target}, "
        f"a context of {options.max_length:,} tokens."
    )
    say(str(verification))
