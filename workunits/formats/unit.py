"""A unit: a batch of runs of one shape, as plain HDF5 with a column for each per-run value."""

import functools
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from workunits.formats import hdf5
from workunits.formats.header import Format
from workunits.spec.shape import Run, Shape

_COLUMNS = {"key": "S16", "seed": "<u4", "lr": "<f8", "weight_decay": "<f8"}
_ALL_COLUMNS = _COLUMNS | {"start": "S64"}


class UnitHeader(BaseModel, frozen=True):
    shape: Shape
    dataset: str  # SHA-256
    start_step: int
    target_step: int
    marked: bool = False  # whether the host must commit to its states, for an audit


UNIT = Format("unit", 1, UnitHeader)


@dataclass(frozen=True)
class Unit:
    header: UnitHeader
    runs: list[Run]
    starts: Mapping[str, str]  # run key: SHA-256 of the states file that it goes on from


def encode_unit(unit: Unit) -> bytes:
    columns = {name: [getattr(run, name) for run in unit.runs] for name in _COLUMNS}
    columns["start"] = [unit.starts.get(run.key, "") for run in unit.runs]
    blank, offsets = _blank(unit.header, len(unit.runs))
    content = bytearray(blank)
    for name, dtype in _ALL_COLUMNS.items():
        column = np.array(columns[name], dtype).tobytes()
        content[offsets[name] : offsets[name] + len(column)] = column
    return bytes(content)


@functools.lru_cache(maxsize=64)
def _blank(header: UnitHeader, count: int) -> tuple[bytes, dict[str, int]]:
    """A file with empty columns, and where they lie. Filling it in is many times as fast."""
    buffer, offsets = io.BytesIO(), {}
    with hdf5.create(buffer) as file:
        for name, dtype in _ALL_COLUMNS.items():
            array = hdf5.add_array(file, f"runs/{name}", (count,), dtype)
            array[:] = np.zeros(count, dtype)
            offsets[name] = hdf5.offset_of(array)
        hdf5.write_header(file, UNIT, header)
    return buffer.getvalue(), offsets


def read_unit(path: Path) -> Unit:
    with hdf5.open_plain(path, UNIT) as (file, header):
        rows = zip(*(file["runs"][name][:].tolist() for name in _COLUMNS), strict=True)
        runs = [Run.model_validate(dict(zip(_COLUMNS, row, strict=True))) for row in rows]
        starts = zip(runs, file["runs/start"][:].tolist(), strict=True)
        return Unit(header, runs, {run.key: start.decode() for run, start in starts if start})
