"""Maintenance of a project's storage: creating, upgrading, pruning, and resetting the admin token.

All of it is safe while servers are running.
"""

import secrets
import time
from collections.abc import Mapping

from sqlalchemy import select, update
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from server_stub import backup
from server_stub.ledger import admin, heartbeats, results
from server_stub.settings import Server
from server_stub.storage import Storage, migrations
from server_stub.storage.tables import (
    AuditRow,
    AuditStage,
    LeaseRow,
    LeaseStage,
    ProjectRow,
    RunRow,
    SegmentRow,
    SweepRow,
    UploadRow,
    Verdict,
)
from workunits.errors import InputError
from workunits.system.files import write_whole
from workunits.wire.admin import AccountChange, InviteTerms
from workunits.wire.messages import ProjectInfo

_NO_SESSION_SYNC = {"synchronize_session": False}


def open_project(
    server: Server, *, trusting: bool = False, described: Mapping[str, str] | None = None
) -> ProjectInfo:
    """Make or upgrade a project. The first admin's token and the first invite go into files.

    `described` has any fields of the project's description that are to change.
    """
    storage, now = server.storage, server.clock()
    storage.blobs.put_to_use()
    backup.put_to_use(storage.location.folder)
    try:
        with storage.database.writing() as session:
            migrations.upgrade(session.connection())
            if session.get(ProjectRow, 1) is None:
                session.add(ProjectRow(id=1, pulse_at=now, info={}))
                _new_admin_token(session, storage)
                terms = InviteTerms(
                    code=_write_new_secret(storage, "invite.code"), trusted=trusting
                )
                admin.set_invite(session, "first", terms, now)
            project = heartbeats.pulse(session, now, server.policy)
            project.info = {"id": secrets.token_hex(16), **project.info, **(described or {})}
            return ProjectInfo.model_validate(project.info)
    except DatabaseError as error:
        cause = str(error.orig).strip().splitlines()[0]
        remedy = "Check --database." if storage.database.shared else "Restore it from a backup."
        raise InputError(f"The database can't be opened: {cause}. {remedy}") from None


def check_project(storage: Storage) -> None:
    """Raise `InputError` unless the project exists and its database is of this version."""
    storage.blobs.check()
    try:
        with storage.database.reading() as session:
            migrations.require_current(session.connection())
    except DatabaseError as error:
        raise InputError(f"The database can't be opened: {error.orig}") from None


def _write_new_secret(storage: Storage, name: str) -> str:
    write_whole(
        storage.location.folder / name,
        f"{(made := secrets.token_hex(20))}\n".encode(),
        private=True,
    )
    return made


def _new_admin_token(session: Session, storage: Storage) -> None:
    admin.set_account(
        session,
        "admin",
        AccountChange(token=_write_new_secret(storage, "admin.token"), role="admin"),
    )


def reset_admin_token(storage: Storage) -> None:
    with storage.database.writing() as session:
        _new_admin_token(session, storage)


def prune(storage: Storage, older_than_seconds: float) -> tuple[int, int]:
    """Remove the files that nothing needs. Returns their number and their total bytes.

    A recent file is kept, since the row that names it may not have been written yet.
    """
    with storage.database.reading() as session:
        finished = [sweep.id for sweep in session.scalars(select(SweepRow)) if not sweep.unfinished]
    for sweep_id in finished:
        with storage.database.writing() as session:
            if (sweep := session.get(SweepRow, sweep_id)) and not sweep.unfinished:
                _release_spare_states(session, sweep)
    cutoff = time.time() - older_than_seconds
    with storage.database.writing() as session:
        _forget_unused_uploads(session, cutoff)
    with storage.database.reading() as session:
        needed = _needed_blobs(session)
    spare = [
        (n, size) for n, size, at in storage.blobs.listing() if n not in needed and at <= cutoff
    ]
    for sha256, _ in spare:
        storage.blobs.remove(sha256)
    return len(spare), sum(size for _, size in spare)


def _release_spare_states(session: Session, sweep: SweepRow) -> None:
    """Mark a finished sweep's earlier states, and weights beyond `keep_weights`, as unneeded."""
    own = RunRow.sweep_id == sweep.id
    if (kept := results.kept_ids(sweep)) is not None:
        spare = update(RunRow).where(own, RunRow.id.not_in(kept), RunRow.head_bytes.is_not(None))
        session.execute(spare.values(head_bytes=None), execution_options=_NO_SESSION_SYNC)
        left = session.scalars(select(RunRow).where(own, RunRow.id.in_(kept)))
        sweep.result_bytes = sum(run.shape_row.shape.result_bytes for run in left)
    is_head = (RunRow.head_step == SegmentRow.end_step) & RunRow.head_bytes.is_not(None)
    needless = select(RunRow.id).where(own, RunRow.id == SegmentRow.run_id, ~is_head).exists()
    session.execute(
        update(SegmentRow).where(needless).values(size=None), execution_options=_NO_SESSION_SYNC
    )


def _forget_unused_uploads(session: Session, cutoff: float) -> None:
    used = {
        (owner_id, name)
        for owner_id, *names in session.execute(
            select(SweepRow.owner_id, SweepRow.dataset, SweepRow.test_dataset)
        )
        for name in names
    }
    for upload in session.scalars(select(UploadRow).where(UploadRow.uploaded_at <= cutoff)).all():
        if (upload.owner_id, upload.sha256) not in used:
            session.delete(upload)


def _needed_blobs(session: Session) -> set[str | None]:
    needed: set[str | None] = set(session.scalars(select(UploadRow.sha256)))
    needed.update(
        session.scalars(select(SegmentRow.states).where(SegmentRow.size.is_not(None)).distinct())
    )
    needed.update(session.scalars(select(AuditRow.proof).filter_by(stage=AuditStage.READY)))
    unsettled = (LeaseRow.stage == LeaseStage.OPEN) | (LeaseRow.verdict == Verdict.PENDING)
    for lease in session.scalars(select(LeaseRow).where(unsettled)):
        needed.update(lease.uploads, lease.starts)
    return needed
