"""What is known about a dataset without reading its rows."""

from typing import Literal

from pydantic import BaseModel

from workunits.spec.layers import Dims
from workunits.spec.shape import Task

Split = Literal["train", "validation", "test"]


class DatasetInfo(BaseModel, frozen=True):
    task: Task
    input: Dims
    output: Dims  # what a network must give for one row; classes or targets are the last axis
    classes: tuple[int, ...] = ()  # the researcher's label for each class index
    rows: dict[Split, int]
    contents: str = ""  # a hash of the rows, which unlike the file's outlasts HDF5 versions

    @property
    def target(self) -> Dims:
        """The dims of one row's target: class indices have no class axis."""
        return self.output[:-1] if self.task == "classification" else self.output
