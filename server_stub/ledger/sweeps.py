"""Taking sweeps in, and telling how far they are."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from sqlalchemy import func, insert, select
from sqlalchemy.orm import Session

from server_stub.errors import ConflictError, NotFoundError
from server_stub.storage.tables import LeaseRow, RunRow, ShapeRow, Stage, SweepRow
from workunits.errors import suggest
from workunits.spec.data import DatasetInfo
from workunits.spec.expansion import PlannedRun
from workunits.spec.sweep import SweepSpec
from workunits.wire.messages import RunStatus, Submission, Submitted, SweepProgress


def register(
    session: Session,
    owner_id: int,
    submission: Submission,
    data: DatasetInfo,
    test_data: DatasetInfo | None,
    now: float,
) -> SweepRow:
    """The sweep's row: a new one, or the one that this submission repeats or widens."""
    spec = submission.sweep
    offered = SweepRow(
        owner_id=owner_id,
        name=spec.name,
        spec=spec.model_dump(mode="json", exclude_defaults=True),
        data=data.model_dump(mode="json"),
        dataset=submission.dataset,
        test_dataset=submission.test_dataset,
        test_contents=test_data.contents if test_data else None,
        created_at=now,
    )
    sweep = session.scalar(select(SweepRow).filter_by(owner_id=owner_id, name=spec.name))
    if sweep is None:
        session.add(offered)
        session.flush()
        return offered
    before, after = _fixed_parts(sweep), _fixed_parts(offered)
    if changed := [part for part in before if before[part] != after[part]]:
        raise ConflictError(
            f"A sweep named '{spec.name}' exists, with other `{changed[0]}`. Only `parameters`, "
            "`samples` and `seeds` can change. Give this sweep a new name."
        )
    sweep.spec = offered.spec
    return sweep


def _fixed_parts(sweep: SweepRow) -> dict[str, object]:
    """Were these to change, the results could not tell the old runs from the new."""
    spec = SweepSpec.model_validate(sweep.spec)
    data = (sweep.data["contents"], sweep.test_contents)
    return {"task": spec.task, "data": data, "model": spec.model, "training": spec.training}


def add_runs(session: Session, sweep: SweepRow, planned: Sequence[PlannedRun]) -> Submitted:
    """Add those of the runs that the sweep doesn't have."""
    known = set(session.scalars(select(RunRow.key).filter_by(sweep_id=sweep.id)))
    new = [plan for plan in planned if plan.run.key not in known]
    shapes = {s.key: s for s in session.scalars(select(ShapeRow).filter_by(sweep_id=sweep.id))}
    for shape in (plan.shape for plan in new):
        if shape.key not in shapes:
            spec, needs = shape.model_dump(mode="json"), " ".join(sorted(shape.features))
            shapes[shape.key] = ShapeRow(sweep_id=sweep.id, key=shape.key, spec=spec, needs=needs)
            session.add(shapes[shape.key])
    session.flush()
    rows = [
        plan.run.model_dump()
        | {
            "sweep_id": sweep.id,
            "shape_id": shapes[plan.shape.key].id,
            "parameters": plan.parameters,
            "target_step": plan.shape.steps,
        }
        for plan in new
    ]
    if rows:
        session.execute(insert(RunRow), rows)
    return Submitted(added=len(new), runs=len(known) + len(new))


def find(session: Session, owner_id: int, name: str) -> SweepRow:
    sweep = session.scalar(select(SweepRow).filter_by(owner_id=owner_id, name=name))
    if sweep is None:
        names = session.scalars(select(SweepRow.name).filter_by(owner_id=owner_id)).all()
        remedy = suggest(name, names) if names else "Submit it first."
        raise NotFoundError(f"You have no sweep named '{name}'. {remedy}")
    return sweep


def status_of(stage: str) -> RunStatus:
    return "running" if stage == Stage.SCORING else cast(RunStatus, stage)


def progress(session: Session, sweep: SweepRow) -> SweepProgress:
    runs: Counter[RunStatus] = Counter()
    steps = steps_done = 0
    for stage, count, target, head in session.execute(
        select(RunRow.stage, func.count(), func.sum(RunRow.target_step), func.sum(RunRow.head_step))
        .filter_by(sweep_id=sweep.id)
        .group_by(RunRow.stage)
    ):
        runs[status_of(stage)] += count
        steps += int(target)
        steps_done += int(head if stage in (Stage.WAITING, Stage.RUNNING) else target)
    hosts, under_way = session.execute(
        select(func.count(LeaseRow.host_id.distinct()), func.sum(LeaseRow.steps_done))
        .join(ShapeRow)
        .where(LeaseRow.stage == "open", ShapeRow.sweep_id == sweep.id)
    ).one()
    spec = SweepSpec.model_validate(sweep.spec)
    return SweepProgress(
        name=sweep.name,
        task=spec.task,
        parameters=list(spec.parameters),
        runs=runs,
        steps=steps,
        steps_done=min(steps, steps_done + int(under_way or 0)),
        hosts=hosts,
    )
