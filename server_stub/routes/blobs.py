"""The routes that move files."""

import hashlib
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, RedirectResponse

from server_stub.errors import DamagedInTransitError, ForbiddenError, TooLargeError
from server_stub.ledger import leases, quota
from server_stub.ledger.access import Caller
from server_stub.routes.context import Anyone, Host, TheServer
from server_stub.settings import Server
from workunits.wire.messages import LeaseId, Sha256

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])


@router.get("/{sha256}", response_class=FileResponse)
def download(server: TheServer, host: Host, sha256: Sha256) -> Response:
    """A file that one of the host's units names. It takes `Range`, and may redirect."""
    with server.storage.database.reading() as session:
        if not leases.may_read(session, host.id, sha256):
            raise ForbiddenError(f"None of this host's units names blob {sha256}.")
    if url := server.storage.blobs.signed_url(sha256):
        return RedirectResponse(url)
    return FileResponse(server.storage.blobs.path(sha256), media_type="application/octet-stream")


@router.put("/{sha256}", status_code=204)
async def upload(
    server: TheServer,
    caller: Anyone,
    sha256: Sha256,
    request: Request,
    content_length: Annotated[int, Header(ge=0, include_in_schema=False)],
    lease: LeaseId | None = None,
) -> None:
    """Store a researcher's dataset, or the states of a host's `lease`."""
    await run_in_threadpool(_admit, server, caller, sha256, content_length, lease)
    digest = hashlib.sha256()
    with server.storage.blobs.draft() as draft:
        with draft.open("wb") as file:  # A slow sender must hold no thread.
            async for chunk in request.stream():
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > content_length:
                    raise TooLargeError("The upload is longer than it declared.")
        if digest.hexdigest() != sha256:
            raise DamagedInTransitError("The upload does not match its hash. Send it again.")
        await run_in_threadpool(_keep, server, caller, sha256, draft, lease)


def _admit(server: Server, caller: Caller, sha256: str, size: int, lease: str | None) -> None:
    with server.storage.database.reading() as session:
        if caller.role != "host":
            quota.check_upload(session, caller.id, sha256, size)
        elif lease is None:
            raise ForbiddenError("A host's upload must name its lease.")
        elif size > (most := leases.upload_limit(leases.find(session, caller.id, lease), sha256)):
            raise TooLargeError(f"This upload may hold {most:,} bytes at most.")


def _keep(server: Server, caller: Caller, sha256: str, draft: Path, lease: str | None) -> None:
    size = draft.stat().st_size
    server.storage.blobs.keep(sha256, draft)
    with server.storage.database.writing() as session:
        if caller.role == "host":
            leases.note_upload(leases.find(session, caller.id, str(lease)), sha256, size)
        else:
            quota.note_upload(session, caller.id, sha256, size, server.clock())
