from pathlib import Path
from typing import Annotated

import typer

from engram_deploy.cli.shared import (
    AdapterOption,
    CheckLengthOption,
    ConfigOption,
    FastaOption,
    IdsOption,
    JsonOption,
    MaxKlOption,
    MinTop1Option,
    RevisionOption,
    TextOption,
    TrainedBaseOption,
    TrustOption,
    ids_or_file,
    megabytes,
    say,
    say_json,
)
from engram_deploy.options import HashKind, Precision, TablePlace, TableType, Target, WeightType


def export(
    source: Annotated[str, typer.Argument(help="A folder, a weights file or a Hugging Face id.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")
    ],
    config: ConfigOption = None,
    revision: RevisionOption = None,
    adapter: AdapterOption = None,
    trained_base: TrainedBaseOption = False,
    trust_remote_code: TrustOption = False,
    target: Annotated[Target, typer.Option(help="The runtime to write for.")] = "onnxruntime",
    precision: Annotated[
        Precision, typer.Option(help="Of weights and attention. Norms and the gate stay fp32.")
    ] = "fp32",
    weights: Annotated[
        WeightType | None, typer.Option(help="Quantise the dense layers. Lossy.")
    ] = None,
    tables: Annotated[TableType | None, typer.Option(help="Shrink Engram's tables. Lossy.")] = None,
    tables_on: Annotated[
        TablePlace, typer.Option(help="host keeps the tables in a mapped file, outside the graph.")
    ] = "device",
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
    text: TextOption = None,
    fasta: FastaOption = None,
    ids: IdsOption = None,
    max_kl: MaxKlOption = None,
    min_top1: MinTop1Option = None,
    check_length: CheckLengthOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a checkpoint as an ONNX bundle, and verify it."""
    from engram_deploy.exporters import pipeline

    bundle = pipeline.export(
        source,
        output,
        config=config,
        revision=revision,
        adapter=adapter,
        trained_base=trained_base,
        trust_remote_code=trust_remote_code,
        target=target,
        precision=precision,
        weights=weights,
        tables=tables,
        tables_on=tables_on,
        hash=hash,
        max_length=max_length,
        verify=verify,
        text=text,
        fasta=fasta,
        ids=ids_or_file(ids),
        max_kl=max_kl,
        min_top1=min_top1,
        check_length=check_length,
    )
    options, verification = bundle.manifest.options, bundle.manifest.verification
    if as_json:
        summary = bundle.manifest.model_dump(include={"options", "verification"})
        say_json({"bundle": str(bundle.path), "size": bundle.size} | summary)
        return
    extras = [
        f"{kind} {name}" for name in ("weights", "tables") if (kind := getattr(options, name))
    ]
    extras += ["tables on the host"] * (options.tables_on == "host")
    say(
        f"Wrote {output}: {megabytes(bundle.size)}, {options.precision} for {options.target}, "
        f"{''.join(f'{extra}, ' for extra in extras)}a context of {options.max_length:,} tokens."
    )
    say(str(verification))
