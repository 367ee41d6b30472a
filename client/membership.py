"""Which server this host works for."""

import secrets
import socket
from contextlib import closing

from pydantic import BaseModel

from client.home import Home
from client.store import Store, read_record, write_record
from workunits.errors import InputError
from workunits.formats.header import Format
from workunits.wire.messages import Joined, JoinRequest
from workunits.wire.transport import Transport, check_url


class Membership(BaseModel, frozen=True):
    url: str
    token: str


_MEMBERSHIP = Format("membership", 1, Membership)


def read_membership(home: Home) -> Membership | None:
    return read_record(home.state / "membership.json", _MEMBERSHIP)


def join(home: Home, url: str, invite: str, *, moved: bool = False) -> Membership:
    """Become a host of a server; joining it again changes nothing.

    A token is only ever sent to the address that it was made for, unless the caller knows that
    the same server has `moved`.
    """
    url, before, store = check_url(url), read_membership(home), Store(home)
    same = before is not None and (moved or before.url == url)
    with store.claim():
        if before is not None and not same and store.held():
            raise InputError(
                f"This host still holds work from {before.url}. Finish that with "
                "`mlcrunch run --until-idle`, or set MLCRUNCH_HOME to another folder."
            )
        token = before.token if before and same else secrets.token_hex(20)
        request = JoinRequest(invite=invite.strip()[:200], token=token, name=socket.gethostname())
        with closing(Transport(url, patience_seconds=5)) as transport:
            transport.call("POST", "/v1/hosts", Joined, request)
        membership = Membership(url=url, token=token)
        write_record(home.state / "membership.json", _MEMBERSHIP, membership)
    return membership
