from typing import Annotated

import typer

from engram_deploy.cli.cluster import RayAddressOption, ReplicasOption, check_ray_address
from engram_deploy.cli.shared import BackendOption, BundleArgument, DeviceOption, ThreadsOption
from engram_deploy.errors import InputError, pip_install
from engram_deploy.server.settings import API_KEY_VARIABLE, ServerSettings


def serve(
    bundle: BundleArgument,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs an API key.")
    ] = ServerSettings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes any free one.")
    ] = ServerSettings.port,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar=API_KEY_VARIABLE,
            help="Clients must send this key. The variable keeps it out of the process list.",
        ),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve anyone who can reach --host.")
    ] = False,
    name: Annotated[
        str | None,
        typer.Option(help="The model's name in the API.", show_default="the folder's, or the id"),
    ] = None,
    max_batch: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Rows that run at once.", show_default="32, or the engine's limit"
        ),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(metavar="N", min=0, help="Rows that may wait. More get a 429.")
    ] = ServerSettings.max_queue,
    prefix_cache_mb: Annotated[
        int, typer.Option(metavar="MB", min=0, help="Memory for finished requests' prefixes.")
    ] = ServerSettings.prefix_cache_mb,
    grace: Annotated[
        int, typer.Option(metavar="SECONDS", min=0, help="How long SIGTERM waits for requests.")
    ] = ServerSettings.grace_seconds,
    replicas: ReplicasOption = None,
    ray_address: RayAddressOption = None,
    backend: BackendOption = "auto",
    threads: ThreadsOption = None,
    device: DeviceOption = 0,
) -> None:
    """Serve a bundle over HTTP, with OpenAI's API."""
    from engram_deploy.bundle import user_path

    folder = user_path(bundle)
    settings = ServerSettings(
        bundle=bundle,
        name=name or (folder.resolve().name if folder.exists() else bundle),
        host=host,
        port=port,
        api_key=api_key,
        without_api_key=no_api_key,
        backend=backend,
        threads=threads,
        device=device,
        max_batch=max_batch,
        max_queue=max_queue,
        prefix_cache_mb=prefix_cache_mb,
        grace_seconds=grace,
    )
    check_ray_address(replicas, ray_address)
    try:
        from engram_deploy.server import process
    except ModuleNotFoundError as error:
        raise InputError(f"Serving needs {error.name}. Run `{pip_install('serve')}`.") from None
    if replicas is None:
        process.serve(settings)
    else:
        from engram_deploy.cluster.serving import serve_replicas

        serve_replicas(settings, replicas, ray_address)
