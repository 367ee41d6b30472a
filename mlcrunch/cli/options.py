"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

CommandT = TypeVar("CommandT", bound=Callable[..., Any])

FOLDER = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
config = click.option("--config", type=FILE, help="A preference file other than the home's.")


def connection(command: CommandT, *, required: bool = True) -> CommandT:
    for name, text in (("token", "Your account's token."), ("server", "The server's URL.")):
        variable = f"MLCRUNCH_{name.upper()}"
        option = click.option(
            f"--{name}", envvar=variable, show_envvar=True, required=required, help=text
        )
        command = option(command)
    return command


def storage(command: CommandT) -> CommandT:
    for option in (
        click.option(
            "--store",
            envvar="MLCRUNCH_STORE",
            metavar="s3://BUCKET/PREFIX",
            help="For files, rather than DIR.",
        ),
        click.option(
            "--database",
            envvar="MLCRUNCH_DATABASE",
            metavar="postgresql://...",
            help="Rather than SQLite in DIR.",
        ),
        click.option(
            "--dir", "folder", type=FOLDER, required=True, help="Where the project is kept."
        ),
    ):
        command = option(command)
    return command
