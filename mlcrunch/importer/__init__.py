"""Turns the data that a sweep names into datasets."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlcrunch.importer.holdout import hold_out
from mlcrunch.importer.schema import DataSpec
from mlcrunch.importer.sources import Source, open_source
from mlcrunch.importer.targets import Targets
from workunits.formats.dataset import Rows, write_dataset
from workunits.spec.data import DatasetInfo, Split
from workunits.spec.layers import Dims
from workunits.spec.shape import Task


@dataclass(frozen=True)
class Imported:
    info: DatasetInfo
    dataset: Path
    test_dataset: Path | None


@dataclass(frozen=True)
class _Part:
    source: Source
    kept: NDArray[np.bool_] | None = None  # None keeps every row

    def __len__(self) -> int:
        return len(self.source) if self.kept is None else int(self.kept.sum())

    def blocks(self, targets: Targets) -> Iterator[Rows]:
        for rows in self.source.blocks():
            x = self.source.x.read(rows).reshape(-1, *_input(self.source))
            block = Rows(x, targets.read(self.source.y, rows))
            yield block if self.kept is None else block[self.kept[rows]]


def import_data(spec: DataSpec, task: Task, base: Path, folder: Path) -> Imported:
    """Write the datasets into `folder`. Files that the spec names are found from `base`."""
    with ExitStack() as files:
        train = open_source("train", spec.train, base, files)
        targets = Targets.learn(task, train)
        parts: dict[Split, _Part]
        if isinstance(spec.validation, float):
            held = hold_out(spec, spec.validation, train, targets)
            parts = {"train": _Part(train, ~held), "validation": _Part(train, held)}
        else:
            validation = open_source("validation", spec.validation, base, files)
            parts = {"train": _Part(train), "validation": _Part(validation)}
        tests: dict[Split, _Part] = {}
        if spec.test is not None:
            tests["test"] = _Part(open_source("test", spec.test, base, files))
        for part in (parts | tests).values():
            _check_alike(part.source, train, targets)
        info = _write(folder / "dataset.h5", task, parts, targets)
        if tests:
            _write(folder / "test.h5", task, tests, targets)
        return Imported(info, folder / "dataset.h5", folder / "test.h5" if tests else None)


def _input(source: Source) -> Dims:
    return source.x.array.shape[1:] or (1,)


def _check_alike(source: Source, train: Source, targets: Targets) -> None:
    for column, model, alike in (
        (source.x, train.x, _input(source) == _input(train)),
        (source.y, train.y, targets.output(source.y) == targets.output(train.y)),
    ):
        if not alike:
            raise column.error(
                f"has rows of shape {column.array.shape[1:]}, but {model.label} has "
                f"{model.array.shape[1:]}. Every split needs the same."
            )


def _write(path: Path, task: Task, parts: Mapping[Split, _Part], targets: Targets) -> DatasetInfo:
    source = next(iter(parts.values())).source
    info = DatasetInfo(
        task=task,
        input=_input(source),
        output=targets.output(source.y),
        classes=targets.classes,
        rows={split: len(part) for split, part in parts.items()},
    )
    return write_dataset(path, info, {split: part.blocks(targets) for split, part in parts.items()})
