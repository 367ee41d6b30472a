"""Authentication: invites, joining, signing in, and finding whose token a request carries.

Secrets are long and random, so only a plain hash of each is stored.
"""

import hashlib
import logging
import secrets
from dataclasses import dataclass

from sqlalchemy import bindparam, delete, select
from sqlalchemy.orm import Session

from server_stub.errors import ForbiddenError, UnknownTokenError
from server_stub.ledger import volunteers
from server_stub.ledger.trust import FIRST_QUOTA
from server_stub.storage.tables import AccountRow, HostRow, InviteRow, SignInRow
from workunits.wire.messages import JoinRequest

log = logging.getLogger(__name__)

SIGN_IN_SECONDS = 14 * 86_400
_HOST = select(HostRow.id, HostRow.blocked).where(HostRow.token_hash == bindparam("hash"))


@dataclass(frozen=True)
class Caller:
    role: str  # admin, researcher or host
    id: int
    name: str = ""  # of an account


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()


def page_key(token: str) -> str:
    """The secret in the address of a host's page. It reveals nothing about the host's token."""
    return hash_secret(f"page of {token.strip()}")[:32]


def is_valid(invite: InviteRow, now: float) -> bool:
    expired = invite.expires_at is not None and now >= invite.expires_at
    return invite.code_hash is not None and invite.uses_left != 0 and not expired


def find_invite(session: Session, code: str) -> InviteRow | None:
    """Look an invite up by its code. An invite that is open to anyone has the empty code."""
    return session.scalar(select(InviteRow).filter_by(code_hash=hash_secret(code)))


def join(session: Session, request: JoinRequest, now: float) -> HostRow:
    """A host that is known needs no invite. It can give its volunteer's key and team anew."""
    known = session.scalar(select(HostRow).filter_by(token_hash=hash_secret(request.token)))
    host = known or _admit(session, request, now)
    if host.blocked:
        raise ForbiddenError(host.blocked)
    owner = volunteers.owner_for(
        session, host, request.volunteer and hash_secret(request.volunteer)
    )
    if known and host.volunteer_id != owner.id:
        log.info("Host %d now works for the volunteer %s.", host.id, owner.name)
    host.volunteer_id = owner.id
    if known and request.renaming and (name := request.name.strip()):
        owner.name, host.name = name if owner.name == host.name else owner.name, name
    if request.team is not None:
        volunteers.set_team(owner, request.team)
    if not known:
        log.info("Host %d, %s, has joined for the volunteer %s.", host.id, host.name, owner.name)
    return host


def _admit(session: Session, request: JoinRequest, now: float) -> HostRow:
    if (invite := find_invite(session, request.invite)) is None:
        problem = "does not know this invite" if request.invite else "takes hosts by --invite only"
        raise ForbiddenError(f"The server {problem}. Ask its operator for an invite.")
    if not is_valid(invite, now):
        raise ForbiddenError("This invite has expired or is used up. Ask the operator for another.")
    if invite.uses_left is not None:
        invite.uses_left -= 1
    host = HostRow(
        name=request.name.strip() or "host",
        token_hash=hash_secret(request.token),
        page_hash=hash_secret(page_key(request.token)),
        invite_id=invite.id,
        tags=invite.tags,
        trusted=invite.trusted,
        quota=FIRST_QUOTA,
        seen_at=now,
    )
    session.add(host)
    session.flush()
    return host


def identify(session: Session, token: str) -> Caller:
    token_hash = hash_secret(token)
    if host := session.connection().execute(_HOST, {"hash": token_hash}).first():
        if host.blocked:
            raise UnknownTokenError(host.blocked)
        return Caller("host", host.id)
    if account := session.scalar(select(AccountRow).filter_by(token_hash=token_hash)):
        return Caller(account.role, account.id, account.name)
    raise UnknownTokenError(
        "The server does not know this token. It may have been revoked, or its host forgotten. Ask "
        "the operator for a new token, or for an invite to use with `mlcrunch join`."
    )


def sign_in(session: Session, token: str, now: float) -> str:
    """Returns the value of a new cookie, which reveals nothing about the account's token."""
    session.execute(delete(SignInRow).where(SignInRow.expires_at < now))
    cookie, until = secrets.token_hex(20), now + SIGN_IN_SECONDS
    session.add(
        SignInRow(cookie_hash=hash_secret(cookie), token_hash=hash_secret(token), expires_at=until)
    )
    return cookie


def signed_in(session: Session, cookie: str, now: float) -> Caller | None:
    account = session.scalar(
        select(AccountRow)
        .join(SignInRow, SignInRow.token_hash == AccountRow.token_hash)
        .where(SignInRow.cookie_hash == hash_secret(cookie), SignInRow.expires_at > now)
    )
    return Caller(account.role, account.id, account.name) if account else None


def sign_out(session: Session, cookie: str) -> None:
    session.execute(delete(SignInRow).filter_by(cookie_hash=hash_secret(cookie)))
