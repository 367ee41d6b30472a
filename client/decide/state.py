"""All that the daemon knows. Times are on a monotonic clock."""

from dataclasses import dataclass, field
from enum import StrEnum

from client.decide.meter import Window
from client.decide.readings import CPU, Readings
from client.decide.tuning import Family, Learned
from client.preferences.schema import Preferences
from workunits.wire.messages import Grant


class UnitStage(StrEnum):
    FETCHING = "fetching"
    READY = "ready"
    TRAINING = "training"
    REPORTING = "reporting"


@dataclass
class HeldUnit:
    lease: str
    grant: Grant
    device: str  # the one that it was asked for
    stage: UnitStage = UnitStage.FETCHING
    steps_done: int = 0
    crashes: int = 0  # since it last got further than before
    furthest_steps: int = 0
    settled: bool = False  # the server no longer wants it


@dataclass
class Pipeline:
    id: int
    device: str
    since: float  # when it was last heard, or given an order
    unit: HeldUnit | None = None
    parking: bool = False  # asked to checkpoint its unit and let go of it
    stopping: bool = False  # asked to exit
    killed: bool = False
    warm: bool = False  # it has taken steps since it was last without a unit
    unit_seconds: float = 0.0  # spent on its present unit
    engine: str | None = None
    steps_per_second: float | None = None
    ram_bytes: int | None = None
    device_bytes: int | None = None

    @property
    def working(self) -> bool:
        return self.unit is not None and not (self.parking or self.stopping)


@dataclass(frozen=True)
class Ceiling:
    count: int
    why: str


@dataclass
class Device:
    id: str
    name: str
    learned: Learned = field(default_factory=Learned)
    ceiling: Ceiling = Ceiling(0, "it has not been looked at yet")
    tune: bool = True
    latest: Grant | None = None  # the work whose family is being tuned for
    window: Window | None = None
    problem: str | None = None  # why it can't be used at all
    faults: int = 0  # units in a row that ended in one
    last_fault: str | None = None
    ask_at: float = 0.0

    @property
    def gpu(self) -> bool:
        return self.id != CPU

    @property
    def family(self) -> Family | None:
        return self.learned.family(self.latest, gpu=self.gpu) if self.latest else None

    @property
    def count(self) -> int:
        """How many pipelines should be training."""
        if self.family is None or not self.tune:
            return self.ceiling.count
        return self.family.governor.count(self.ceiling.count)


@dataclass
class HostState:
    preferences: Preferences
    until_idle: bool = False  # exit once the server has no work
    on_demand: bool = False  # the user asked for this work now, and is waiting for it
    remembered: dict[str, Learned] = field(default_factory=dict)  # by device, present or not
    readings: Readings | None = None
    devices: dict[str, Device] = field(default_factory=dict)
    units: dict[str, HeldUnit] = field(default_factory=dict)  # oldest first
    pipelines: dict[int, Pipeline] = field(default_factory=dict)
    pipelines_started: int = 0
    asking_for: str | None = None  # the device whose request for a lease is under way
    server_has_work: bool = True
    beating: bool = False  # a heartbeat is under way
    beat_at: float = 0.0
    trouble: str | None = None  # why transfers are failing
    stopping: bool = False
    failure: str | None = None  # why the daemon gives up

    def pipelines_on(self, device: Device) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines.values() if pipeline.device == device.id]

    def working_on(self, device: Device) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines_on(device) if pipeline.working]

    @property
    def total_count(self) -> int:
        return sum(device.count for device in self.devices.values())
