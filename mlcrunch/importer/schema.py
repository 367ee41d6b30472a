"""The `data` section of a sweep."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from workunits.spec.schema import Count, Schema, Seed, parse

Machine = Literal["eightbit", "direct", "invert", "xor", "parity"]


class FileSplit(Schema):
    file: str
    x: str
    y: str


class LatchSplit(Schema):
    latch: Machine
    sequences: Count = 2048
    length: Count = 1024
    seed: Seed | None = None  # None gives each split its own


def _split(given: object) -> FileSplit | LatchSplit:
    generated = isinstance(given, Mapping) and "latch" in (str(key).lower() for key in given)
    return parse(LatchSplit, given) if generated else parse(FileSplit, given)


def _validation(given: object) -> FileSplit | LatchSplit | float:
    if isinstance(given, Mapping):
        return _split(given)
    text = str(given).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0.0
    if not 0 < share < 1:
        raise ValueError(
            f"expected a fraction between 0 and 1, such as 0.1, or a split like `train`, "
            f"but found '{given}'."
        )
    return share


class DataSpec(Schema):
    train: Annotated[FileSplit | LatchSplit, PlainValidator(_split)]
    validation: Annotated[FileSplit | LatchSplit | float, PlainValidator(_validation)] = 0.1
    test: Annotated[FileSplit | LatchSplit | None, PlainValidator(_split)] = None
    split: Literal["shuffled", "tail", "tail_per_class"] = "shuffled"
    split_seed: Seed = Field(default=0)
