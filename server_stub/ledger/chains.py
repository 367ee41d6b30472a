"""A run's chain of segments: moving on from its head, and undoing it."""

from collections.abc import Iterable

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from server_stub.ledger import holding, tally
from server_stub.storage.tables import LeaseRow, RungRow, RunRow, SegmentRow, Stage, Verdict
from workunits.spec.shape import Shape
from workunits.spec.sweep import Halving

_CURVE_ROW_BYTES = 16


def target_after(shape: Shape, halving: object, step: int) -> int:
    """The next step at which a run is scored."""
    rungs = Halving.model_validate(halving).rungs(shape.epochs) if halving is not None else []
    return next((e * shape.epoch_steps for e in rungs if e * shape.epoch_steps > step), shape.steps)


def next_stage(run: RunRow) -> Stage:
    """For a run whose head is believed."""
    if run.ending == "diverged":
        return Stage.DIVERGED
    if run.ending == "finished" or run.head_step == run.target_step:
        return Stage.SCORING
    return Stage.STOPPED if run.shape_row.sweep.cancelled else Stage.WAITING


def reopen(session: Session, run: RunRow) -> None:
    """Let a stopped or failed run go on, from the last state that is still kept."""
    if run.head_states is not None and run.head_bytes is None:
        rewind(session, run, run.head_step)
        return
    with tally.changing(run):
        sweep, run.error = run.shape_row.sweep, None
        run.target_step = target_after(run.shape_row.shape, sweep.halving, run.head_step)
        run.val_loss = run.test_loss = run.val_accuracy = run.test_accuracy = None
        run.stage = next_stage(run)


def rewind(session: Session, run: RunRow, step: int) -> None:
    """Remove every segment from this step on, whoever made it."""
    own = SegmentRow.run_id == run.id
    kept = select(SegmentRow).where(own, SegmentRow.end_step <= step, SegmentRow.size.is_not(None))
    head = session.scalar(kept.order_by(SegmentRow.end_step.desc()).limit(1))
    step, shape, holders = head.end_step if head else 0, run.shape_row.shape, holding.holders([run])
    epochs = step // shape.epoch_steps
    session.execute(delete(SegmentRow).where(own, SegmentRow.start_step >= step))
    session.execute(delete(RungRow).where(RungRow.run_id == run.id, RungRow.epoch > epochs))
    run.curve = (run.curve or b"")[: epochs * _CURVE_ROW_BYTES]
    with session.no_autoflush, tally.changing(run):
        run.head_step, run.ending, run.error = step, None, None
        run.head_states, run.head_bytes = (head.states, head.size) if head else (None, None)
        run.target_step = target_after(shape, run.shape_row.sweep.halving, step)
        run.val_loss = run.test_loss = run.val_accuracy = run.test_accuracy = None
        run.stage, run.lease_id, run.twin_id = next_stage(run), None, None
    holding.close_if_empty(session, holders)


def runs_resting_on(session: Session, lease: LeaseRow) -> Iterable[RunRow]:
    ids = [run_id for run_id, _ in lease.manifest]
    made = select(SegmentRow.run_id).where(
        SegmentRow.run_id.in_(ids), SegmentRow.lease_id == lease.id
    )
    return session.scalars(select(RunRow).where(RunRow.id.in_(made)).order_by(RunRow.id)).all()


def void(session: Session, lease: LeaseRow) -> None:
    """Undo a lease's work, and take its credit back. Those who built on it keep theirs."""
    if lease.credited:
        lease.host.credit_flop = max(0.0, lease.host.credit_flop - lease.credit_flop)
    lease.verdict, lease.credited = Verdict.VOID, False
    for run in runs_resting_on(session, lease):
        rewind(session, run, lease.start_step)
