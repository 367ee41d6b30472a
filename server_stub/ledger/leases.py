"""Lending runs to hosts, and taking them back.

A lease only keeps two hosts from doing the same work. It gives no right and its end takes none
away: whether work counts is for `segments` to say.
"""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from server_stub.errors import NotFoundError
from server_stub.ledger import dispatch
from server_stub.storage.tables import HostRow, LeaseRow, ManifestRow, RunRow, Stage
from workunits.formats.unit import Unit, UnitHeader
from workunits.wire.messages import Grant, Heartbeat, HeartbeatReply, LeaseRequest

LEASE_SECONDS = 600.0
_HOSTS_HEARD_A_SECOND = 20


def grant(
    session: Session,
    host_id: int,
    lease_id: str,
    request: LeaseRequest,
    now: float,
    lease_seconds: float,
) -> LeaseRow | None:
    """Lend the host a unit, if there is any. Asking again under one id gives the same unit."""
    _hear(session, host_id, request.pipelines, now)
    if session.get(LeaseRow, lease_id) is not None:
        return find(session, host_id, lease_id)
    expire(session, now)
    runs = dispatch.choose_runs(session, request, now)
    if not runs:
        return None
    lease = LeaseRow(
        id=lease_id,
        host_id=host_id,
        shape_row=runs[0].shape_row,
        start_step=runs[0].head_step,
        target_step=runs[0].target_step,
        stage="open",
        deadline=now + lease_seconds,
        manifest=[ManifestRow(run_row=run, start_states=run.head_states) for run in runs],
    )
    session.add(lease)
    session.flush()
    _claim(lease)
    return lease


def find(session: Session, host_id: int, lease_id: str) -> LeaseRow:
    lease = session.get(LeaseRow, lease_id)
    if lease is None or lease.host_id != host_id:
        raise NotFoundError(f"This host has no lease {lease_id}.")
    return lease


def heartbeat(
    session: Session, host_id: int, beat: Heartbeat, now: float, lease_seconds: float
) -> HeartbeatReply:
    """Progress on any of a host's leases extends them all: the others are waiting their turn."""
    _hear(session, host_id, beat.pipelines, now)
    held = session.scalars(
        select(LeaseRow).where(LeaseRow.host_id == host_id, LeaseRow.id.in_(beat.steps_done))
    )
    useful = [lease for lease in held if lease.stage != "reported" and extendable(lease)]
    moving = any(beat.steps_done[lease.id] != lease.steps_done for lease in useful)
    for lease in useful if moving else ():
        lease.steps_done = min(beat.steps_done[lease.id], _steps(lease))
        lease.stage, lease.deadline = "open", now + lease_seconds
        _claim(lease)
    return HeartbeatReply(
        settled=sorted(beat.steps_done.keys() - {lease.id for lease in useful}),
        next_seconds=pace_seconds(session, now, lease_seconds),
    )


def pace_seconds(session: Session, now: float, lease_seconds: float) -> float:
    """How often hosts should call: a few can keep progress lively, and thousands must not."""
    hosts, _ = dispatch.present(session, now)
    return min(max(2.0, hosts / _HOSTS_HEARD_A_SECOND), lease_seconds / 5)


def expire(session: Session, now: float) -> None:
    late = select(LeaseRow).where(LeaseRow.stage == "open", LeaseRow.deadline < now)
    for lease in session.scalars(late).all():
        lease.stage = "expired"
        release(lease)


def forgive_outage(session: Session, now: float, lease_seconds: float) -> None:
    """Restart every open lease's clock: while the server was down, no heartbeat could arrive."""
    session.execute(update(LeaseRow).filter_by(stage="open").values(deadline=now + lease_seconds))


def extendable(lease: LeaseRow) -> list[RunRow]:
    """The lease's runs that are unfinished, and still have the head that it starts from."""
    return [
        run
        for entry in lease.manifest
        if (run := entry.run_row).stage in (Stage.WAITING, Stage.RUNNING)
        and (run.head_step, run.head_states) == (lease.start_step, entry.start_states)
    ]


def release(lease: LeaseRow) -> list[RunRow]:
    """Let the runs that the lease still holds wait for another, and return them."""
    held = [entry.run_row for entry in lease.manifest if entry.run_row.lease_id == lease.id]
    for run in held:
        run.stage, run.lease_id = Stage.WAITING, None
    return held


def may_read(session: Session, host_id: int, sha256: str) -> bool:
    """A host reads only the files that its unreported units name, and so never test data."""
    held = select(LeaseRow).where(
        LeaseRow.host_id == host_id, LeaseRow.stage.in_(["open", "expired"])
    )
    return any(
        sha256 == lease.shape_row.sweep.dataset or sha256 in _start_files(lease)
        for lease in session.scalars(held)
    )


def describe(lease: LeaseRow) -> Grant:
    shape = lease.shape_row.shape
    return Grant(
        sweep=lease.shape_row.sweep.name,
        shape=lease.shape_row.key,
        family=shape.family,
        runs=len(lease.manifest),
        steps=_steps(lease),
        step_flop=shape.step_flop,
        dataset=lease.shape_row.sweep.dataset,
        starts=sorted(_start_files(lease)),
    )


def unit_of(lease: LeaseRow) -> Unit:
    header = UnitHeader(
        shape=lease.shape_row.shape,
        dataset=lease.shape_row.sweep.dataset,
        start_step=lease.start_step,
        target_step=lease.target_step,
    )
    starts = {e.run_row.key: e.start_states for e in lease.manifest if e.start_states}
    return Unit(header, [entry.run_row.run for entry in lease.manifest], starts)


def _claim(lease: LeaseRow) -> None:
    for run in extendable(lease):
        if run.stage == Stage.WAITING:
            run.stage, run.lease_id = Stage.RUNNING, lease.id


def _hear(session: Session, host_id: int, pipelines: int, now: float) -> None:
    session.execute(update(HostRow).filter_by(id=host_id).values(seen_at=now, pipelines=pipelines))


def _steps(lease: LeaseRow) -> int:
    return len(lease.manifest) * (lease.target_step - lease.start_step)


def _start_files(lease: LeaseRow) -> set[str]:
    return {entry.start_states for entry in lease.manifest if entry.start_states}
