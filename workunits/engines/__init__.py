"""Engines: ways to take optimizer steps. Each is imported only when it is opened."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from workunits.formats.dataset import Rows
from workunits.formats.state import Floats
from workunits.spec.shape import EngineName, Run, Shape


@dataclass(frozen=True, eq=False)
class StackSetup:
    """What an engine opens. It copies the arrays, and computes in their precision."""

    shape: Shape
    runs: Sequence[Run]
    weights: Floats  # [runs, weights]
    moments: Floats  # [runs, moments, weights]
    device: str = "cpu"


class Stack(Protocol):
    """Runs of one shape that take their steps together, and never affect each other."""

    def advance(self, rows: Rows, order: NDArray[np.int64], step: int) -> Floats:
        """Take a step for each batch of `order` [runs, indices into rows]; the last may be short.

        `step` counts the steps taken before. Returns each batch's mean loss [runs, batches].
        """

    def predict(self, x: Floats) -> Floats:
        """Each run's outputs [runs, rows, *output], without dropout."""

    def export(self) -> tuple[Floats, Floats]:
        """Copies of the weights and moments, laid out as in `StackSetup`."""


def open_stack(engine: EngineName, setup: StackSetup) -> Stack:
    stack: Stack = importlib.import_module(f"{__name__}.{engine}").open_stack(setup)
    return stack
