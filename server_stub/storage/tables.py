"""The schema. Times are seconds since 1970; files are named by their SHA-256."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    UniqueConstraint,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from workunits.spec.shape import Run, Shape

# Only an INTEGER key counts by itself on SQLite.
Id = Annotated[int, mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)]
Json = dict[str, Any]


class Table(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {Json: JSON, int: BigInteger, float: Double}


class Stage(StrEnum):
    """Where a run stands. Researchers see `scoring` as `running`."""

    WAITING = "waiting"
    RUNNING = "running"
    SCORING = "scoring"
    DONE = "done"
    DIVERGED = "diverged"
    FAILED = "failed"


class AccountRow(Table):
    __tablename__ = "accounts"
    __table_args__ = (CheckConstraint("role IN ('admin', 'researcher')", name="role"),)
    id: Mapped[Id]
    name: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str]
    token_hash: Mapped[str] = mapped_column(unique=True)


class InviteRow(Table):
    __tablename__ = "invites"
    id: Mapped[Id]
    name: Mapped[str] = mapped_column(unique=True)
    code_hash: Mapped[str] = mapped_column(unique=True)


class HostRow(Table):
    __tablename__ = "hosts"
    id: Mapped[Id]
    name: Mapped[str]
    token_hash: Mapped[str] = mapped_column(unique=True)
    invite_id: Mapped[int] = mapped_column(ForeignKey("invites.id"))
    pipelines: Mapped[int] = mapped_column(default=1)
    seen_at: Mapped[float] = mapped_column(index=True)


class SweepRow(Table):
    __tablename__ = "sweeps"
    __table_args__ = (UniqueConstraint("owner_id", "name"),)
    id: Mapped[Id]
    owner_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    name: Mapped[str]
    spec: Mapped[Json]  # SweepSpec
    data: Mapped[Json]  # DatasetInfo
    dataset: Mapped[str]
    test_dataset: Mapped[str | None]
    test_contents: Mapped[str | None]
    created_at: Mapped[float]


class ShapeRow(Table):
    __tablename__ = "shapes"
    __table_args__ = (UniqueConstraint("sweep_id", "key"),)
    id: Mapped[Id]
    sweep_id: Mapped[int] = mapped_column(ForeignKey("sweeps.id"))
    key: Mapped[str] = mapped_column(index=True)
    spec: Mapped[Json]
    needs: Mapped[str]  # `Shape.features`, sorted and joined by spaces
    sweep: Mapped[SweepRow] = relationship()

    @property
    def shape(self) -> Shape:
        return Shape.model_validate(self.spec)


class RunRow(Table):
    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("sweep_id", "key"),
        CheckConstraint("(stage = 'running') = (lease_id IS NOT NULL)", name="leased_if_running"),
        CheckConstraint("(head_step = 0) = (head_states IS NULL)", name="head_has_a_state"),
        CheckConstraint("head_step BETWEEN 0 AND target_step", name="head_within_target"),
        Index(None, "stage", "shape_id", "head_step", "id"),
        Index(None, "sweep_id", "stage"),
        Index(None, "sweep_id", "id"),
    )
    id: Mapped[Id]
    sweep_id: Mapped[int] = mapped_column(ForeignKey("sweeps.id"))
    shape_id: Mapped[int] = mapped_column(ForeignKey("shapes.id"))
    key: Mapped[str]
    seed: Mapped[int]
    lr: Mapped[float]
    weight_decay: Mapped[float]
    parameters: Mapped[Json]
    stage: Mapped[str] = mapped_column(default=Stage.WAITING)
    target_step: Mapped[int]
    head_step: Mapped[int] = mapped_column(default=0)
    head_states: Mapped[str | None]
    lease_id: Mapped[str | None] = mapped_column(ForeignKey("leases.id"))
    failures: Mapped[int] = mapped_column(default=0)
    error: Mapped[str | None]
    train_loss: Mapped[float | None]
    val_loss: Mapped[float | None]
    test_loss: Mapped[float | None]
    val_accuracy: Mapped[float | None]
    test_accuracy: Mapped[float | None]
    shape_row: Mapped[ShapeRow] = relationship()

    @property
    def run(self) -> Run:
        return Run(key=self.key, seed=self.seed, lr=self.lr, weight_decay=self.weight_decay)


class LeaseRow(Table):
    __tablename__ = "leases"
    __table_args__ = (Index(None, "stage", "deadline"), Index(None, "host_id", "stage"))
    id: Mapped[str] = mapped_column(primary_key=True)
    host_id: Mapped[int] = mapped_column(ForeignKey("hosts.id"))
    shape_id: Mapped[int] = mapped_column(ForeignKey("shapes.id"))
    stage: Mapped[str]  # open, expired or reported
    start_step: Mapped[int]
    target_step: Mapped[int]
    steps_done: Mapped[int] = mapped_column(default=0)
    deadline: Mapped[float]
    accepted: Mapped[int] = mapped_column(default=0)
    fault: Mapped[str | None]
    shape_row: Mapped[ShapeRow] = relationship()
    manifest: Mapped[list["ManifestRow"]] = relationship(order_by="ManifestRow.run_id")


class ManifestRow(Table):
    """One run of a lease, and the head that the run had then."""

    __tablename__ = "manifests"
    lease_id: Mapped[str] = mapped_column(ForeignKey("leases.id"), primary_key=True)
    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    start_states: Mapped[str | None]
    run_row: Mapped[RunRow] = relationship(lazy="joined", innerjoin=True)


class SegmentRow(Table):
    """An accepted segment. The key lets only one start from any step of a run."""

    __tablename__ = "segments"
    __table_args__ = (CheckConstraint("end_step > start_step", name="moves_forward"),)
    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    start_step: Mapped[int] = mapped_column(primary_key=True)
    end_step: Mapped[int]
    lease_id: Mapped[str] = mapped_column(ForeignKey("leases.id"))
    states: Mapped[str]
