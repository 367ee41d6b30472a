"""What the `y` of a split means: class labels, or numbers to predict."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcrunch.importer.sources import Column, Source
from workunits.spec.layers import Dims
from workunits.spec.shape import Task


@dataclass(frozen=True)
class Targets:
    classes: tuple[int, ...]  # none for regression

    @classmethod
    def learn(cls, task: Task, source: Source) -> "Targets":
        if task == "regression":
            return cls(())
        found: set[int] = set()
        for rows in source.blocks():
            found.update(np.unique(_labels(source.y, rows)).tolist())
        if len(found) < 2:
            raise source.y.error("has one class only. Check that it names the labels.")
        return cls(tuple(sorted(found)))

    def output(self, column: Column) -> Dims:
        """What a network must give for one row."""
        dims = column.array.shape[1:]
        if not self.classes:
            return dims or (1,)
        return (*(dims[:-1] if dims[-1:] == (1,) else dims), len(self.classes))

    def read(self, column: Column, rows: slice) -> NDArray[Any]:
        if not self.classes:
            return column.read(rows).reshape(-1, *self.output(column))
        labels = _labels(column, rows).reshape(-1, *self.output(column)[:-1])
        if not (known := np.isin(labels, self.classes)).all():
            raise column.error(
                f"has the class {labels[~known][0]} in row {_first_row(~known, rows)} (counting "
                "from 0), and no training row has it. Remove such rows, or add some to `train`."
            )
        return np.searchsorted(self.classes, labels)


def _labels(column: Column, rows: slice) -> NDArray[np.int64]:
    block = column.read(rows)
    if block.dtype.kind == "f" and (broken := block != np.round(block)).any():
        raise column.error(
            f"has {block[broken][0]:g} in row {_first_row(broken, rows)} (counting from 0), and "
            "class labels are whole numbers. For such targets, use `task: regression`."
        )
    return block.astype(np.int64)


def _first_row(marks: NDArray[np.bool_], rows: slice) -> int:
    return int(rows.start + np.argwhere(marks)[0][0])
