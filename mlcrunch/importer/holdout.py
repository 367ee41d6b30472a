"""Which training rows are held out for validation. They are the same for every run."""

import numpy as np
from numpy.typing import NDArray

from mlcrunch.importer.schema import DataSpec
from mlcrunch.importer.sources import Source
from mlcrunch.importer.targets import Targets
from workunits.errors import SettingError
from workunits.spec import randomness


def hold_out(spec: DataSpec, share: float, source: Source, targets: Targets) -> NDArray[np.bool_]:
    rows, held = len(source), np.zeros(len(source), bool)
    if spec.split == "tail_per_class":
        groups = _rows_by_class(source, targets)
    elif spec.split == "tail":
        groups = [np.arange(rows)]
    else:
        key = randomness.stream(spec.split_seed, randomness.Purpose.SPLIT)
        groups = [randomness.permutation(key, rows)]
    for group in groups:
        count = min(max(1, round(share * len(group))), len(group) - 1)
        held[group[len(group) - count :]] = True
    if not held.any():
        raise source.x.error("has too few rows to hold any out. Give `validation` its own split.")
    return held


def _rows_by_class(source: Source, targets: Targets) -> list[NDArray[np.int64]]:
    if not targets.classes or len(targets.output(source.y)) != 1:
        problem = "tail_per_class needs one class label a row. Use `tail` or `shuffled`."
        raise SettingError(("split",), problem)
    labels = np.concatenate([targets.read(source.y, rows) for rows in source.blocks()])
    return [np.flatnonzero(labels == index) for index in range(len(targets.classes))]
