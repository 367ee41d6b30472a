"""Asynchronous successive halving: a run goes on as soon as it is among the best of its rung.

Nothing waits for a rung to fill, so a slow host holds up only its own runs. A run that isn't
among the best is `stopped`, and goes on after all if later arrivals are worse.
"""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from server_stub.ledger import chains
from server_stub.storage.tables import RungRow, RunRow, ShapeRow, Stage, SweepRow
from workunits.spec.sweep import Halving


def enter(session: Session, shape: ShapeRow, stopped: Sequence[RunRow]) -> None:
    """Runs have been scored, and these of them stand at a rung."""
    epochs = {run: run.head_step // shape.shape.epoch_steps for run in stopped}
    for run, epoch in epochs.items():
        session.merge(
            RungRow(
                run_id=run.id, epoch=epoch, sweep_id=run.sweep_id, loss=run.val_loss, promoted=False
            )
        )
    for epoch in set(epochs.values()):
        promote(session, shape.sweep, epoch)
    keep_going(session, shape.sweep)


def promote(session: Session, sweep: SweepRow, epoch: int) -> None:
    if sweep.cancelled or sweep.error:
        return
    rung = (RungRow.sweep_id == sweep.id, RungRow.epoch == epoch)
    count = session.execute(select(func.count()).where(*rung)).scalar_one()
    places = count // Halving.model_validate(sweep.halving).factor
    best = select(RungRow.run_id).where(*rung).order_by(RungRow.loss, RungRow.run_id).limit(places)
    due = select(RungRow).where(*rung, RungRow.promoted.is_(False), RungRow.run_id.in_(best))
    for entry in session.scalars(due).all():
        _send_on(session, entry)


def keep_going(session: Session, sweep: SweepRow) -> None:
    """However few its runs, a sweep ends with one that has been trained to the end."""
    if sweep.halving is None or sweep.unfinished or sweep.done or sweep.cancelled or sweep.error:
        return
    left = select(RungRow).where(RungRow.sweep_id == sweep.id, RungRow.promoted.is_(False))
    if entry := session.scalar(left.order_by(RungRow.epoch.desc(), RungRow.loss).limit(1)):
        _send_on(session, entry)


def _send_on(session: Session, entry: RungRow) -> None:
    entry.promoted, run = True, session.get_one(RunRow, entry.run_id)
    if run.stage == Stage.STOPPED:
        chains.reopen(session, run)
