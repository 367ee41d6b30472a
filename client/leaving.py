"""Stopping the daemon, and leaving a project: handing its work back, and removing its files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from filelock import Timeout

from client import controls, membership, service_network
from client.decide.readings import FIRST
from client.home import Home
from client.membership import NOT_JOINED, JoinedProject
from client.orphans import kill_orphans
from client.store import ProjectStore, Store
from client.transfers import send_report
from workunits.errors import InputError, MlcrunchError, UnavailableError
from workunits.system.files import when_free
from workunits.wire.messages import Fault, Heartbeat, HeartbeatReply, Joined, Proof, Receipt
from workunits.wire.transport import RefusedError, Transport

_STOP_SECONDS = 90.0  # A pipeline may take a minute to write a large checkpoint.


@contextmanager
def daemon_stopped(home: Home) -> Iterator[None]:
    """Have any daemon checkpoint and exit, and keep another from starting until the block ends."""
    controls.change(home, lambda given: replace(given, leaving=True))
    try:
        with Store(home).claim(_STOP_SECONDS):
            kill_orphans(home)
            yield
    finally:
        controls.change(home, lambda given: replace(given, leaving=False))


@dataclass(frozen=True)
class Departure:
    project: JoinedProject
    units: int
    problem: str | None = None  # why its server could not be told
    kept: bool = False  # The host is still a member, so that its units are not lost.


def leave_all(home: Home, *, force: bool) -> list[Departure]:
    """Stop the daemon, and leave every project that can be left. The preferences and key stay."""
    if membership.first_url(home) is None:
        raise InputError(NOT_JOINED)
    with daemon_stopped(home):
        departures = [_leave(home, project, force=force) for project in membership.joined(home)]
    if any(departure.kept for departure in departures):
        for departure in (departure for departure in departures if not departure.kept):
            membership.take_off_list(home, departure.project.url)
        return departures
    when_free(shutil.rmtree, home.state)
    if is_shared(home):
        membership.left_mark(home).touch()
    else:
        membership.take_off_list(home, None)
        service_network.network_file(home).unlink(missing_ok=True)
        for name in ("engines", "cuda"):
            shutil.rmtree(home.cache / name, ignore_errors=True)
    return departures


def is_shared(home: Home) -> bool:
    """Whether another machine is a host with this home, or was one and never left."""
    others = (folder for folder in home.state.parent.glob("*") if folder != home.state)
    return any(folder.is_dir() and membership.recorded_in(folder) for folder in others)


def leave_one(home: Home, project: JoinedProject, *, force: bool) -> Departure:
    """The daemon goes on with its other projects."""
    membership.update(home, project, leaving=True)
    try:
        return _leave(home, project, force=force, unlist=True)
    finally:
        membership.update(home, project, leaving=False)


def _leave(home: Home, project: JoinedProject, *, force: bool, unlist: bool = False) -> Departure:
    store = ProjectStore(project.folder)
    try:
        with store.claim(_STOP_SECONDS):
            departure = Departure(project, len(store.held()))
            try:
                _hand_back(store, project)
            except UnavailableError as error:
                kept = departure.units > 0 and not force
                if (departure := replace(departure, problem=str(error), kept=kept)).kept:
                    return departure
            if unlist:
                membership.take_off_list(home, project.url)
            store.clear()
            for name in ("standing.json", "membership.json"):
                when_free((project.folder / name).unlink, True)
    except Timeout:
        raise MlcrunchError(f"A daemon is still using {project.folder}. Try again.") from None
    if project.id != FIRST:
        shutil.rmtree(project.folder, ignore_errors=True)
    controls.set_project(home, project.id, suspended=False, no_more_work=False)
    return departure


def _hand_back(store: ProjectStore, project: JoinedProject) -> None:
    with project.connect(patience_seconds=5) as transport:
        try:
            for unit in store.held():
                _hand_back_unit(transport, store, unit.lease)
            transport.call("DELETE", "/v1/hosts/me", Joined)
        except RefusedError as refusal:
            # A host that the server doesn't know, or has blocked, has left already.
            if not (refusal.by_server and refusal.status in (401, 403)):
                raise UnavailableError(str(refusal)) from None


def _hand_back_unit(transport: Transport, store: ProjectStore, lease: str) -> None:
    try:
        receipt = send_report(transport, store, lease, Fault.of("volunteer", "The volunteer left."))
    except RefusedError:
        beat = Heartbeat(steps_done={lease: 0}, pipelines=0)
        if lease not in transport.call("POST", "/v1/heartbeat", HeartbeatReply, beat).settled:
            raise
    else:
        if receipt.prove:  # Otherwise the unit's runs would wait half an hour for a proof.
            declined = Proof(challenges=[challenge.id for challenge in receipt.prove])
            with suppress(RefusedError):
                transport.call("PUT", f"/v1/leases/{lease}/proof", Receipt, declined)
