"""The protocol's messages. Unknown fields are ignored, so that either side may be the newer."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from workunits.spec.shape import Task
from workunits.spec.sweep import SweepSpec

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
LeaseId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Word = Annotated[str, Field(max_length=200)]
Tally = Annotated[int, Field(ge=0, lt=2**63)]

HASH_HEADER = "X-Content-SHA256"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


# A host and the server


class JoinRequest(Message):
    invite: Word
    token: Word = Field(min_length=32)  # the host picks it, so that joining may be repeated
    name: Word


class Joined(Message):
    host: int


class LeaseRequest(Message):
    features: list[Word] = Field(max_length=1000)
    seconds: float = Field(gt=0, le=1e6)  # how long the work should last
    flop_per_second: float = Field(gt=0, le=1e18)  # one pipeline's speed
    pipelines: int = Field(ge=1, le=100_000)  # on the whole host
    stack_width: int = Field(default=1, ge=1, le=100_000)  # narrower units waste the device
    preferred_shape: Word | None = None


class Grant(Message):
    """What the daemon must know of a unit, for it never opens one."""

    sweep: Word
    shape: Word
    family: Word
    runs: Tally
    steps: Tally  # over all runs
    step_flop: Tally = Field(gt=0)
    dataset: Sha256
    starts: list[Sha256]


class Fault(Message):
    """Why a unit ended early. Only a fault of the run's own counts against the run."""

    owner: Literal["host", "run", "network", "volunteer"]
    message: str = Field(max_length=2000)

    @classmethod
    def of(cls, owner: Literal["host", "run", "network", "volunteer"], cause: object) -> "Fault":
        named = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else str(cause)
        return cls(owner=owner, message=named[:2000])


class Report(Message):
    """Success, hand-back and failure alike: whatever `states` doesn't finish goes back."""

    states: Sha256 | None = None
    fault: Fault | None = None


class Receipt(Message):
    accepted: int  # the segments that extended a run


class Heartbeat(Message):
    steps_done: dict[LeaseId, Tally] = Field(max_length=10_000)
    pipelines: int = Field(ge=0, le=100_000)


class HeartbeatReply(Message):
    settled: list[LeaseId]  # nothing that the host does on these can count any more
    next_seconds: float = Field(gt=0, le=86_400)


# A researcher and the server

RunStatus = Literal["waiting", "running", "done", "diverged", "stopped", "failed"]


class Submission(Message):
    sweep: SweepSpec
    dataset: Sha256
    test_dataset: Sha256 | None = None


class Submitted(Message):
    added: int
    runs: int


class SweepProgress(Message):
    name: str
    task: Task
    parameters: list[str]
    runs: dict[RunStatus, int]
    steps: int
    steps_done: int
    hosts: int  # that hold some of it now

    @property
    def unfinished(self) -> int:
        return self.runs.get("waiting", 0) + self.runs.get("running", 0)


class RunResult(Message):
    """One run. The validation and test figures are the server's own."""

    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    status: RunStatus
    seed: int
    parameters: dict[str, JsonValue]
    epochs_trained: int
    train_loss: float | None = None
    val_loss: float | None = None
    test_loss: float | None = None
    val_accuracy: float | None = None
    test_accuracy: float | None = None
    error: str | None = None
    curve: list[tuple[float | None, float | None]] = Field(default_factory=list)


class RunPage(Message):
    runs: list[RunResult]
    next: int | None  # the `after` that asks for the following page
