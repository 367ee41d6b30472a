"""The files that a researcher takes home."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from workunits.errors import InputError
from workunits.files import drafting, write_whole
from workunits.spec.sweep import ACCURACY_COLUMNS, FIGURE_COLUMNS, LEADING_COLUMNS
from workunits.wire.messages import RunResult, SweepProgress


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} can't be made: {error.strerror}. Choose another.") from None


def write_results(
    folder: Path, sweep: SweepProgress, runs: Sequence[RunResult], weights: Callable[[str], bytes]
) -> None:
    make_folder(folder / "weights")
    for run in runs:
        if run.status == "done":
            path = folder / "weights" / f"{run.run}.safetensors"
            write_whole(path, weights(run.run), durable=False)
    curves = ([run.run, n, *losses] for run in runs for n, losses in enumerate(run.curve, 1))
    _write_csv(folder / "curves.csv", ["run", "epoch", "train_loss", "val_loss"], curves)
    accuracies = ACCURACY_COLUMNS if sweep.task == "classification" else ()
    columns = [*LEADING_COLUMNS, *sweep.parameters, *FIGURE_COLUMNS, *accuracies, "error"]
    rows = ([(dict(run) | run.parameters).get(column) for column in columns] for run in runs)
    _write_csv(folder / "results.csv", columns, rows)


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with drafting(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, dict | list):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula, and a host can write an error's text.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
