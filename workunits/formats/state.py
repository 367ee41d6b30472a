"""Runs' states, in a form that no engine owns. One file serves as checkpoint and as upload."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from workunits.errors import FormatError
from workunits.formats.header import Format
from workunits.formats.tensor_file import encode_tensors, open_tensors
from workunits.spec import randomness
from workunits.spec.shape import Shape

Floats = NDArray[np.floating[Any]]
_ARRAYS = ("weights", "moments", "curve")


class Position(BaseModel, frozen=True):
    step: int
    diverged: bool = False


class StatesHeader(BaseModel, frozen=True):
    runs: dict[str, Position]


STATES = Format("states", 1, StatesHeader)


@dataclass(frozen=True, eq=False)
class State:
    step: int
    weights: Floats  # [weights]
    moments: Floats  # [moments, weights]; none once the run can go no further
    # [epochs begun, 2]: training and validation loss. An unfinished epoch has its share of the
    # first so far, and 0 for the second.
    curve: NDArray[np.float64]
    diverged: bool = False

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.weights).all() and np.isfinite(self.curve).all())


def starting_state(shape: Shape, seed: int) -> State:
    """Weights from PyTorch's default distributions, drawn from the run's own stream."""
    count = shape.network.weight_count
    weights = 2 * randomness.uniform(randomness.stream(seed, randomness.Purpose.WEIGHTS), count) - 1
    for tensor, span in shape.network.tensors.values():
        weights[span] *= tensor.bound
    moments = np.zeros((shape.moment_count, count), np.float32)
    return State(0, weights.astype(np.float32), moments, np.zeros((0, 2)))


def check_state(state: State, shape: Shape) -> None:
    """Raise `FormatError` unless training this shape could have left this state."""
    if not 0 < state.step <= shape.steps:
        raise FormatError(f"step {state.step} is outside the run's {shape.steps} steps")
    count, ended = shape.network.weight_count, state.diverged or state.step == shape.steps
    expected = {
        "weights": ((count,), np.float32),
        "moments": ((0 if ended else shape.moment_count, count), np.float32),
        "curve": ((math.ceil(state.step / shape.epoch_steps), 2), np.float64),
    }
    for name, (dims, dtype) in expected.items():
        array = getattr(state, name)
        if array.shape != dims or array.dtype != dtype:
            raise FormatError(f"{name} is {array.dtype}{array.shape}, not {dtype.__name__}{dims}")


def encode_states(states: Mapping[str, State]) -> bytes:
    tensors = {f"{key}/{name}": getattr(s, name) for key, s in states.items() for name in _ARRAYS}
    runs = {key: Position(step=s.step, diverged=s.diverged) for key, s in states.items()}
    return encode_tensors(tensors, STATES, StatesHeader(runs=runs))


def read_states(path: Path, keys: Iterable[str] | None = None) -> dict[str, State]:
    """The states of these runs, or of all in the file."""
    with open_tensors(path, STATES) as (tensor, header):
        states = {}
        for key in header.runs if keys is None else keys:
            weights, moments, curve = (tensor(f"{key}/{name}") for name in _ARRAYS)
            position = header.runs[key]
            states[key] = State(position.step, weights, moments, curve, position.diverged)
        return states
