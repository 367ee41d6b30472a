"""The queue of finished networks that the server has yet to score."""

import math
from collections.abc import Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from server_stub.storage.tables import RunRow, Stage


def unscored(session: Session, most: int) -> Sequence[RunRow]:
    """Some runs of one shape."""
    queue = select(RunRow).filter_by(stage=Stage.SCORING)
    first = session.scalar(queue.limit(1))
    if first is None:
        return []
    return session.scalars(queue.filter_by(shape_id=first.shape_id).limit(most)).all()


def record(session: Session, run_id: int, figures: Mapping[str, float]) -> None:
    """`figures` is keyed by column. Test data never decides a run's status."""
    run = session.get_one(RunRow, run_id)
    if run.stage == Stage.SCORING:
        run.stage = Stage.DONE if math.isfinite(figures["val_loss"]) else Stage.DIVERGED
        for column, figure in figures.items() if run.stage == Stage.DONE else ():
            setattr(run, column, figure if math.isfinite(figure) else None)


def record_failure(session: Session, run_id: int, error: str) -> None:
    run = session.get_one(RunRow, run_id)
    if run.stage == Stage.SCORING:
        run.stage, run.error = Stage.FAILED, error
