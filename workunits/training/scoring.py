"""The loss and accuracy of every run in a stack."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workunits.engines import Stack
from workunits.formats.dataset import Rows
from workunits.spec.shape import Shape

_BLOCK_FLOATS = 250_000  # for each run: enough to hide the overhead, and still near the cache


@dataclass(frozen=True)
class Scores:
    loss: NDArray[np.float64]  # [runs]
    accuracy: NDArray[np.float64] | None  # [runs], for classification


def score(stack: Stack, shape: Shape, rows: Rows) -> Scores:
    block_rows = max(shape.batch_rows, _BLOCK_FLOATS // shape.network.row_floats)
    losses, hits = [], []
    with np.errstate(all="ignore"):  # a diverged run's NaN is its score
        for start in range(0, len(rows), block_rows):
            block = rows[start : start + block_rows]
            outputs = stack.predict(block.x).astype(np.float64)
            if shape.task == "classification":
                logits, labels = outputs.reshape(len(outputs), block.y.size, -1), block.y.ravel()
                losses.append(_cross_entropy(logits, labels).sum(axis=1))
                hits.append((logits.argmax(axis=2) == labels).sum(axis=1))
            else:
                losses.append(np.square(outputs - block.y).reshape(len(outputs), -1).sum(axis=1))
        accuracy = np.sum(hits, axis=0) / rows.y.size if hits else None
        return Scores(np.sum(losses, axis=0) / rows.y.size, accuracy)


def _cross_entropy(logits: NDArray[np.float64], labels: NDArray[np.int32]) -> NDArray[np.float64]:
    """logits [runs, positions, classes] and labels [positions] to losses [runs, positions]."""
    shifted = logits - logits.max(axis=2, keepdims=True)
    chosen = shifted[:, np.arange(len(labels)), labels]
    losses: NDArray[np.float64] = np.log(np.exp(shifted).sum(axis=2)) - chosen
    return losses
