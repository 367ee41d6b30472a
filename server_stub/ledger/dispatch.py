"""Which waiting runs make up the next unit."""

import math
from collections.abc import Sequence

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from server_stub.storage.tables import HostRow, RunRow, ShapeRow, Stage
from workunits.wire.messages import LeaseRequest

MAX_UNIT_RUNS = 1024
MAX_UNIT_BYTES = 64_000_000  # of states, unless one run alone has more
_PRESENT_SECONDS = 300  # a host silent for longer is no longer waited for


def choose_runs(session: Session, request: LeaseRequest, now: float) -> Sequence[RunRow]:
    """Runs of one shape that stand at one step, or none."""
    shape_row = _choose_shape(session, request)
    if shape_row is None:
        return []
    waiting = select(RunRow).filter_by(stage=Stage.WAITING, shape_id=shape_row.id)
    # Finish what was begun first, so that results come in all through a sweep.
    first = session.scalars(waiting.order_by(RunRow.head_step.desc()).limit(1)).one()
    shape = shape_row.shape
    run_flop = (first.target_step - first.head_step) * shape.step_flop
    most = min(
        int(request.seconds * request.flop_per_second / run_flop),
        MAX_UNIT_BYTES // shape.state_bytes,
        MAX_UNIT_RUNS,
    )
    width = _spread(session, shape_row.sweep_id, max(1, most), request.stack_width, now)
    alike = waiting.filter_by(head_step=first.head_step, target_step=first.target_step)
    return session.scalars(alike.order_by(RunRow.id).limit(width)).all()


def _choose_shape(session: Session, request: LeaseRequest) -> ShapeRow | None:
    offered = set(request.features)
    needs = session.scalars(select(ShapeRow.needs).distinct())
    possible = select(ShapeRow).where(
        ShapeRow.needs.in_([need for need in needs if offered.issuperset(need.split())]),
        exists().where(RunRow.stage == Stage.WAITING, RunRow.shape_id == ShapeRow.id),
    )
    oldest = session.scalar(possible.order_by(ShapeRow.id).limit(1))
    if oldest is None:
        return None
    # A host's preference never lets a younger sweep overtake.
    preferred = possible.filter_by(sweep_id=oldest.sweep_id, key=request.preferred_shape)
    return session.scalar(preferred) or oldest


def _spread(session: Session, sweep_id: int, most: int, stack_width: int, now: float) -> int:
    """How many runs to give, so that a sweep reaches every pipeline and they end together.

    No unit is more than an equal share. Units then shrink with what is left, but not below the
    stack that the host trains efficiently.
    """
    pipelines = max(1, present(session, now)[1])
    enough = 2 * most * pipelines  # counting further would change nothing
    waiting = _count(session, sweep_id, Stage.WAITING, enough)
    running = _count(session, sweep_id, Stage.RUNNING, enough)
    shrinking = max(stack_width, math.ceil(waiting / (2 * pipelines)))
    width = min(most, math.ceil((waiting + running) / pipelines), shrinking)
    return width - width % stack_width if width > stack_width else width


def _count(session: Session, sweep_id: int, stage: Stage, limit: int) -> int:
    some = select(RunRow.id).filter_by(sweep_id=sweep_id, stage=stage).limit(limit).subquery()
    return session.execute(select(func.count()).select_from(some)).scalar_one()


def present(session: Session, now: float) -> tuple[int, int]:
    """How many hosts have been heard lately, and how many pipelines they have."""
    lately = HostRow.seen_at > now - _PRESENT_SECONDS
    hosts, pipelines = session.execute(
        select(func.count(), func.sum(HostRow.pipelines)).where(lately)
    ).one()
    return hosts, int(pipelines or 0)
