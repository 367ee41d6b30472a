"""The `admin` commands that work on a project's storage, on the server's own machine."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mlcrunch.cli import options
from workunits.errors import InputError
from workunits.quantities import show_bytes

if TYPE_CHECKING:
    from server_stub.storage import Storage


def _open(folder: Path, database: str | None, store: str | None) -> "Storage":
    from server_stub.maintenance import check_project
    from server_stub.storage import Location, Storage

    if not (folder / ("" if database else "project.sqlite")).exists():
        raise InputError(f"{folder} holds no project. Give the same --dir as for `mlcrunch serve`.")
    check_project(storage := Storage(Location(folder=folder, database=database, store=store)))
    return storage


@click.command()
@click.option("--dir", "folder", type=options.FOLDER, required=True, help="The project's folder.")
@click.option(
    "--to", "target", type=options.FOLDER, required=True, help="The folder for the backup."
)
def backup(folder: Path, target: Path) -> None:
    """Back up a project that is kept in a folder. The server may keep running."""
    from server_stub.backup import back_up

    copied = back_up(_open(folder, None, None), target)
    click.echo(
        f"Copied the database and {copied:,} new files. To restore: mlcrunch serve --dir {target}"
    )


@click.command()
@options.storage
@click.option(
    "--older-than",
    default="1d",
    show_default=True,
    metavar="TIME",
    help="Keep any file that is newer than this.",
)
def prune(folder: Path, database: str | None, store: str | None, older_than: str) -> None:
    """Remove the files that nothing needs any more."""
    from server_stub import maintenance
    from workunits.spec.values import duration_seconds

    seconds = options.typed("--older-than", duration_seconds, older_than) or 0.0
    count, size = maintenance.prune(_open(folder, database, store), seconds)
    click.echo(f"Removed {count:,} files, which took {show_bytes(size)}.")


@click.command("reset-token")
@options.storage
def reset_token(folder: Path, database: str | None, store: str | None) -> None:
    """Give the account `admin` a new token, in DIR/admin.token."""
    from server_stub.maintenance import reset_admin_token

    reset_admin_token(_open(folder, database, store))
    click.echo(f"The new token is in {folder / 'admin.token'}. The old one no longer works.")


COMMANDS = [backup, prune, reset_token]
