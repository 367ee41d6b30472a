"""One open stack's way through its epochs: batch order, curves, best weights, marks and endings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from workunits.formats import marks
from workunits.formats.dataset import Dataset
from workunits.formats.rows import StoredRows
from workunits.formats.state import Leg, State, stops_early
from workunits.spec import randomness
from workunits.spec.shape import Run, Shape
from workunits.training.method import Method
from workunits.training.scoring import score

_WINDOW_BYTES = 32_000_000  # of rows, read from their file for one stretch
_INDEX_BYTES = 200  # that finding one of them takes meanwhile


def batch_order(shape: Shape, seed: int, epoch: int) -> NDArray[np.int64]:
    key = randomness.stream(seed, randomness.Purpose.ORDER, epoch)
    return randomness.permutation(key, shape.rows)


class Cohort:
    """Runs that stand at the same step and advance together."""

    def __init__(
        self,
        shape: Shape,
        runs: Sequence[Run],
        states: Sequence[State],
        dataset: Dataset,
        method: Method,
        *,
        marked: bool = False,
        validated: bool = True,
    ) -> None:
        self.runs, self.step = runs, states[0].step
        self.stack = method.open(shape, runs, states)
        self._shape, self._dataset, self._method, self._marked = shape, dataset, method, marked
        self._curves = np.zeros((len(runs), shape.epochs, 2))
        self._curves[:, : len(states[0].curve)] = [state.curve for state in states]
        self._best = [state.best for state in states]
        self._marks = [state.marks.tolist() for state in states]
        self._legs = [state.legs for state in states]
        self._order: NDArray[np.int64] | None = None  # [runs, rows], for the epoch under way
        self._validated = validated
        self._diverged = [False] * len(runs)
        self.any_ended = False  # by diverging or stopping early; judged at each epoch's end

    @property
    def at_epoch_end(self) -> bool:
        return self.step % self._shape.epoch_steps == 0

    def advance(self, most_steps: int) -> int:
        """Take up to `most_steps`, but none past the epoch's end or a mark. Returns how many."""
        shape = self._shape
        epoch, batch = divmod(self.step, shape.epoch_steps)
        end = batch + min(most_steps, self._steps_possible())
        order = self._rows_between(epoch, batch * shape.batch_size, end * shape.batch_size)
        losses = self.stack.advance(self._dataset.splits["train"], order, self.step)
        self.step += losses.shape[1]

        starts = np.arange(0, order.shape[1], shape.batch_size)
        shares = np.minimum(shape.batch_size, order.shape[1] - starts) / shape.rows
        # Added strictly in order, so that the sum doesn't depend on where training paused.
        terms = np.column_stack([self._curves[:, epoch, 0], losses * shares])
        self._curves[:, epoch, 0] = np.cumsum(terms, axis=1)[:, -1]
        if self._marked and marks.is_mark(shape, self.step):
            for own, weights, moments in zip(self._marks, *self.stack.export(), strict=True):
                own.append([marks.fingerprint(weights), marks.fingerprint(moments)])
        if self.at_epoch_end:
            self._end_epoch(epoch)
        return int(losses.shape[1])

    def _rows_between(self, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
        if (rows := self._shape.rows) > randomness.SORTED_COUNT:
            keys = (
                randomness.stream(run.seed, randomness.Purpose.ORDER, epoch) for run in self.runs
            )
            return np.stack([randomness.permutation_part(key, rows, start, stop) for key in keys])
        if self._order is None:
            self._order = np.stack([batch_order(self._shape, run.seed, epoch) for run in self.runs])
        return self._order[:, start:stop]

    def _steps_possible(self) -> int:
        shape, rows = self._shape, self._dataset.splits["train"]
        steps = marks.next_mark(shape, self.step) - self.step if self._marked else shape.epoch_steps
        if isinstance(rows, StoredRows):
            step_bytes = len(self.runs) * shape.batch_rows * (rows.row_bytes + _INDEX_BYTES)
            steps = min(steps, max(1, _WINDOW_BYTES // step_bytes))
        return steps

    def _end_epoch(self, epoch: int) -> None:
        shape, validation = self._shape, self._dataset.splits["validation"]
        self._order = None
        if not self._validated:  # A replay wants only the weights.
            return
        self._curves[:, epoch, 1] = score(self.stack, shape, validation).loss
        for index, weights in enumerate(self.stack.export()[0]):
            figures, losses = self._curves[index, epoch], self._curves[index, : epoch + 1, 1]
            self._diverged[index] = not (np.isfinite(figures).all() and np.isfinite(weights).all())
            if shape.keeps_best and losses.argmin() == epoch:
                self._best[index] = weights[None].copy()
            self.any_ended |= self._diverged[index] or stops_early(shape, losses)

    def states(self) -> list[State]:
        curves = self._curves[:, : -(-self.step // self._shape.epoch_steps)].copy()
        states = []
        for index, (weights, moments) in enumerate(zip(*self.stack.export(), strict=True)):
            state = State(
                step=self.step,
                weights=weights,
                moments=moments,
                curve=curves[index],
                best=self._best[index],
                diverged=self._diverged[index],
                marks=np.array(self._marks[index], np.uint64).reshape(-1, 2),
                legs=self._legs_until_now(index) if self._marked else (),
            )
            ended = state.ended(self._shape)
            states.append(replace(state, moments=moments[:0].copy()) if ended else state)
        return states

    def _legs_until_now(self, index: int) -> tuple[Leg, ...]:
        legs, leg = self._legs[index], self._method.leg(self.step, len(self.runs), index)
        continued = legs and legs[-1].model_copy(update={"until": self.step}) == leg
        return (*(legs[:-1] if continued else legs), leg)
