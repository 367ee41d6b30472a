"""The routes that hosts use."""

import math

from fastapi import APIRouter, Response

from server_stub.ledger import access, leases, segments
from server_stub.routes.context import Host, TheServer, small_file
from workunits.errors import FormatError
from workunits.formats.state import read_states
from workunits.formats.unit import encode_unit
from workunits.wire.messages import (
    Fault,
    Grant,
    Heartbeat,
    HeartbeatReply,
    Joined,
    JoinRequest,
    LeaseId,
    LeaseRequest,
    Receipt,
    Report,
)

router = APIRouter(prefix="/v1", tags=["hosts"])


@router.post("/hosts")
def join(server: TheServer, request: JoinRequest) -> Joined:
    """Turn an invite into a host, which from now on presents the token that it chose."""
    with server.storage.database.writing() as session:
        return Joined(host=access.join(session, request, server.clock()).id)


@router.put(
    "/leases/{lease_id}",
    response_model=Grant,
    responses={204: {"description": "No work. Ask again after `Retry-After`."}},
)
def lease(
    server: TheServer, host: Host, lease_id: LeaseId, request: LeaseRequest
) -> Grant | Response:
    """Borrow a unit. The host picks the id, so that a repeat gets the same one."""
    with server.storage.database.writing() as session:
        now = server.clock()
        granted = leases.grant(session, host.id, lease_id, request, now, server.lease_seconds)
        if granted is not None:
            return leases.describe(granted)
        seconds = leases.pace_seconds(session, now, server.lease_seconds)
        return Response(status_code=204, headers={"Retry-After": str(math.ceil(seconds))})


@router.get("/leases/{lease_id}/unit", response_class=Response)
def unit(server: TheServer, host: Host, lease_id: LeaseId) -> Response:
    """The lease's unit, as HDF5."""
    with server.storage.database.reading() as session:
        manifest = leases.unit_of(leases.find(session, host.id, lease_id))
    return small_file(encode_unit(manifest))


@router.put("/leases/{lease_id}/report")
def report(server: TheServer, host: Host, lease_id: LeaseId, given: Report) -> Receipt:
    """End a lease, after uploading its states. An unsound upload counts as a hand-back."""
    with server.storage.database.reading() as session:
        manifest = leases.unit_of(leases.find(session, host.id, lease_id))
    offered, fault = {}, given.fault
    if given.states is not None:
        try:
            states = read_states(server.storage.blobs.path(given.states))
            offered = segments.validate(manifest, states, given.states)
        except FormatError as error:
            fault = Fault.of("host", error)
    with server.storage.database.writing() as session:
        return segments.report(session, leases.find(session, host.id, lease_id), offered, fault)


@router.post("/heartbeat")
def heartbeat(server: TheServer, host: Host, beat: Heartbeat) -> HeartbeatReply:
    """Tell the progress of every unit that the host holds."""
    with server.storage.database.writing() as session:
        return leases.heartbeat(session, host.id, beat, server.clock(), server.lease_seconds)
