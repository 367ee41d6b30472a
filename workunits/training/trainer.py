"""The one trainer: it takes a unit's runs to their target, a stack at a time."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from workunits.errors import FormatError
from workunits.files import write_whole
from workunits.formats.dataset import Dataset
from workunits.formats.state import (
    NO_MARKS,
    State,
    check_state,
    encode_states,
    read_states,
    starting_state,
)
from workunits.formats.unit import Unit
from workunits.spec.shape import Run
from workunits.training.cohort import Cohort
from workunits.training.method import Method

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 20.0
_STRETCH_SECONDS = 0.25  # how long an engine works before the trainer looks up


def start_of(unit: Unit, run: Run, starts: Mapping[str, State]) -> State:
    """A run's state at the unit's start."""
    if run.key in starts:
        return replace(starts[run.key], marks=NO_MARKS, legs=())
    return starting_state(unit.header.shape, run.seed)


class Trainer:
    """Trains a unit, from its checkpoint if there is one.

    The checkpoint holds every run that has moved, so at any moment it is also the unit's result.
    """

    def __init__(
        self,
        unit: Unit,
        dataset: Dataset,
        starts: Mapping[str, State],
        checkpoint: Path,
        method: Method,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._unit, self._dataset, self._starts = unit, dataset, starts
        self._checkpoint, self._method, self._clock = checkpoint, method, clock
        self._moved = self._resume()
        self._saved_at = clock()
        self._stretch_steps = 1
        self.steps_done = self._count_steps()

    def train(
        self, proceed: Callable[[int], bool] = lambda _: True, budget_seconds: float = math.inf
    ) -> bool:
        """Train until the unit is over (True) or `proceed` says to pause (False), and checkpoint.

        `proceed` is told how many steps, over all runs, were just taken. Once the budget is spent
        the unit is over at the next epoch's end, whatever is left.
        """
        deadline = self._clock() + budget_seconds
        paused = out_of_time = False
        while not (paused or out_of_time) and (runs := self._next_runs()):
            cohort = self._open(runs)
            # A run that ends early ends the cohort, and its neighbours go on as a new one.
            while not (paused or out_of_time or self._has_ended(cohort)):
                paused = not proceed(self._stretch(cohort))
                out_of_time = cohort.at_epoch_end and self._clock() >= deadline
                if self._clock() - self._saved_at >= CHECKPOINT_SECONDS:
                    self._collect(cohort)
                    self._save()
            self._collect(cohort)
            del cohort  # or two stacks would be in memory as the next one opens
        self._save()
        return out_of_time or not self._next_runs()

    def _has_ended(self, cohort: Cohort) -> bool:
        return cohort.any_ended or cohort.step >= self._unit.header.target_step

    def _stretch(self, cohort: Cohort) -> int:
        began = self._clock()
        steps_left = self._unit.header.target_step - cohort.step
        steps = cohort.advance(min(self._stretch_steps, steps_left))
        fitting = steps * _STRETCH_SECONDS / max(self._clock() - began, 1e-6)
        self._stretch_steps = max(1, int(min(fitting, 16 * self._stretch_steps)))
        self.steps_done += steps * len(cohort.runs)
        return steps * len(cohort.runs)

    def _next_runs(self) -> list[Run]:
        """The unfinished runs that are furthest on: after a pause, the same stack again."""
        target = self._unit.header.target_step
        waiting = [run for run in self._unit.runs if self._reached(run) < target]
        furthest = max(map(self._reached, waiting), default=0)
        return [run for run in waiting if self._reached(run) == furthest][: self._method.width]

    def _reached(self, run: Run) -> int:
        header, state = self._unit.header, self._moved.get(run.key)
        if state is None:
            return header.start_step
        return header.target_step if state.ended(header.shape) else state.step

    def _count_steps(self) -> int:
        return sum(self._reached(run) - self._unit.header.start_step for run in self._unit.runs)

    def _open(self, runs: list[Run]) -> Cohort:
        header, self._stretch_steps = self._unit.header, 1
        states = [self._moved.get(r.key) or start_of(self._unit, r, self._starts) for r in runs]
        return Cohort(header.shape, runs, states, self._dataset, self._method, marked=header.marked)

    def _collect(self, cohort: Cohort) -> None:
        self._moved |= zip((run.key for run in cohort.runs), cohort.states(), strict=True)
        self.steps_done = self._count_steps()

    def _save(self) -> None:
        write_whole(self._checkpoint, encode_states(self._moved))
        self._saved_at = self._clock()

    def _resume(self) -> dict[str, State]:
        if not self._checkpoint.exists():
            return {}
        try:
            states = read_states(self._checkpoint)
            for state in states.values():
                check_state(state, self._unit.header.shape)
        except FormatError as error:
            log.warning("Starting the unit again, for its checkpoint is damaged: %s", error)
            return {}
        return states
