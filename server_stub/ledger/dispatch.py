"""Which runs make up a host's next unit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, select, text
from sqlalchemy.orm import Session, joinedload

from server_stub.ledger import holding, trust
from server_stub.storage.tables import (
    HostRow,
    LeaseRow,
    LeaseStage,
    ProjectRow,
    RunRow,
    ShapeRow,
    Stage,
    SweepRow,
)
from workunits.wire.messages import MAX_UNIT_RUNS, LeaseRequest

MAX_UNIT_BYTES = 64_000_000  # of states, unless one run alone has more
TWIN_SECONDS = 30.0  # that a lease has its runs to itself
_AFFINITY_UNITS = 2  # how far ahead of their share a researcher may get, to spare a download
_TWIN_CANDIDATES = 20

# Written out, since a database uses a partial index only for its very words.
_ACTIVE = select(SweepRow).where(text("waiting > 0")).options(joinedload(SweepRow.owner))
_SHAPES = (
    select(ShapeRow)
    .where(
        ShapeRow.sweep_id == bindparam("sweep"),
        text("waiting > 0"),
        ShapeRow.run_bytes <= bindparam("memory"),
        ShapeRow.state_bytes <= bindparam("disk"),
    )
    .order_by(ShapeRow.id)
    .limit(1)
)
_WAITING = select(RunRow).where(
    RunRow.shape_id == bindparam("shape"), RunRow.stage == Stage.WAITING
)
# What was begun is finished first, so that results come in all through a sweep.
_FURTHEST = _WAITING.order_by(RunRow.head_step.desc()).limit(1)
_ALIKE = (
    _WAITING.where(RunRow.head_step == bindparam("step"))
    .order_by(RunRow.id)
    .limit(bindparam("width"))
)


@dataclass(frozen=True)
class Asker:
    host: HostRow
    request: LeaseRequest
    now: float

    def disk_for(self, sweep: SweepRow) -> int:
        """What is left for a unit's own files."""
        has = sweep.dataset in self.request.datasets
        return self.request.disk_bytes - (0 if has else sweep.dataset_bytes)

    def may_see(self, sweep: SweepRow) -> bool:
        return set(sweep.tags) <= set(self.host.tags)

    def rests(self, sweep: SweepRow) -> bool:
        return trust.setback_seconds(self.host, sweep.id, self.now) > 0

    def can_train(self, shape: ShapeRow) -> bool:
        understood = set(self.request.features).issuperset(shape.needs.split())
        return understood and shape.run_bytes <= self.request.memory_bytes


def active_sweeps(session: Session) -> Sequence[SweepRow]:
    return session.scalars(_ACTIVE).all()


def choose_runs(session: Session, whole: ProjectRow, asker: Asker) -> Sequence[RunRow]:
    """Runs of one shape that stand at one step, or none."""
    for sweep in _in_turn(active_sweeps(session), whole, asker):
        if (shape := _choose_shape(session, sweep, asker)) is None:
            continue
        first = session.scalars(_FURTHEST, {"shape": shape.id}).one()
        width = _spread(sweep, whole, _most_runs(first, asker), asker.request)
        alike = {"shape": shape.id, "step": first.head_step, "width": width}
        if runs := _fitting(session.scalars(_ALIKE, alike).all(), asker):
            _charge(sweep, whole, runs, asker.request)
            return runs
    return []


def _in_turn(sweeps: Sequence[SweepRow], whole: ProjectRow, asker: Asker) -> list[SweepRow]:
    """The researcher who has been served least; then their priority, a held dataset, and age."""

    def held(sweep: SweepRow) -> bool:
        return sweep.dataset in asker.request.datasets

    possible = [sweep for sweep in sweeps if asker.may_see(sweep) and not asker.rests(sweep)]
    possible.sort(key=lambda sweep: (-sweep.priority, not held(sweep), sweep.id))
    claims: dict[int, float] = {}
    for sweep in possible:
        lead = _AFFINITY_UNITS * sweep.owner.last_unit_flop * held(sweep)
        claims.setdefault(sweep.owner_id, max(sweep.owner.served_flop, whole.served_flop) - lead)
    return sorted(possible, key=lambda sweep: claims[sweep.owner_id])


def _charge(
    sweep: SweepRow, whole: ProjectRow, runs: Sequence[RunRow], asked: LeaseRequest
) -> None:
    """Time spent with no work queued earns a researcher nothing."""
    owner, flop = (
        sweep.owner,
        min(len(runs) * _run_flop(runs[0]), asked.seconds * asked.flop_per_second),
    )
    start = max(owner.served_flop, whole.served_flop)
    whole.served_flop = max(whole.served_flop, start - _AFFINITY_UNITS * owner.last_unit_flop)
    owner.served_flop, owner.last_unit_flop = start + flop, flop


def _choose_shape(session: Session, sweep: SweepRow, asker: Asker) -> ShapeRow | None:
    fitting, key = _SHAPES, asker.request.preferred_shape
    limits = {
        "sweep": sweep.id,
        "memory": asker.request.memory_bytes,
        "disk": asker.disk_for(sweep) // 2,
    }
    if (
        key
        and (shape := session.scalar(fitting.where(ShapeRow.key == key), limits))
        and asker.can_train(shape)
    ):
        return shape
    while (shape := session.scalar(fitting, limits)) is not None:
        if asker.can_train(shape):
            return shape
        fitting = fitting.where(ShapeRow.needs != shape.needs)
    return None


def _run_flop(run: RunRow) -> int:
    return (run.target_step - run.head_step) * run.shape_row.shape.step_flop


def _most_runs(run: RunRow, asker: Asker) -> int:
    in_time = int(asker.request.seconds * asker.request.flop_per_second / _run_flop(run))
    return max(1, min(in_time, MAX_UNIT_BYTES // run.shape_row.state_bytes, MAX_UNIT_RUNS))


def _spread(sweep: SweepRow, whole: ProjectRow, most: int, request: LeaseRequest) -> int:
    """How many runs to give, so that a sweep reaches every pipeline and they end together.

    No unit is more than an equal share. Units then shrink with what is left, but not below the
    stack that the host trains efficiently.
    """
    pipelines, stack = max(1, whole.pipelines), request.stack_width
    shrinking = max(stack, math.ceil(sweep.waiting / (2 * pipelines)))
    width = min(most, math.ceil((sweep.waiting + sweep.running) / pipelines), shrinking)
    return width - width % stack if width > stack else width


def _fitting(runs: Sequence[RunRow], asker: Asker) -> Sequence[RunRow]:
    """As many as the host has the disk for, with the files that they start from."""
    shape = runs[0].shape_row
    room, files = asker.disk_for(shape.sweep), set()
    for count, run in enumerate(runs):
        room -= 2 * shape.state_bytes + (0 if run.head_states in files else run.head_bytes or 0)
        files.add(run.head_states)
        if room < 0:
            return runs[:count]
    return runs


def choose_twins(session: Session, asker: Asker) -> Sequence[RunRow]:
    """For a host that would idle: the runs that another has held longest."""
    for lease in _oldest_leases(session, asker):
        shape = lease.shape_row
        if asker.may_see(shape.sweep) and not asker.rests(shape.sweep) and asker.can_train(shape):
            runs = holding.runs_of(session, lease)
            alone = [run for run in runs if run.lease_id == lease.id and run.twin_id is None]
            # The holder works from the front, so the twin takes from the back.
            taken = _fitting(alone[-_most_runs(alone[0], asker) :], asker) if alone else []
            lease.twinned = len(taken) == len(alone)
            if taken:
                return taken
    return []


def _oldest_leases(session: Session, asker: Asker) -> Iterator[LeaseRow]:
    old = select(LeaseRow).where(
        LeaseRow.stage == LeaseStage.OPEN,
        LeaseRow.twinned.is_(False),
        LeaseRow.granted_at < asker.now - TWIN_SECONDS,
        LeaseRow.host_id != asker.host.id,
    )
    yield from session.scalars(old.order_by(LeaseRow.granted_at).limit(_TWIN_CANDIDATES)).all()
