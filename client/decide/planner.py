"""Places jobs on devices all together, where placing them one at a time would strand some.

A plan is better if, in this order, it runs more of the urgent jobs, runs more jobs, moves fewer
from their devices, favours earlier deadlines, and takes less time in all. Memory is never pooled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_MOST_NODES = 20_000  # after which the best plan so far will do

Score = tuple[float, ...]
_NOTHING: Score = (0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Fit:
    memory_bytes: int
    seconds: float


@dataclass(frozen=True)
class Job:
    id: str
    fits: Mapping[str, Fit]  # on each device that may run it
    slack_seconds: float  # until its deadline
    home: str | None = None  # where it is under way
    running: bool = False  # and so it must be placed

    @property
    def urgent(self) -> bool:
        return self.slack_seconds < min(fit.seconds for fit in self.fits.values())


@dataclass(frozen=True)
class Room:
    pipelines: int
    memory_bytes: int


def gain(job: Job, device: str) -> Score:
    moved = job.home not in (None, device)
    return (job.urgent, 1, -moved, -round(job.slack_seconds), -job.fits[device].seconds)


def plan(jobs: Sequence[Job], rooms: Mapping[str, Room]) -> dict[str, str]:
    """The device of each job that should run now. Empty if the running ones can't all fit."""
    return _Search([job for job in jobs if job.fits], rooms).run()


def _add(a: Score, b: Score) -> Score:
    return tuple(x + y for x, y in zip(a, b, strict=True))


class _Search:
    """Branch and bound. Its first descent is the greedy plan, which is mostly the best."""

    def __init__(self, jobs: list[Job], rooms: Mapping[str, Room]) -> None:
        self._gains = {job.id: {device: gain(job, device) for device in job.fits} for job in jobs}
        best = {job.id: max(self._gains[job.id].values()) for job in jobs}
        self._jobs = sorted(jobs, key=lambda job: (job.running, best[job.id]), reverse=True)
        self._best_gains = [best[job.id] for job in self._jobs]
        self._slots = {device: room.pipelines for device, room in rooms.items()}
        self._memory = {device: room.memory_bytes for device, room in rooms.items()}
        self._placed: dict[str, str] = {}
        self._plan: dict[str, str] = {}
        self._score: Score | None = None
        self._nodes = 0

    def run(self) -> dict[str, str]:
        self._descend(0, _NOTHING)
        return self._plan

    def _descend(self, start: int, score: Score) -> None:
        """Choose the next job to place. Those before it are passed over."""
        for index in range(start, len(self._jobs)):
            self._nodes += 1
            if self._nodes > _MOST_NODES or not self._promising(index, score):
                break
            job = self._jobs[index]
            for device, own in sorted(
                self._gains[job.id].items(), key=lambda e: e[1], reverse=True
            ):
                if (
                    self._slots[device] > 0
                    and job.fits[device].memory_bytes <= self._memory[device]
                ):
                    self._book(job, device, 1)
                    self._descend(index + 1, _add(score, own))
                    self._book(job, device, -1)
            if job.running:
                return
        complete = start == len(self._jobs) or not self._jobs[start].running
        if complete and (self._score is None or score > self._score):
            self._score, self._plan = score, dict(self._placed)

    def _promising(self, index: int, score: Score) -> bool:
        if self._score is None:
            return True
        for own in sorted(self._best_gains[index:], reverse=True)[: sum(self._slots.values())]:
            score = _add(score, own)
        return score > self._score

    def _book(self, job: Job, device: str, count: int) -> None:
        self._slots[device] -= count
        self._memory[device] -= count * job.fits[device].memory_bytes
        if count > 0:
            self._placed[job.id] = device
        else:
            del self._placed[job.id]
