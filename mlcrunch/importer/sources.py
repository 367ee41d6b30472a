"""The arrays that a split names, read a block of rows at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from mlcrunch.importer.latch import LatchArray
from mlcrunch.importer.schema import FileSplit, LatchSplit
from workunits.errors import InputError, KeyPath, SettingError, suggest, under
from workunits.formats import hdf5
from workunits.spec.data import Split

_BLOCK_NUMBERS = 2_000_000
_LATCH_SEEDS: dict[Split, int] = {"train": 0, "validation": 1, "test": 2}


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Column:
    """An array with a row for each example, and the words to blame it with."""

    array: Array
    label: str
    keys: KeyPath  # within `data`

    def error(self, problem: str) -> SettingError:
        return SettingError(self.keys, f"{self.label} {problem}")

    def read(self, rows: slice) -> NDArray[Any]:
        try:
            block = self.array[rows]
        except OSError as error:
            raise self.error(f"can't be read: {error}. Save the file again.") from None
        with np.errstate(over="ignore"):
            sound = np.isfinite(block.astype(np.float32)).reshape(len(block), -1).all(axis=1)
        if not sound.all():
            raise self.error(
                f"has NaN, or a number too large to train on, in row "
                f"{rows.start + int(sound.argmin())} (counting from 0). Mend or remove such rows."
            )
        return block


@dataclass(frozen=True)
class Source:
    x: Column
    y: Column

    def __len__(self) -> int:
        return self.x.array.shape[0]

    def blocks(self) -> Iterator[slice]:
        row_numbers = sum(math.prod(column.array.shape[1:]) for column in (self.x, self.y))
        step = max(1, _BLOCK_NUMBERS // row_numbers)
        return (slice(start, min(start + step, len(self))) for start in range(0, len(self), step))


def open_source(name: Split, spec: FileSplit | LatchSplit, base: Path, files: ExitStack) -> Source:
    if isinstance(spec, LatchSplit):
        seed = _LATCH_SEEDS[name] if spec.seed is None else spec.seed
        x, y = (
            Column(LatchArray(spec.latch, spec.sequences, spec.length, seed, out), label, (name,))
            for out, label in ((False, "the machine's input"), (True, "the machine's output"))
        )
        return Source(x, y)
    with under(name, "file"):
        file = files.enter_context(_open_file(base / Path(spec.file).expanduser()))
    x, y = (
        _column(file, spec.file, spec.x, (name, "x")),
        _column(file, spec.file, spec.y, (name, "y")),
    )
    if x.array.shape[0] != y.array.shape[0]:
        raise y.error(
            f"has {y.array.shape[0]} rows, but {x.label} has {x.array.shape[0]}. "
            "Name two datasets with one row for each example."
        )
    return Source(x, y)


def _open_file(path: Path) -> hdf5.File:
    if not path.is_file():
        beside = [other.name for other in path.parent.glob("*") if other.suffix == path.suffix]
        remedy = suggest(path.name, beside) if beside else "Paths start at the sweep file's folder."
        raise InputError(f"there is no file {path}. {remedy}")
    return hdf5.open_foreign(path)


def _column(file: hdf5.File, file_name: str, name: str, keys: KeyPath) -> Column:
    array = hdf5.find_array(file, name)
    if array is None:
        remedy = suggest(name, hdf5.array_names(file))
        raise SettingError(keys, f"{file_name} has no dataset '{name}'. {remedy}")
    column = Column(array, f"'{name}' in {file_name}", keys)
    if array.dtype.kind not in "fiub":
        raise column.error(f"holds {array.dtype}, not numbers. Save it as numbers.")
    if not array.shape or not array.size:
        raise column.error("has no rows of data. Name a dataset with one row for each example.")
    return column
