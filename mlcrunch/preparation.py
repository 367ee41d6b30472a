"""From a sweep file to something that can be submitted. Every mistake is found here."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcrunch.importer import Imported, import_data
from mlcrunch.importer.schema import DataSpec
from workunits.errors import under
from workunits.formats.yaml_file import read_yaml
from workunits.spec.expansion import PlannedRun, expand
from workunits.spec.schema import parse
from workunits.spec.sweep import SweepSpec

SweepSource = str | os.PathLike[str] | Mapping[str, Any]


class SweepFile(SweepSpec):
    data: DataSpec


@dataclass(frozen=True)
class Prepared:
    spec: SweepSpec
    data: Imported
    runs: list[PlannedRun]


@contextmanager
def prepare(source: SweepSource) -> Iterator[Prepared]:
    """Check a sweep and import its data, into files that last as long as the block."""
    with tempfile.TemporaryDirectory(prefix="mlcrunch-") as folder:
        if isinstance(source, Mapping):
            prepared = _prepare(source, Path(), Path(folder))
        else:
            document = read_yaml(Path(source))
            with document.locating():
                prepared = _prepare(document.value, Path(source).parent, Path(folder))
        yield prepared


def _prepare(given: object, base: Path, folder: Path) -> Prepared:
    sweep = parse(SweepFile, given)
    with under("data"):
        data = import_data(sweep.data, sweep.task, base, folder)
    spec = SweepSpec.model_validate(sweep.model_dump(exclude={"data"}, exclude_defaults=True))
    return Prepared(spec, data, expand(spec, data.info))
