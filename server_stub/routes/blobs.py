"""The routes that move files."""

from collections.abc import Iterator

from anyio import from_thread
from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from server_stub.errors import ForbiddenError
from server_stub.ledger import leases
from server_stub.routes.context import Caller, Host, TheServer
from server_stub.storage.tables import HostRow
from workunits.wire.messages import LeaseId, Sha256

MAX_DATASET_BYTES = 64_000_000_000

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])


@router.get("/{sha256}", response_class=FileResponse)
def download(server: TheServer, host: Host, sha256: Sha256) -> FileResponse:
    """A file that one of the host's units names. Takes `Range`."""
    with server.storage.database.reading() as session:
        if not leases.may_read(session, host.id, sha256):
            raise ForbiddenError(f"None of this host's units names blob {sha256}.")
    return FileResponse(server.storage.blobs.path(sha256), media_type="application/octet-stream")


@router.put("/{sha256}", status_code=204)
def upload(
    server: TheServer,
    caller: Caller,
    sha256: Sha256,
    request: Request,
    lease: LeaseId | None = None,
) -> None:
    """Store a researcher's dataset, or the states of a host's `lease`."""
    max_bytes = MAX_DATASET_BYTES
    if isinstance(caller, HostRow):
        if lease is None:
            raise ForbiddenError("A host's upload must name its lease.")
        with server.storage.database.reading() as session:
            held = leases.find(session, caller.id, lease)
            max_bytes = len(held.manifest) * held.shape_row.shape.state_bytes
    server.storage.blobs.put(sha256, _body(request), max_bytes)


def _body(request: Request) -> Iterator[bytes]:
    """The request's body as it arrives, for a route that runs in a thread."""
    chunks = request.stream()

    async def next_chunk() -> bytes | None:
        return await anext(chunks, None)

    while (chunk := from_thread.run(next_chunk)) is not None:
        yield chunk
