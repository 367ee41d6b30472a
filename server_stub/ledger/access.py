"""Who is who. Secrets are random and long, so a plain hash of each is all that is stored."""

import hashlib

from sqlalchemy import select
from sqlalchemy.orm import Session

from server_stub.errors import ForbiddenError, UnknownTokenError
from server_stub.storage.tables import AccountRow, HostRow, InviteRow
from workunits.wire.messages import JoinRequest


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()


def set_first_secrets(session: Session, admin_token: str, invite_code: str) -> None:
    """Make the `admin` account and the `first` invite, or give them these secrets."""
    admin = session.scalar(select(AccountRow).filter_by(name="admin"))
    admin = admin or AccountRow(name="admin", role="admin")
    admin.token_hash = hash_secret(admin_token)
    invite = session.scalar(select(InviteRow).filter_by(name="first")) or InviteRow(name="first")
    invite.code_hash = hash_secret(invite_code)
    session.add_all([admin, invite])


def join(session: Session, request: JoinRequest, now: float) -> HostRow:
    invite = session.scalar(select(InviteRow).filter_by(code_hash=hash_secret(request.invite)))
    if invite is None:
        raise ForbiddenError("The server does not know this invite. Ask its operator for one.")
    token_hash = hash_secret(request.token)
    host = session.scalar(select(HostRow).filter_by(token_hash=token_hash))
    if host is None:
        host = HostRow(name=request.name, token_hash=token_hash, invite_id=invite.id, seen_at=now)
        session.add(host)
        session.flush()
    return host


def identify(session: Session, token: str) -> AccountRow | HostRow:
    token_hash = hash_secret(token)
    caller = session.scalar(select(HostRow).filter_by(token_hash=token_hash)) or session.scalar(
        select(AccountRow).filter_by(token_hash=token_hash)
    )
    if caller is None:
        raise UnknownTokenError(
            "The server does not know this token. A researcher gets one from the server's "
            "operator, and a volunteer with `mlcrunch join`."
        )
    return caller
