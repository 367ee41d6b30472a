"""One device's throughput, from all its pipelines over one common window.

Shapes differ in what a step costs, so a window is compared with others through the shapes that
they share. Each shape's *worth* says how many steps of the first shape one of its own is like.
"""

from collections import defaultdict
from dataclasses import dataclass, field

WINDOW_SECONDS = 30.0
_MOST_SHAPES = 200


@dataclass
class Tally:
    steps: int = 0
    seconds: float = 0.0  # pipelines' time, added up


@dataclass
class Window:
    count: int
    began: float
    family: str = ""
    duty: float = 1.0  # the share of its time in which the device was let compute
    shapes: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def add(self, shape: str, steps: int, seconds: float) -> None:
        self.shapes[shape].steps += steps
        self.shapes[shape].seconds += seconds


def throughput(window: Window, worth: dict[str, float], expected: float | None) -> float | None:
    """The window's steps a second, or None if it has nothing in common with earlier ones.

    Shapes seen for the first time are given the worth that fits. `expected` is what this count
    gave before, if it has been measured.
    """
    tallies = {shape: t for shape, t in window.shapes.items() if t.steps and t.seconds > 0}
    pipelines = window.count / window.duty
    if not tallies:
        return None
    if not worth:
        worth[max(tallies, key=lambda shape: tallies[shape].seconds)] = 1.0
    measured = None
    if known := [shape for shape in tallies if shape in worth]:
        steps = sum(tallies[shape].steps * worth[shape] for shape in known)
        measured = pipelines * steps / sum(tallies[shape].seconds for shape in known)
    if level := measured or expected:
        for shape, tally in tallies.items():
            worth.setdefault(shape, level / pipelines * tally.seconds / tally.steps)
    while len(worth) > _MOST_SHAPES:
        del worth[next(iter(worth))]
    return measured
