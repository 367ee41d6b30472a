"""How runs are trained: on which device and engine, and how many at once."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from workunits import engines
from workunits.formats.state import Leg, State
from workunits.spec.shape import Aid, EngineName, Run, Shape


class Method(BaseModel, frozen=True):
    engine: EngineName
    width: int = 1  # the most runs in a stack
    aids: tuple[Aid, ...] = ()
    device: str = "cpu"

    def __str__(self) -> str:
        return "+".join([self.engine, *self.aids])

    def open(self, shape: Shape, runs: Sequence[Run], states: Sequence[State]) -> engines.Stack:
        """A run that has ended has no moments, and can only predict."""
        weights = np.stack([state.weights for state in states])
        moments = np.zeros((len(runs), shape.moment_count, weights.shape[1]), weights.dtype)
        for own, state in zip(moments, states, strict=True):
            own[: len(state.moments)] = state.moments
        setup = engines.StackSetup(shape, runs, weights, moments, self.device, self.aids)
        return engines.open_stack(self.engine, setup)

    def leg(self, until: int, width: int, index: int) -> Leg:
        if self.engine != "stacked":  # The others take runs one at a time.
            width, index = 1, 0
        return Leg(until=until, engine=self.engine, aids=self.aids, width=width, index=index)
