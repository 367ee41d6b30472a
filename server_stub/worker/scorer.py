"""Scores finished networks. These figures, not a host's, are what the researcher sees."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from server_stub.ledger import scores
from server_stub.storage import Storage
from workunits.engines import StackSetup, open_stack
from workunits.errors import InputError
from workunits.formats.dataset import Rows, read_dataset
from workunits.formats.state import read_states
from workunits.spec.data import Split
from workunits.spec.shape import Run, Shape
from workunits.training.scoring import score

log = logging.getLogger(__name__)

_MOST_RUNS = 16


@dataclass(frozen=True)
class _Finished:
    id: int
    run: Run
    states: str


class Scorer:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def score_some(self) -> bool:
        """Score the next few runs, and say whether there were any."""
        with self._storage.database.reading() as session:
            rows = scores.unscored(session, _MOST_RUNS)
            if not rows:
                return False
            shape, sweep = rows[0].shape_row.shape, rows[0].shape_row.sweep
            files: dict[Split, str | None] = {
                "validation": sweep.dataset,
                "test": sweep.test_dataset,
            }
            finished = [_Finished(row.id, row.run, str(row.head_states)) for row in rows]
        self._settle(shape, files, finished)
        return True

    def _settle(
        self, shape: Shape, files: dict[Split, str | None], finished: Sequence[_Finished]
    ) -> None:
        try:
            figures = self._figures(shape, files, finished)
        except InputError as error:  # A missing or damaged file: trying again would not help.
            if len(finished) > 1:
                for one in finished:
                    self._settle(shape, files, [one])
                return
            log.error("Run %s can't be scored: %s", finished[0].run.key, error)
            with self._storage.database.writing() as session:
                scores.record_failure(session, finished[0].id, f"It can't be scored: {error}")
            return
        with self._storage.database.writing() as session:
            for one, own in zip(finished, figures, strict=True):
                scores.record(session, one.id, own)

    def _figures(
        self, shape: Shape, files: dict[Split, str | None], finished: Sequence[_Finished]
    ) -> list[dict[str, float]]:
        path = self._storage.blobs.path
        weights = np.stack(
            [read_states(path(one.states), [one.run.key])[one.run.key].weights for one in finished]
        )
        moments = np.zeros((len(weights), shape.moment_count, weights.shape[1]), np.float32)
        runs = [one.run for one in finished]
        stack = open_stack("stacked", StackSetup(shape, runs, weights, moments))
        columns: dict[str, list[float]] = {}
        for split, sha256 in files.items():
            if sha256 is not None:
                result = score(stack, shape, _rows(path(sha256), split))
                prefix = "val" if split == "validation" else split
                columns[f"{prefix}_loss"] = result.loss.tolist()
                if result.accuracy is not None:
                    columns[f"{prefix}_accuracy"] = result.accuracy.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@functools.lru_cache(maxsize=2)
def _rows(path: Path, split: Split) -> Rows:
    return read_dataset(path, only=split).splits[split]
