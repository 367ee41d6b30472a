"""Commands for whoever lends a machine."""

import logging
from pathlib import Path

import click

from mlcrunch.cli import options
from workunits.errors import InputError


@click.command()
@click.argument("url")
@click.option("--invite", required=True, metavar="CODE", help="From the server's operator.")
def join(url: str, invite: str) -> None:
    """Make this machine a host of the server at URL."""
    from client import membership
    from client.home import Home

    joined = membership.join(Home.find(), url, invite)
    click.echo(f"Joined {joined.url}. Start crunching with: mlcrunch run")


@click.command()
@click.option("--until-idle", is_flag=True, help="Exit once the server has no more work.")
@options.config
def run(until_idle: bool, config: Path | None) -> None:
    """Run the daemon, in the foreground."""
    from client.daemon import Daemon
    from client.home import Home
    from client.membership import read_membership

    home = Home.find(config)
    if (membership := read_membership(home)) is None:
        raise InputError("This host has joined no server. Use `mlcrunch join URL --invite CODE`.")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X", level=logging.INFO)
    Daemon(home, membership, until_idle=until_idle).run()


@click.command()
@options.as_json
def status(as_json: bool) -> None:
    """Show what each device is doing, and why."""
    from client.home import Home
    from client.status import read_status
    from mlcrunch.cli.status_view import print_status

    current = read_status(Home.find())
    if as_json:
        click.echo(current.model_dump_json(indent=2))
    else:
        print_status(current)


COMMANDS = [join, run, status]
