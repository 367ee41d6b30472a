"""Commands for volunteers, who lend their machines to a project."""

import logging
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from mlcrunch.cli import options
from workunits.errors import InputError, MlcrunchError
from workunits.quantities import counted


@click.command()
@click.argument("url")
@click.option(
    "--invite", default="", metavar="CODE", help="The invite code, from the server's operator."
)
@click.option(
    "--name",
    default="",
    help="The name to show on the public leaderboard.  [default: the host name]",
)
def join(url: str, invite: str, name: str) -> None:
    """Make this machine a host of the server at URL."""
    from client import membership, service_network
    from client.home import Home
    from client.preferences.editing import write_first
    from workunits.wire.network_variables import network_variables

    home = Home.find()
    joined = membership.join(home, url, invite, name=name)
    service_network.save(home, network_variables())
    write_first(home.preferences)
    click.echo(f"Joined {joined.url}. Start crunching with: mlcrunch run")
    click.echo(f"Your preferences are in {home.preferences}")


@click.command()
@click.option("--until-idle", is_flag=True, help="Exit once the server has no more work.")
@options.config
def run(until_idle: bool, config: Path | None) -> None:
    """Run the daemon, in the foreground."""
    from client import service_network
    from client.daemon import Daemon
    from client.home import Home
    from client.journal import Journal
    from client.membership import require_membership

    home, console = Home.find(config), logging.StreamHandler()
    logging.basicConfig(
        format="%(asctime)s %(message)s", datefmt="%X", level=logging.INFO, handlers=[console]
    )
    try:
        service_network.load_passwords()
        Daemon(home, require_membership(home), until_idle=until_idle).run()
    except Exception as error:
        # The error is about to be printed, but a service may have no console to show it on.
        logging.getLogger().removeHandler(console)
        with Journal(home).kept():
            expected = isinstance(error, MlcrunchError | OSError)
            logging.error("`mlcrunch run` failed: %s", error, exc_info=not expected)
        raise


@click.command()
@click.option("--watch", is_flag=True, help="Keep updating the status until Ctrl-C.")
@options.as_json
def status(watch: bool, as_json: bool) -> None:
    """Show what each device is doing, and why."""
    from client.home import Home
    from client.status import read_status
    from mlcrunch.cli import status_view

    home = Home.find()
    if watch and not as_json:
        status_view.watch(lambda: read_status(home))
    while watch:
        click.echo(read_status(home).model_dump_json())
        time.sleep(1)
    if as_json:
        click.echo(read_status(home).model_dump_json(indent=2))
    else:
        status_view.show(read_status(home))


@click.command()
@click.option(
    "--for",
    "length",
    metavar="TIME",
    help="How long to pause, such as 45m or 2h.  [default: until `mlcrunch resume`]",
)
@options.device
def pause(length: str | None, devices: tuple[str, ...]) -> None:
    """Stop computing, and free the GPUs' memory. A pause persists across restarts."""
    from client import controls
    from client.home import Home
    from workunits.spec.values import duration_seconds

    seconds = options.typed("--for", duration_seconds, length)
    if seconds == 0:
        raise InputError("--for: a pause must be longer than zero, such as 45m.")
    controls.pause(Home.find(), options.device_ids(devices), seconds)
    ending = f"for {length}" if length else "until `mlcrunch resume`"
    click.echo(f"Paused {', '.join(devices) or 'all work'} {ending}.")


@click.command()
@options.device
def resume(devices: tuple[str, ...]) -> None:
    """End a pause, or undo `finish`."""
    from client import controls
    from client.home import Home

    controls.resume(Home.find(), options.device_ids(devices))
    click.echo("Resumed.")


@click.command()
def finish() -> None:
    """Finish the work already fetched, and fetch no more."""
    from dataclasses import replace

    from client import controls
    from client.home import Home

    controls.change(Home.find(), lambda given: replace(given, finishing=True))
    click.echo("No new work will be fetched, until `mlcrunch resume`.")


@click.command()
@click.option("--force", is_flag=True, help="Leave even if the work can't be handed back.")
def leave(force: bool) -> None:
    """Stop the daemon, hand the work back, and remove the data."""
    from client import leaving
    from client.home import Home

    count = leaving.leave(home := Home.find(), force=force)
    click.echo(f"Left, and handed back {counted(count, 'unit')}. Thank you for crunching.")
    click.echo(f"Only your preferences remain, in {home.preferences}")


@click.group()
def service() -> None:
    """Run the daemon in the background, from log-in or boot."""


_system = click.option(
    "--system",
    is_flag=True,
    help="Use a system-wide service that starts at boot, whoever is logged in (systemd).",
)


@service.command()
@_system
@click.option(
    "--print",
    "only_print",
    is_flag=True,
    help="Print the service's definition, and install nothing.",
)
def install(system: bool, only_print: bool) -> None:
    """Set the service up, and start it.

    The service gets the proxy and certificate variables that `join` had, or that are set now.
    """
    from client import service_network
    from client.home import Home
    from client.machine.services import describe_service, outlast_logout
    from client.membership import require_membership
    from workunits.wire.network_variables import has_password, without_password

    described = describe_service(home := Home.find(), system=system)
    variables, saved = service_network.for_service(home), service_network.saved(home)
    for name, value in variables.items():
        line = f"The service gets {name}={value}"
        if has_password(name, value):
            file = service_network.network_file(home)
            line = f"The service gets {name}={without_password(value)} from the private file {file}"
            if only_print and saved.get(name) != value:
                line += ", once `join` or `service install` has saved it there"
        click.echo(line, err=True)
    if only_print:
        click.echo(described.text, nl=False)
        return
    os.environ.update(variables)  # A machine that shares the home may have to join first.
    require_membership(home)
    service_network.save(home, variables)
    home.cache.mkdir(parents=True, exist_ok=True)
    described.install()
    click.echo(f"Installed {described.path}, and started it. Check on it with: mlcrunch status")
    if described.needs_lingering and (outcome := outlast_logout()):
        click.echo(outcome)


@service.command()
@_system
def uninstall(system: bool) -> None:
    """Stop the service, and remove it."""
    from client.home import Home
    from client.leaving import daemon_stopped
    from client.machine.services import describe_service

    described = describe_service(home := Home.find(), system=system)
    if sys.platform == "win32" and described.path.exists():
        # Ending a task kills it, so the daemon first gets the chance to checkpoint.
        with suppress(InputError), daemon_stopped(home):
            pass
    described.uninstall()
    click.echo(f"Removed {described.path}.")


COMMANDS = [join, run, status, pause, resume, finish, leave, service]
