"""One open stack's way through its epochs: batch order, learning curves and divergence."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from workunits.engines import Stack, StackSetup
from workunits.formats.dataset import Dataset
from workunits.formats.state import State
from workunits.spec import randomness
from workunits.spec.shape import Run, Shape
from workunits.training.scoring import score


def batch_order(shape: Shape, seed: int, epoch: int) -> NDArray[np.int64]:
    key = randomness.stream(seed, randomness.Purpose.ORDER, epoch)
    return randomness.permutation(key, shape.rows)


class Cohort:
    """Runs that stand at the same step and advance together."""

    def __init__(
        self,
        shape: Shape,
        runs: Sequence[Run],
        states: Mapping[str, State],
        dataset: Dataset,
        open_stack: Callable[[StackSetup], Stack],
    ) -> None:
        own = [states[run.key] for run in runs]
        weights, moments = np.stack([s.weights for s in own]), np.stack([s.moments for s in own])
        self.runs, self.step = runs, own[0].step
        self._shape, self._dataset = shape, dataset
        self._stack = open_stack(StackSetup(shape, runs, weights, moments))
        self._curves = np.zeros((len(runs), shape.epochs, 2))
        self._curves[:, : len(own[0].curve)] = [state.curve for state in own]
        self._order: NDArray[np.int64] | None = None  # [runs, rows], for the epoch under way
        self.diverged = [False] * len(runs)  # judged at each epoch's end

    @property
    def at_epoch_end(self) -> bool:
        return self.step % self._shape.epoch_steps == 0

    def advance(self, most_steps: int) -> int:
        """Take up to `most_steps`, but none past the epoch's end. Returns how many."""
        shape = self._shape
        epoch, batch = divmod(self.step, shape.epoch_steps)
        if self._order is None:
            self._order = np.stack([batch_order(shape, run.seed, epoch) for run in self.runs])
        order = self._order[:, batch * shape.batch_size : (batch + most_steps) * shape.batch_size]
        losses = self._stack.advance(self._dataset.splits["train"], order, self.step)
        self.step += losses.shape[1]

        starts = np.arange(0, order.shape[1], shape.batch_size)
        shares = np.minimum(shape.batch_size, order.shape[1] - starts) / shape.rows
        # Added strictly in order, so that the sum doesn't depend on where training paused.
        terms = np.column_stack([self._curves[:, epoch, 0], losses * shares])
        self._curves[:, epoch, 0] = np.cumsum(terms, axis=1)[:, -1]
        if self.at_epoch_end:
            self._end_epoch(epoch)
        return int(losses.shape[1])

    def _end_epoch(self, epoch: int) -> None:
        validation = self._dataset.splits["validation"]
        self._curves[:, epoch, 1] = score(self._stack, self._shape, validation).loss
        self._order = None
        figures = np.column_stack([self._curves[:, epoch], self._stack.export()[0]])
        self.diverged = [not np.isfinite(own).all() for own in figures]

    def states(self) -> dict[str, State]:
        epochs_begun = -(-self.step // self._shape.epoch_steps)
        curves, states = self._curves[:, :epochs_begun].copy(), {}
        for run, weights, moments, curve, diverged in zip(
            self.runs, *self._stack.export(), curves, self.diverged, strict=True
        ):
            ended = diverged or self.step == self._shape.steps
            kept = np.empty((0, len(weights)), weights.dtype) if ended else moments
            states[run.key] = State(self.step, weights, kept, curve, diverged)
        return states
