"""What routes depend on: the server's parts, and the caller."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from server_stub.errors import ForbiddenError
from server_stub.ledger import access
from server_stub.ledger.leases import LEASE_SECONDS
from server_stub.storage import Storage
from server_stub.storage.tables import AccountRow, HostRow
from workunits.wire.messages import HASH_HEADER


@dataclass(frozen=True)
class Server:
    storage: Storage
    lease_seconds: float = LEASE_SECONDS
    clock: Callable[[], float] = time.time


async def _server(request: Request) -> Server:
    server: Server = request.app.state.server
    return server


TheServer = Annotated[Server, Depends(_server)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def _caller(server: TheServer, bearer: _Bearer) -> AccountRow | HostRow:
    with server.storage.database.reading() as session:
        return access.identify(session, bearer.credentials if bearer else "")


Caller = Annotated[AccountRow | HostRow, Depends(_caller)]


async def _host(caller: Caller) -> HostRow:
    if not isinstance(caller, HostRow):
        raise ForbiddenError("Only a host may do this. Use `mlcrunch join` to become one.")
    return caller


async def _researcher(caller: Caller) -> AccountRow:
    if not isinstance(caller, AccountRow):
        raise ForbiddenError("This is a host's token. Ask the operator for a researcher's.")
    return caller


Host = Annotated[HostRow, Depends(_host)]
Researcher = Annotated[AccountRow, Depends(_researcher)]


def small_file(content: bytes) -> Response:
    """A file that is made for this request, with the hash that `Transport.fetch` checks."""
    headers = {HASH_HEADER: hashlib.sha256(content).hexdigest()}
    return Response(content, media_type="application/octet-stream", headers=headers)
