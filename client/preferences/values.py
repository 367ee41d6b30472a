"""Values as people type them: `50%`, `0,5`, `4 GB`, `auto`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

_QUANTITY = re.compile(r"([0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]{1,2})?\s*(.*)")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_BYTES = {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Amount:
    """Some of a resource: a share of what there is, or a fixed quantity."""

    share: float | None = None
    quantity: float = 0

    def of(self, whole: float) -> int:
        wanted = self.quantity if self.share is None else self.share * whole
        return math.floor(min(wanted, whole) + 1e-9)


def split_quantity(given: object, example: str) -> tuple[float, str]:
    """The number in a value, and the unit after it in lower case."""
    match = _QUANTITY.fullmatch(str(given).strip().lower())
    if match is None:
        raise ValueError(f"expected {example}, but found '{given}'.")
    if _THOUSANDS.fullmatch(match[1]):
        raise ValueError(f"the comma in '{given}' could mean two things. Use a point, or none.")
    return float(match[1].replace(",", ".") + (match[2] or "")), match[3]


def _percentage(number: float, given: object) -> float:
    if number > 100:
        raise ValueError(f"'{given}' is more than there is. Use 100% at most.")
    return number / 100


def _factor(given: object) -> float | None:
    if str(given).lower() == "auto":
        return None
    number, unit = split_quantity(given, "`auto` or a number such as 0.5")
    factor = number / 100 if unit == "%" else number
    if unit not in ("", "%") or not 0.001 <= factor <= 1:
        raise ValueError(
            f"'{given}' is not between 0.001 and 1. The factor is the share of one GPU that one "
            "pipeline books, so lower means more: 1 allows one pipeline, 0.5 two and 0.25 four. "
            "`auto` leaves the count to measurement."
        )
    return factor


def _cores(given: object) -> Amount:
    example = "a share such as 50%, or a whole number of cores"
    number, unit = split_quantity(given, example)
    if unit == "%":
        return Amount(share=_percentage(number, given))
    if unit not in ("", "core", "cores") or not number.is_integer():
        raise ValueError(f"expected {example}, but found '{given}'.")
    return Amount(quantity=number)


def _memory(given: object) -> Amount:
    example = "a share such as 80%, or a size such as 4 GB"
    number, unit = split_quantity(given, example)
    if unit == "%":
        return Amount(share=_percentage(number, given))
    if unit not in _BYTES:
        raise ValueError(f"expected {example}, but found '{given}'.")
    return Amount(quantity=number * _BYTES[unit])


def _show_cores(amount: Amount) -> str | int:
    return int(amount.quantity) if amount.share is None else f"{amount.share * 100:g}%"


def _show_memory(amount: Amount) -> str:
    return f"{amount.quantity / 1e9:g} GB" if amount.share is None else f"{amount.share * 100:g}%"


Factor = Annotated[float | None, PlainValidator(_factor), PlainSerializer(lambda f: f or "auto")]
Cores = Annotated[Amount, PlainValidator(_cores), PlainSerializer(_show_cores)]
Memory = Annotated[Amount, PlainValidator(_memory), PlainSerializer(_show_memory)]
