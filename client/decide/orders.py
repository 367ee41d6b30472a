"""What the daemon's decisions tell its shell to do."""

from dataclasses import dataclass

from workunits.wire.messages import Fault, Grant, Heartbeat, LeaseRequest


@dataclass(frozen=True)
class RequestLease:
    device: str
    request: LeaseRequest


@dataclass(frozen=True)
class FetchUnit:
    lease: str
    grant: Grant


@dataclass(frozen=True)
class ReportUnit:
    lease: str
    fault: Fault | None = None


@dataclass(frozen=True)
class DropUnit:
    lease: str


@dataclass(frozen=True)
class SendHeartbeat:
    beat: Heartbeat


@dataclass(frozen=True)
class StartPipeline:
    pipeline: int
    device: str


@dataclass(frozen=True)
class TrainUnit:
    pipeline: int
    lease: str
    grant: Grant


@dataclass(frozen=True)
class ParkPipeline:
    pipeline: int


@dataclass(frozen=True)
class StopPipeline:
    pipeline: int


@dataclass(frozen=True)
class KillPipeline:
    pipeline: int


@dataclass(frozen=True)
class SaveLearned:
    pass


@dataclass(frozen=True)
class Exit:
    failure: str | None


TransferOrder = RequestLease | FetchUnit | ReportUnit | SendHeartbeat
PipelineOrder = StartPipeline | TrainUnit | ParkPipeline | StopPipeline | KillPipeline
Order = TransferOrder | PipelineOrder | DropUnit | SaveLearned | Exit
