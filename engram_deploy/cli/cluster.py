"""The options that spread a command over Ray."""

from typing import Annotated

import typer

ReplicasOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Run N copies of the model on Ray. Needs the ray extra."),
]
RayAddressOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The Ray cluster for --replicas.",
        show_default="a private one on this machine",
    ),
]
