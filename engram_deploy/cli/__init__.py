"""The command line's entry point. It imports nothing before it can handle Ctrl-C."""

import sys


def main(arguments: list[str] | None = None) -> None:
    try:
        from engram_deploy.cli.exits import run

        run(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
