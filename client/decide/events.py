"""Facts that reach the daemon's decisions."""

from dataclasses import dataclass

from client.decide.readings import Readings
from client.pipeline.protocol import Note
from workunits.wire.messages import Fault, Grant, HeartbeatReply


@dataclass(frozen=True)
class HostRead:
    readings: Readings


@dataclass(frozen=True)
class StopRequested:
    failure: str | None = None


@dataclass(frozen=True)
class UnitFound:
    """A unit was in the store at start."""

    lease: str
    grant: Grant
    device: str
    ended: bool


@dataclass(frozen=True)
class LeaseGranted:
    lease: str
    grant: Grant


@dataclass(frozen=True)
class LeaseDenied:
    retry_seconds: float


@dataclass(frozen=True)
class UnitFetched:
    lease: str


@dataclass(frozen=True)
class FetchFailed:
    lease: str
    fault: Fault


@dataclass(frozen=True)
class ReportDelivered:
    lease: str


@dataclass(frozen=True)
class HeartbeatAnswered:
    reply: HeartbeatReply


@dataclass(frozen=True)
class TransferFailed:
    """It will be tried again."""

    problem: str


@dataclass(frozen=True)
class PipelineSpoke:
    pipeline: int
    note: Note


@dataclass(frozen=True)
class PipelineExited:
    pipeline: int
    how: str


TransferEvent = (
    LeaseGranted | LeaseDenied | UnitFetched | FetchFailed | ReportDelivered | HeartbeatAnswered
)
Event = (
    HostRead
    | StopRequested
    | UnitFound
    | TransferEvent
    | TransferFailed
    | PipelineSpoke
    | PipelineExited
)
