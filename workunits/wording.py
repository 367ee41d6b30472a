"""Quantities, for a person."""


def _scaled(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if value < 999.5 or prefix == "E":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def show_flop(flop: float) -> str:
    return _scaled(flop, "FLOP")


def show_bytes(count: float) -> str:
    return _scaled(count, "B")


def show_seconds(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
