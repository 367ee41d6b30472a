"""Marks: hashes of a run's state every few steps, by which a host commits to its work.

One lies every `MARK_STEPS` within an epoch, and at each epoch's end. It has two halves, for the
weights and the moments, since a finished run's moments are not uploaded. A half has 64 bits:
forging one costs far more than the training would.
"""

import hashlib

import numpy as np

from workunits.formats.state import Floats
from workunits.spec.shape import MARK_STEPS, Shape


def fingerprint(array: Floats) -> int:
    return int.from_bytes(
        hashlib.sha256(np.ascontiguousarray(array, "<f4").reshape(-1).data).digest()[:8]
    )


def marks_until(shape: Shape, step: int) -> int:
    """How many lie at or before this step."""
    epochs, batch = divmod(step, shape.epoch_steps)
    return epochs * _per_epoch(shape) + batch // MARK_STEPS


def step_of_mark(shape: Shape, count: int) -> int:
    """Where the `count`th lies."""
    epochs, within = divmod(count, _per_epoch(shape))
    return epochs * shape.epoch_steps + within * MARK_STEPS


def next_mark(shape: Shape, step: int) -> int:
    return step_of_mark(shape, marks_until(shape, step) + 1)


def is_mark(shape: Shape, step: int) -> bool:
    return step % shape.epoch_steps % MARK_STEPS == 0


def _per_epoch(shape: Shape) -> int:
    return -(-shape.epoch_steps // MARK_STEPS)
