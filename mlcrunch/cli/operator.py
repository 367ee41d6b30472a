"""Commands for whoever runs a server."""

import logging
from contextlib import suppress
from pathlib import Path

import click

from mlcrunch.cli.options import FOLDER


@click.command()
@click.option("--dir", "folder", type=FOLDER, required=True, help="Where the project is kept.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8642, show_default=True, help="0 is any free."
)
@click.option(
    "--lease-seconds",
    type=click.FloatRange(5, 86_400 * 7),
    default=600,
    show_default=True,
    help="How long a host may go without progress before its runs are given to others.",
)
def serve(folder: Path, host: str, port: int, lease_seconds: float) -> None:
    """Run a project's server."""
    from server_stub import serving

    def announce(address: serving.Address) -> None:
        click.echo(
            f"Serving {folder} at {address.url}\n\n"
            f"Volunteers:\n  mlcrunch join {address.url} --invite {address.invite_code}\n"
            f"Researchers:\n  export MLCRUNCH_SERVER={address.url} "
            f"MLCRUNCH_TOKEN=$(cat {folder.absolute() / 'admin.token'})"
        )

    logging.basicConfig(format="%(asctime)s %(message)s")
    with suppress(KeyboardInterrupt):
        serving.serve(folder, host, port, announce, lease_seconds)


COMMANDS = [serve]
