"""Options and output that several commands have in common."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from engram_deploy.options import BackendName
from engram_deploy.progress import escape_controls

BundleArgument = Annotated[
    str, typer.Argument(metavar="BUNDLE", help="A folder made by export, or its Hugging Face id.")
]
FASTA_HELP = "Plain or gzipped; - is standard input."
FastaArgument = Annotated[str, typer.Argument(metavar="FILE.fasta", help=FASTA_HELP)]
WindowOption = Annotated[
    int | None,
    typer.Option(help="Tokens seen at once in a long record.", show_default="the context"),
]
StrictOption = Annotated[
    bool, typer.Option("--strict", help="Refuse letters that the model lacks, such as N.")
]
BackendOption = Annotated[
    BackendName,
    typer.Option(help="Where to run. A named backend is used or refused, never swapped."),
]
ThreadsOption = Annotated[
    int | None, typer.Option(help="CPU threads.", show_default="one per physical core")
]
DeviceOption = Annotated[int, typer.Option(help="Which GPU, counted from 0.")]
ConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON config, instead of the source's own.")
]
AdapterOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="An engram-peft adapter, for which the source is the base."),
]
RevisionOption = Annotated[
    str | None, typer.Option(metavar="REV", help="A branch, tag or commit of a Hugging Face id.")
]
TrainedBaseOption = Annotated[
    bool,
    typer.Option("--trained-base", help="The source is the base model as trained with --adapter."),
]
TrustOption = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python code that comes with the model."),
]
TextOption = Annotated[str | None, typer.Option(metavar="FILE", help="Also verify on this text.")]
FastaOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="Also verify on this FASTA file.")
]
IdsOption = Annotated[
    str | None,
    typer.Option(metavar="1,2,3|FILE", help="Also verify on these ids, or on a file of rows."),
]
MaxKlOption = Annotated[
    float | None, typer.Option(help="The mean KL that rounding may cost, in nats.")
]
MinTop1Option = Annotated[
    float | None, typer.Option(help="The share of top-1 predictions that it must keep.")
]
CheckLengthOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="The longest row to verify, in tokens.",
        show_default="the context, if PyTorch can afford it",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def ids_or_file(value: str | None) -> list[list[int]] | str | None:
    from engram_deploy.runtimes.inputs import parse_ids

    inline = value not in (None, "-") and re.fullmatch(r"[-\d\s,\[\]]*", value or "")
    return [parse_ids(value or "", "--ids")] if inline else value


def say(text: str = "", end: str = "\n") -> None:
    print(escape_controls(text), end=end, flush=True)


def say_json(value: Any) -> None:
    # Through json, which escapes every character that a terminal could act on.
    fields = json.loads(value.model_dump_json()) if hasattr(value, "model_dump_json") else value
    print(json.dumps(fields, indent=2))


def say_table(rows: Iterable[Sequence[str]]) -> None:
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
