"""A sweep's progress and results, for a person: live on a terminal, and plain lines in a pipe."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from mlcrunch.project import Sweep
from workunits.errors import MlcrunchError
from workunits.wire.messages import RunResult, Submitted, SweepProgress

_LINE_SECONDS = 5.0
_BEST_SHOWN = 5


def print_submitted(name: str, submitted: Submitted) -> None:
    new = "" if submitted.added == submitted.runs else f", {submitted.added:,} of them new"
    click.echo(f"Sweep {name}: {submitted.runs:,} run{'s' * (submitted.runs != 1)}{new}.")


def follow(sweep: Sweep, check: Callable[[], None] = lambda: None) -> SweepProgress:
    """Show progress until the sweep ends. `check` may raise to end the waiting."""
    with _live_bar() if Console().is_terminal else _plain_lines() as show:
        for progress in sweep._watch():
            check()
            if progress is not None:
                show(progress)
                if not progress.unfinished:
                    return progress
    raise AssertionError("a watch never ends")


@contextmanager
def _live_bar() -> Iterator[Callable[[SweepProgress], None]]:
    columns = BarColumn(24), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, TextColumn("{task.description}"), refresh_per_second=2) as bar:
        task = bar.add_task("", total=None)
        yield lambda p: bar.update(
            task, description=tally(p), total=p.steps, completed=p.steps_done
        )


@contextmanager
def _plain_lines() -> Iterator[Callable[[SweepProgress], None]]:
    last_line, due = "", 0.0

    def show(progress: SweepProgress) -> None:
        nonlocal last_line, due
        line = f"{100 * progress.steps_done // progress.steps:3}%  {tally(progress)}"
        if line != last_line and (time.monotonic() >= due or not progress.unfinished):
            click.echo(line)
            last_line, due = line, time.monotonic() + _LINE_SECONDS

    yield show


def tally(progress: SweepProgress) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in sorted(progress.runs.items()))


def print_results(progress: SweepProgress, runs: Sequence[RunResult], out: Path) -> None:
    done = sorted((run for run in runs if run.status == "done"), key=lambda run: run.val_loss or 0)
    click.echo(f"\nSweep {progress.name}: {tally(progress)}.")
    if done:
        click.echo("The best, by validation loss:")
        Console(highlight=False).print(_table(progress.parameters, done[:_BEST_SHOWN]))
    elif "diverged" in progress.runs:
        click.echo("Runs diverge when the learning rate is too high or the inputs are unscaled.")
    for error in list({run.error: None for run in runs if run.status == "failed"})[:3]:
        click.echo(f"Failed with: {error}")
    click.echo(f"Results are in {out}: results.csv, curves.csv and weights/.")


def _table(parameters: Sequence[str], runs: Sequence[RunResult]) -> Table:
    figures = (
        ("val_loss", "test_loss")
        if runs[0].val_accuracy is None
        else ("val_loss", "val_accuracy", "test_accuracy")
    )
    columns = ["seed", *parameters, *(f for f in figures if getattr(runs[0], f) is not None)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("run", min_width=16)
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    for run in runs:
        values = [(dict(run) | run.parameters).get(column) for column in columns]
        table.add_row(
            run.run, *(Text(f"{v:.4g}" if isinstance(v, float) else str(v)) for v in values)
        )
    return table


def require_success(progress: SweepProgress) -> None:
    """A diverged run is a result. A failed one is not."""
    if failed := progress.runs.get("failed"):
        raise MlcrunchError(f"{failed:,} runs failed. The error column of results.csv says why.")
