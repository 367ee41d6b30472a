"""Every change of a run's stage or steps goes through here, which keeps its sweep's counts.

With those, no request has to count a million rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from server_stub.storage.tables import RunRow, ShapeRow, Stage, SweepRow

UNDER_WAY = (Stage.WAITING, Stage.RUNNING)


@contextmanager
def changing(run: RunRow) -> Iterator[None]:
    shape = run.shape_row
    sweep, (stage, target, done) = shape.sweep, _standing(run)
    yield
    new_stage, new_target, new_done = _standing(run)
    if new_stage != stage:
        setattr(sweep, stage, getattr(sweep, stage) - 1)
        setattr(sweep, new_stage, getattr(sweep, new_stage) + 1)
        shape.waiting += (new_stage == Stage.WAITING) - (stage == Stage.WAITING)
        run.due_at, run.attempts = 0.0 if new_stage == Stage.SCORING else None, 0
    if (new_target, new_done) != (target, done):
        sweep.steps += new_target - target
        sweep.steps_done += new_done - done


def move(run: RunRow, stage: Stage, lease_id: str | None = None) -> None:
    with changing(run):
        run.stage, run.lease_id, run.twin_id = stage, lease_id, None


def _standing(run: RunRow) -> tuple[str, int, int]:
    return run.stage, run.target_step, run.head_step if run.stage in UNDER_WAY else run.target_step


def recount(session: Session, sweep: SweepRow) -> None:
    """After a change to many runs at once."""
    counts, sweep.steps, sweep.steps_done = dict.fromkeys(Stage, 0), 0, 0
    for stage, count, target, head in session.execute(
        select(RunRow.stage, func.count(), func.sum(RunRow.target_step), func.sum(RunRow.head_step))
        .filter_by(sweep_id=sweep.id)
        .group_by(RunRow.stage)
    ).all():
        counts[Stage(stage)] = count
        sweep.steps += int(target)
        sweep.steps_done += int(head if stage in UNDER_WAY else target)
    for stage, count in counts.items():
        setattr(sweep, stage, count)
    waiting = select(func.count()).where(
        RunRow.shape_id == ShapeRow.id, RunRow.stage == Stage.WAITING
    )
    session.execute(
        update(ShapeRow).filter_by(sweep_id=sweep.id).values(waiting=waiting.scalar_subquery())
    )
