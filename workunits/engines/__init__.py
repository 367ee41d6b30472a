"""Engines: ways to take optimizer steps. Each is imported only when it is opened."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, get_args

import numpy as np
from numpy.typing import NDArray

from workunits.formats.rows import AnyRows
from workunits.formats.state import Floats
from workunits.spec.layers import ActivationName
from workunits.spec.shape import Aid, EngineName, Run, Shape


@dataclass(frozen=True, eq=False)
class StackSetup:
    """What an engine opens. It copies the arrays, and computes in their precision."""

    shape: Shape
    runs: Sequence[Run]
    weights: Floats  # [runs, weights]
    moments: Floats  # [runs, moments, weights]
    device: str = "cpu"
    aids: tuple[Aid, ...] = ()


class Stack(Protocol):
    """Runs of one shape that take their steps together, and never affect each other."""

    def advance(self, rows: AnyRows, order: NDArray[np.int64], step: int) -> Floats:
        """Take a step for each batch of `order` [runs, indices into rows]; the last may be short.

        `step` counts the steps taken before. Returns each batch's mean loss [runs, batches], over
        the targets that are present, in their raw units.
        """

    def predict(self, x: Floats) -> Floats:
        """Each run's outputs [runs, rows, *output], without dropout."""

    def export(self) -> tuple[Floats, Floats]:
        """Copies of the weights and moments, laid out as in `StackSetup`."""


_FUSED_KINDS = {"linear", "gru", "lstm", "last", "dropout", *get_args(ActivationName)}


def supports(engine: EngineName, shape: Shape, device: str) -> bool:
    return engine != "fused" or (device == "cpu" and shape.network.kinds <= _FUSED_KINDS)


def open_stack(engine: EngineName, setup: StackSetup) -> Stack:
    stack: Stack = importlib.import_module(f"{__name__}.{engine}").open_stack(setup)
    return stack
