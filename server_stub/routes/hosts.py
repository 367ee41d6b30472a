"""The routes that hosts use."""

from fastapi import APIRouter, Response

from server_stub.errors import NotFoundError
from server_stub.ledger import access, audits, holding, leases, segments
from server_stub.routes.context import Host, TheServer, small_file
from server_stub.storage.blobs import BlobStore
from server_stub.storage.tables import HostRow, LeaseStage
from server_stub.validation import validate
from workunits.errors import FormatError
from workunits.formats.state import read_states
from workunits.formats.unit import Unit, encode_unit
from workunits.wire import messages
from workunits.wire.messages import Denial, Fault, Joined, LeaseId, LeaseReply, Receipt

router = APIRouter(prefix="/v1", tags=["hosts"])


@router.post("/hosts")
def join(server: TheServer, request: messages.JoinRequest) -> Joined:
    """Turn an invite into a host, which from now on presents the token that it chose."""
    with server.storage.database.writing() as session:
        return Joined(host=access.join(session, request, server.clock()).id)


@router.delete("/hosts/me")
def leave(server: TheServer, host: Host) -> Joined:
    """Give up every lease, and be counted on no longer. The host's credit stays."""
    with server.storage.database.writing() as session:
        holding.end_all(session, host.id)
        row = session.get_one(HostRow, host.id)
        row.pipelines, row.memory_bytes, row.devices = 0, 0, []
    return Joined(host=host.id)


@router.put("/leases/{lease_id}")
def lease(
    server: TheServer, host: Host, lease_id: LeaseId, request: messages.LeaseRequest
) -> LeaseReply:
    """Borrow a unit. The host picks the id, so that a repeat gets the same one."""
    with server.storage.database.writing() as session:
        given = leases.grant(session, host.id, lease_id, request, server.clock(), server.policy)
        if isinstance(given, Denial):
            return LeaseReply(denial=given)
        return LeaseReply(grant=leases.describe(given, server.policy))


@router.get("/leases/{lease_id}/unit", response_class=Response)
def unit(server: TheServer, host: Host, lease_id: LeaseId) -> Response:
    """The lease's unit, as HDF5."""
    with server.storage.database.reading() as session:
        manifest = leases.unit_of(session, leases.find(session, host.id, lease_id))
    return small_file(encode_unit(manifest))


@router.put("/leases/{lease_id}/report")
def report(server: TheServer, host: Host, lease_id: LeaseId, given: messages.Report) -> Receipt:
    """End a lease, after uploading its states. An unsound upload counts as a hand-back."""
    with server.storage.database.reading() as session:
        held = leases.find(session, host.id, lease_id)
        if held.stage == LeaseStage.REPORTED:
            return audits.receipt(session, held)
        if given.states is not None and given.states not in held.uploads:
            raise NotFoundError(f"Blob {given.states} was not uploaded for this lease.")
        manifest = leases.unit_of(session, held)
    delivery = _check(server.storage.blobs, manifest, given)
    with server.storage.database.writing() as session:
        held = leases.find(session, host.id, lease_id)
        return segments.report(session, held, delivery, server.clock(), server.policy, server.dice)


def _check(blobs: BlobStore, manifest: Unit, given: messages.Report) -> segments.Delivery:
    if given.states is None:
        return segments.Delivery(fault=given.fault)
    try:
        offered = validate(
            manifest,
            read_states(blobs.path(given.states)),
            lambda key: read_states(blobs.path(manifest.starts[key]), [key])[key],
        )
    except (FormatError, NotFoundError) as error:
        return segments.Delivery(fault=Fault.of("host", error))
    return segments.Delivery(given.states, offered, given.fault)


@router.put("/leases/{lease_id}/proof")
def proof(server: TheServer, host: Host, lease_id: LeaseId, given: messages.Proof) -> Receipt:
    """Answer an audit's challenges, after uploading the states that they ask for."""
    with server.storage.database.writing() as session:
        held = leases.find(session, host.id, lease_id)
        return audits.take_proof(session, held, given, server.clock())
