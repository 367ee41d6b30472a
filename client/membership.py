"""Which server this host works for."""

import secrets
import socket
from contextlib import closing

from pydantic import BaseModel

from client.home import Home
from client.records import read_record, write_record
from client.store import Store
from workunits.errors import InputError
from workunits.formats.header import Format
from workunits.text import printable
from workunits.wire.address import split_address
from workunits.wire.messages import Joined, JoinRequest
from workunits.wire.transport import Transport

NOT_JOINED = "This host has joined no server. Use `mlcrunch join URL --invite CODE`."


class _Project(BaseModel, frozen=True):
    """Kept for the whole home, so that each machine with that home can join by itself."""

    address: str
    invite: str


class Membership(BaseModel, frozen=True):
    address: str
    token: str
    confirmed: bool = True

    @property
    def url(self) -> str:
        return split_address(self.address)[0]


_PROJECT = Format("project", 1, _Project)
_MEMBERSHIP = Format("membership", 1, Membership)


def read_membership(home: Home) -> Membership | None:
    membership = read_record(home.state / "membership.json", _MEMBERSHIP)
    return membership if membership and membership.confirmed else None


def joined_url(home: Home) -> str | None:
    known = read_membership(home) or read_record(home.shared / "project.json", _PROJECT)
    return split_address(known.address)[0] if known else None


def require_membership(home: Home) -> Membership:
    if membership := read_membership(home):
        return membership
    if (project := read_record(home.shared / "project.json", _PROJECT)) is None:
        raise InputError(NOT_JOINED)
    return join(home, project.address, project.invite)


def join(
    home: Home, address: str, invite: str, *, name: str = "", moved: bool = False
) -> Membership:
    """Become a host of a server; joining it again changes nothing.

    A token is only ever sent to the URL that it was made for, unless the caller knows that the
    same server has `moved`. The token is saved before it is sent, so that trying again doesn't
    use up a second invite.
    """
    url, store, path = split_address(address)[0], Store(home), home.state / "membership.json"
    with store.claim():
        before = read_record(path, _MEMBERSHIP)
        same = before is not None and (moved or before.url == url)
        if before is not None and not same and store.held():
            raise InputError(
                f"This host still holds work from {before.url}. Hand that back with "
                "`mlcrunch leave`, or set MLCRUNCH_HOME to another folder."
            )
        token = before.token if before and same else secrets.token_hex(20)
        membership = Membership(address=address.strip(), token=token)
        if before is None or not before.confirmed:
            write_record(path, _MEMBERSHIP, membership.model_copy(update={"confirmed": False}))
        invite, name = printable(invite.strip()[:200]), (name or socket.gethostname())[:200]
        with closing(Transport(address, patience_seconds=5, reply_bytes=10_000)) as transport:
            transport.call(
                "POST", "/v1/hosts", Joined, JoinRequest(invite=invite, token=token, name=name)
            )
        write_record(path, _MEMBERSHIP, membership)
        write_record(
            home.shared / "project.json",
            _PROJECT,
            _Project(address=membership.address, invite=invite),
        )
    return membership
