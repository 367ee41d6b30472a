"""What a device has learned: a governor for each family of shapes, fed by windows."""

import math
from dataclasses import dataclass, field

from client.decide import meter
from client.decide.governor import Governor
from workunits.wire.messages import Grant

_GPU_STARTING_COUNT = 4
_CPU_STARTING_COUNT = 1_000_000  # that is, its ceiling
# More cores are nearly always faster, so a short job shouldn't pay for finding that out.
_CPU_PATIENCE_WINDOWS = 20
_MOST_FAMILIES = 50


@dataclass
class Family:
    governor: Governor
    step_flop: int
    worth: dict[str, float] = field(default_factory=dict)

    def observe(self, window: meter.Window, ceiling: int) -> None:
        point = self.governor.curve.get(window.count)
        measured = meter.throughput(window, self.worth, point.throughput if point else None)
        if measured is not None:
            self.governor.observe(window.count, measured, ceiling)
        elif point is None:
            self.governor.probe = None  # Go back to a measured count, and learn the worths there.
            if window.count == self.governor.count(ceiling):
                self.governor.curve.clear()  # There is none to go back to.
                self.worth.clear()


@dataclass
class Learned:
    """Kept across restarts."""

    families: dict[str, Family] = field(default_factory=dict)
    flop_per_second: float = 5e9  # one pipeline's; a guess until there is a measurement
    stack_width: int = 32

    def family(self, grant: Grant, *, gpu: bool) -> Family:
        """A new family starts from the count of the nearest in arithmetic."""
        if grant.family not in self.families:
            nearest = min(
                (family for family in self.families.values() if family.governor.curve),
                key=lambda family: abs(math.log(family.step_flop / grant.step_flop)),
                default=None,
            )
            start = _GPU_STARTING_COUNT if gpu else _CPU_STARTING_COUNT
            governor = Governor(
                choice=nearest.governor.choice if nearest else start,
                patience_windows=0 if gpu else _CPU_PATIENCE_WINDOWS,
            )
            if len(self.families) >= _MOST_FAMILIES:
                del self.families[next(iter(self.families))]
            self.families[grant.family] = Family(governor, grant.step_flop)
        return self.families[grant.family]
