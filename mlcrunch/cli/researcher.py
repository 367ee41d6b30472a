"""Commands for whoever has a sweep."""

from pathlib import Path

import click

from mlcrunch.cli import options
from workunits.errors import InputError

_ENGINES = ("reference", "stacked")
_engine = click.option(
    "--engine", type=click.Choice(_ENGINES), help="Use this engine, rather than the fastest."
)
_sweep_file = click.argument("sweep_file", metavar="SWEEP.yaml", type=click.Path(path_type=Path))


@click.command()
@click.option("--out", type=options.FOLDER, default="mlcrunch-demo", show_default=True)
@_engine
def demo(out: Path, engine: str | None) -> None:
    """Train a small built-in sweep on this machine."""
    click.echo(
        "Small recurrent networks will learn to remember: each must give the XOR of two bits\n"
        "that were stored many steps earlier. One that only guesses has a loss of about 0.03.\n"
    )
    _train(Path(__file__).parents[1] / "demo.yaml", out, engine)


@click.command()
@_sweep_file
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the results.")
@_engine
def train(sweep_file: Path, out: Path, engine: str | None) -> None:
    """Train a sweep on this machine.

    After Ctrl-C, the same command goes on where it stopped.
    """
    _train(sweep_file, out, engine)


def _train(sweep_file: Path, out: Path, engine: str | None) -> None:
    from client.home import Home
    from client.preferences import read_preferences
    from mlcrunch.cli import sweep_view
    from mlcrunch.local import local_project
    from mlcrunch.preparation import prepare
    from workunits.wire.transport import RefusedError

    read_preferences(Home.find().preferences)  # so that a mistake there is this command's error
    try:
        with prepare(sweep_file) as prepared, local_project(out, engine) as local:
            try:
                sweep, submitted = local.project._submit(prepared)
            except RefusedError as refusal:
                raise InputError(f"{out}: {refusal} Or choose another --out.") from None
            sweep_view.print_submitted(sweep.name, submitted)
            local.start_daemon()
            progress = sweep_view.follow(sweep, local.check)
            runs = sweep.download(out)
    except KeyboardInterrupt:
        click.echo("Stopped. The same command goes on from here.", err=True)
        raise
    sweep_view.print_results(progress, runs, out)
    sweep_view.require_success(progress)


@click.command()
@_sweep_file
@click.option("--wait", is_flag=True, help="Show progress until every run has ended.")
@options.connection
def submit(sweep_file: Path, wait: bool, server: str, token: str) -> None:
    """Check a sweep and queue it on a server."""
    from mlcrunch.cli import sweep_view
    from mlcrunch.preparation import prepare
    from mlcrunch.project import Project

    project = Project(server, token)
    with prepare(sweep_file) as prepared:
        sweep, submitted = project._submit(prepared)
    sweep_view.print_submitted(sweep.name, submitted)
    progress = sweep_view.follow(sweep) if wait else None
    click.echo(f"Get the results with: mlcrunch results {sweep.name} --out DIR")
    if progress:
        sweep_view.require_success(progress)


@click.command()
@click.argument("name")
@click.option("--out", type=options.FOLDER, required=True, help="The folder for the results.")
@options.connection
def results(name: str, out: Path, server: str, token: str) -> None:
    """Download a sweep's results so far."""
    from mlcrunch.cli import sweep_view
    from mlcrunch.project import Project

    sweep = Project(server, token).sweep(name)
    runs = sweep.download(out)
    sweep_view.print_results(sweep.progress(), runs, out)


COMMANDS = [demo, train, submit, results]
