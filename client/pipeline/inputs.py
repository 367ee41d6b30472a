"""The files that a unit names, checked before they are believed."""

import functools
from pathlib import Path

from workunits.errors import FormatError
from workunits.files import sha256_of
from workunits.formats.dataset import Dataset, read_dataset
from workunits.formats.state import State, check_state, read_states
from workunits.formats.unit import Unit, read_unit


def load_unit(path: Path) -> Unit:
    try:
        return read_unit(path)
    except FormatError:
        path.unlink(missing_ok=True)  # so that it is fetched again
        raise


def load_dataset(unit: Unit, blobs: dict[str, Path]) -> Dataset:
    dataset, shape = _dataset(blobs[unit.header.dataset]), unit.header.shape
    info = dataset.info
    declared = (shape.rows, shape.network.input, shape.target, shape.task)
    if (info.rows.get("train"), info.input, info.target, info.task) != declared:
        raise ValueError("the unit's shape doesn't fit its dataset")
    return dataset


@functools.lru_cache(maxsize=1)
def _dataset(path: Path) -> Dataset:
    return read_dataset(_verified(path))


def load_starts(unit: Unit, blobs: dict[str, Path]) -> dict[str, State]:
    states: dict[str, State] = {}
    for sha256 in set(unit.starts.values()):
        keys = [key for key, start in unit.starts.items() if start == sha256]
        states |= read_states(_verified(blobs[sha256]), keys)
    for state in states.values():
        check_state(state, unit.header.shape)
    return states


def _verified(path: Path) -> Path:
    """A blob's name is its hash. A damaged one is removed, so that it is fetched again."""
    if sha256_of(path) != path.name:
        path.unlink(missing_ok=True)
        raise FormatError(f"{path} was damaged on this host's disk")
    return path
