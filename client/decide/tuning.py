"""What a device has learned: for each family of shapes, a governor and the memory needed."""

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
_BARE_BYTES = {False: 300_000_000, True: 600_000_000}  # of a pipeline; by whether it is a GPU's
_LIMIT_WINDOWS = 2880  # a day's work, after which whatever crowded the device may have gone


@dataclass
class Limit:
    """A count that went wrong isn't tried again for a while."""

    count: int
    why: str
    windows: int = _LIMIT_WINDOWS


@dataclass
class Family:
    governor: Governor
    step_flop: int
    worth: dict[str, float] = field(default_factory=dict)
    pipeline_bytes: int = 0  # the most that a pipeline was measured to take on the device
    run_bytes: int = 1  # the server's estimate for the shape that took that
    flop_per_second: float | None = None  # one pipeline's
    most_width: int | None = None  # since a wider stack ran out of memory
    limit: Limit | None = None

    def observe(self, window: meter.Window, ceiling: int) -> None:
        if self.limit is not None:
            self.limit.windows -= 1
            self.limit = self.limit if self.limit.windows > 0 else None
        point = self.governor.curve.get(window.count)
        measured = meter.throughput(window, self.worth, point.throughput if point else None)
        if measured is not None:
            self.governor.observe(window.count, measured, ceiling)
        elif point is None:
            self.governor.probe = None  # Go back to a measured count, and learn the worths there.
            if window.count == self.governor.count(ceiling):
                self.governor.curve.clear()  # There is none to go back to.
                self.worth.clear()

    def measure_memory(self, grant: Grant, used_bytes: int) -> None:
        if used_bytes > self.pipeline_bytes:
            self.pipeline_bytes, self.run_bytes = used_bytes, max(1, grant.run_bytes)


@dataclass
class Learned:
    """Kept across restarts."""

    families: dict[str, Family] = field(default_factory=dict)
    flop_per_second: float = 2e10  # one pipeline's; a guess until there is a measurement
    stack_width: int = 4
    ram_bytes: int = 0  # of the host's, for one pipeline
    too_large_bytes: int | None = None  # the estimate of a run that didn't fit even alone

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

    def measured(self, grant: Grant) -> Family | None:
        family = self.families.get(grant.family)
        return family if family and family.pipeline_bytes else None

    def bytes_for(self, grant: Grant | None, *, gpu: bool) -> int:
        """What a pipeline would take on the device: as measured, or else the least it could."""
        if grant is None:
            return _BARE_BYTES[gpu]
        if (family := self.measured(grant)) is None:
            return _BARE_BYTES[gpu] + grant.run_bytes
        growing = max(0, family.pipeline_bytes - _BARE_BYTES[gpu])
        return family.pipeline_bytes + int(growing * max(0, grant.run_bytes / family.run_bytes - 1))

    def most_run_bytes(self, memory_bytes: int, *, gpu: bool) -> int:
        """The largest estimate of a run that could fit in this much."""
        most = max(0, memory_bytes - _BARE_BYTES[gpu])
        return most if self.too_large_bytes is None else max(0, min(most, self.too_large_bytes - 1))

    def speed_for(self, grant: Grant) -> float:
        family = self.families.get(grant.family)
        return (family and family.flop_per_second) or self.flop_per_second
