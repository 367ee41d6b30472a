"""One slab's losses, added up, and their gradient by the network's outputs."""

from typing import NamedTuple

from workunits.engines.fused import functions
from workunits.engines.fused.compiler import helper, inline
from workunits.engines.fused.vector import (
    Mask,
    Vec,
    Vecs,
    absolute,
    bits_as_number,
    first_lanes,
    splat,
    total,
    where,
)


class Loss(NamedTuple):
    y: Vecs  # [positions, outputs]
    dy: Vecs
    targets: Vecs  # like y, or the bits of int32 class indices [positions]
    positions: int
    outputs: int
    classifies: int


@inline
def target_size(loss: Loss) -> int:
    return loss.positions if loss.classifies else loss.positions * loss.outputs


@helper
def measure(loss: Loss, rows: int) -> float:
    """Only the first `rows` lanes count, and the others get no gradient."""
    real, summed = first_lanes(rows), 0.0
    for at in range(loss.positions):
        y, dy = loss.y + at * loss.outputs, loss.dy + at * loss.outputs
        if loss.classifies:
            losses = _cross_entropy(y, bits_as_number(loss.targets[at]), loss.outputs, real, dy)
        else:
            losses = _squared_error(y, loss.targets + at * loss.outputs, loss.outputs, real, dy)
        summed += total(where(real, losses, 0.0))
    return summed


@inline
def _squared_error(y: Vecs, targets: Vecs, count: int, real: Mask, dy: Vecs) -> Vec:
    losses = splat(0.0)
    for i in range(count):
        error = y[i] - targets[i]
        losses += error * error
        dy[i] = where(real, error + error, 0.0)
    return losses


@inline
def _cross_entropy(logits: Vecs, label: Vec, classes: int, real: Mask, dy: Vecs) -> Vec:
    highest = logits[0]
    for i in range(1, classes):
        highest = functions.at_least(logits[i], highest)
    chosen = weight = splat(0.0)
    for i in range(classes):
        dy[i] = functions.exp(logits[i] - highest)
        weight += dy[i]
        chosen = where(absolute(label - i) < 0.5, logits[i], chosen)
    share = 1.0 / weight
    for i in range(classes):
        dy[i] = where(real, dy[i] * share - where(absolute(label - i) < 0.5, 1.0, 0.0), 0.0)
    return functions.log1p(weight - 1.0) + (highest - chosen)
