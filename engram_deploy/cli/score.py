import csv
import dataclasses
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from engram_deploy.cli.shared import BackendOption, BundleArgument, DeviceOption, ThreadsOption
from engram_deploy.errors import InputError
from engram_deploy.progress import escape_controls

if TYPE_CHECKING:
    import numpy as np


def score(
    bundle: BundleArgument,
    fasta: Annotated[
        str, typer.Argument(metavar="FILE.fasta", help="Plain or gzipped; - is standard input.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.tsv", show_default="standard output"),
    ] = None,
    bedgraph: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each base's log-probability.")
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(help="Tokens seen at once in a long record.", show_default="the context"),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Refuse letters that the model lacks, such as N.")
    ] = False,
    backend: BackendOption = "auto",
    threads: ThreadsOption = None,
    device: DeviceOption = 0,
    as_json: Annotated[bool, typer.Option("--json", help="A JSON list instead of TSV.")] = False,
) -> None:
    """Write the log-likelihood of each record in a FASTA file."""
    from engram_deploy.bundle.manifest import MANIFEST_FILE
    from engram_deploy.genomics import scoring
    from engram_deploy.runtimes import load

    with ExitStack() as stack:
        model = stack.enter_context(load(bundle, backend, threads, device))
        own = {MANIFEST_FILE, *model.bundle.manifest.files}
        taken = [Path(fasta), *(model.bundle.path / name for name in own)]
        table = stack.enter_context(_replacing(output, taken)) if output else sys.stdout
        per_token = None
        if bedgraph:
            track = stack.enter_context(_replacing(bedgraph, [*taken, *filter(None, [output])]))
            per_token = partial(_write_bedgraph, track)
        rows = csv.writer(table, delimiter="\t", lineterminator="\n")
        for index, result in enumerate(
            scoring.score(model, fasta, window=window, per_token=per_token, strict=strict)
        ):
            if as_json:
                table.write((",\n " if index else "[") + json.dumps(dataclasses.asdict(result)))
                continue
            if index == 0:
                rows.writerow(field.name for field in dataclasses.fields(result))
            value = "" if result.log_likelihood is None else f"{result.log_likelihood:.6f}"
            rows.writerow([_cell(result.id), result.length, value, result.scored])
        table.write("]\n" if as_json else "")


def _cell(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe precedes it."""
    return escape_controls(
        f"'{name}" if name.lstrip('"').startswith(("=", "+", "-", "@")) else name
    )


def _write_bedgraph(file: TextIO, name: str, spans: "np.ndarray", values: "np.ndarray") -> None:
    """A token of several bases shares its value evenly among them."""
    cell = _cell(name)
    file.writelines(
        f"{cell}\t{start}\t{end}\t{value / (end - start):.6f}\n"
        for (start, end), value in zip(spans.tolist(), values.tolist(), strict=True)
        if end > start
    )


@contextmanager
def _replacing(path: Path, taken: list[Path]) -> Iterator[TextIO]:
    """A file that replaces `path` only once it is whole."""
    from engram_deploy.bundle import user_path
    from engram_deploy.bundle.staging import staged_file

    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    path = user_path(path).resolve()
    if path in [user_path(other).resolve() for other in taken]:
        raise InputError(
            f"{path} is an input or another output of this command. Choose a new name."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file with no name leaves nothing behind, however the process ends.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as file:
        yield file
        file.seek(0)
        with (
            staged_file(path) as unfinished,
            unfinished.open("w", encoding="utf-8", newline="") as named,
        ):
            shutil.copyfileobj(file, named)
