"""The projects that this host has joined, and how it joins one.

A host's first project has its files in the host's own folder, where the first release kept them.
Each other project has a folder of its own in `projects`. The home also lists each project, so that
every machine that shares the home can join it by itself.
"""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from client import volunteer_key
from client.decide.readings import FIRST
from client.home import Home, changing
from client.machine.identity import MACHINE_VARIABLE
from client.records import read_record, write_record
from workunits.errors import InputError, MlcrunchError
from workunits.formats.header import Format
from workunits.text import printable
from workunits.wire.address import split_address
from workunits.wire.messages import (
    Heartbeat,
    HeartbeatReply,
    HostReport,
    Joined,
    JoinRequest,
    ProjectInfo,
)
from workunits.wire.transport import RefusedError, Transport

NOT_JOINED = "This host has joined no server. Use `mlcrunch join URL --invite CODE`."
USUAL_SHARE = 100
_REPLY_BYTES = 50_000


class _Addressed(BaseModel, frozen=True):
    address: str
    share: int = USUAL_SHARE

    @property
    def url(self) -> str:
        return split_address(self.address)[0]


class _Listing(_Addressed, frozen=True):
    invite: str
    moved: bool = False  # The home's other machines may follow it from its earlier address.


class Membership(_Addressed, frozen=True):
    token: str
    confirmed: bool = True  # The server has taken the token.
    leaving: bool = False  # The daemon must let go of the project's files.
    info: ProjectInfo = ProjectInfo()
    name: str = ""  # of the host, if the volunteer has chosen one


_LISTING = Format("project", 1, _Listing)
_MEMBERSHIP = Format("membership", 1, Membership)


@dataclass(frozen=True)
class JoinedProject:
    id: str
    folder: Path
    membership: Membership
    abandoned: bool = False  # It is an earlier host's, whose work this host is handing back.

    @property
    def url(self) -> str:
        return self.membership.url

    @property
    def name(self) -> str:
        return self.membership.info.title or self.url

    def connect(self, **options: Any) -> closing[Transport]:
        return closing(Transport(self.membership.address, self.membership.token, **options))


def recorded_in(state: Path) -> list[JoinedProject]:
    """Every membership in a host's folder, even one that the server has not confirmed."""
    others = {folder.name: folder for folder in sorted(state.glob("projects/*"))}
    return [
        JoinedProject(name, folder, membership)
        for name, folder in {FIRST: state, **others}.items()
        if (membership := read_record(folder / "membership.json", _MEMBERSHIP))
    ]


def joined(home: Home) -> list[JoinedProject]:
    return [project for project in recorded_in(home.state) if project.membership.confirmed]


def left_mark(home: Home) -> Path:
    """In a shared home, it keeps the service of a machine that has left from joining again."""
    return home.state.with_suffix(".left")


def first_url(home: Home) -> str | None:
    """Of the projects that this host has joined, or else of those that it is to join."""
    listed = () if left_mark(home).exists() else _listings(home).values()
    urls = [own.url for own in joined(home)] + [own.url for own in listed]
    return urls[0] if urls else None


def update(home: Home, project: JoinedProject, **changes: object) -> JoinedProject:
    """Change some fields of a membership, unless it has been removed meanwhile."""
    with changing(home):
        stored = read_record(path := project.folder / "membership.json", _MEMBERSHIP)
        if stored is None or stored.token != project.membership.token:
            return project
        if (changed := stored.model_copy(update=changes)) != stored:
            write_record(path, _MEMBERSHIP, changed)
    return JoinedProject(project.id, project.folder, changed)


# Joining


@dataclass(frozen=True)
class Welcome:
    project: JoinedProject
    reply: Joined
    former_url: str | None  # if the project has moved
    is_new: bool


def join(
    home: Home,
    address: str,
    invite: str,
    *,
    name: str = "",
    key: str | None = None,
    team: str | None = None,
    share: int | None = None,
    moved: bool = False,
) -> Welcome:
    """Become a host of a server. Joining it again changes only what is given.

    A token is only ever sent to the URL that it was made for, unless the caller knows that the
    same server has `moved`. The token is saved before it is sent, so that trying again doesn't
    use up a second invite.
    """
    address, url = address.strip(), split_address(address)[0]
    project = next((own for own in recorded_in(home.state) if own.url == url), None)
    with closing(Transport(address, patience_seconds=5, reply_bytes=_REPLY_BYTES)) as transport:
        info = _ask_about(transport)
        if project is None or not project.membership.confirmed:
            project = _moved_project(home, url, info, moved=moved) or project
        _require_own_id(home, project, url, info)
        if project is not None and project.url != url and not project.membership.info.id:
            _require_known_at(address, project)
        project = project or _add(home, Membership(address=address, token=secrets.token_hex(20)))
        request = JoinRequest(
            invite=printable(invite.strip()[:200]),
            token=project.membership.token,
            name=(name or _usual_name(home))[:200],
            renaming=bool(name),
            volunteer=volunteer_key.secret_for(key, info.id) if key and info.id else None,
            team=team and team[:200],
        )
        reply = transport.call("POST", "/v1/hosts", Joined, request)
    former_url = None if project.url == url else project.url
    share = project.membership.share if share is None else share
    changes = {"address": address, "share": share, "info": info, "confirmed": True}
    changes["name"] = name or project.membership.name
    left_mark(home).unlink(missing_ok=True)
    return Welcome(
        update(home, project, leaving=False, **changes),
        reply,
        former_url,
        not project.membership.confirmed,
    )


def _usual_name(home: Home) -> str:
    chosen = (project.membership.name for project in joined(home))
    return next(filter(None, chosen), os.environ.get(MACHINE_VARIABLE) or socket.gethostname())


def _ask_about(transport: Transport) -> ProjectInfo:
    try:
        return transport.call("GET", "/v1/project", ProjectInfo)
    except RefusedError as refusal:
        if refusal.status != 404:  # A server of the first release has no such route.
            raise
        return ProjectInfo()


def _moved_project(home: Home, url: str, info: ProjectInfo, *, moved: bool) -> JoinedProject | None:
    """The membership that a server at a new address belongs to, if it is said to have moved."""
    if not moved or not (projects := joined(home)):
        return None
    same = [own for own in projects if info.id and own.membership.info.id == info.id]
    possible = same or [own for own in projects if not own.membership.info.id]
    if len(possible) == 1:
        return possible[0]
    if not possible:
        raise InputError(f"{url} is none of this host's projects. To add it, leave --moved out.")
    raise InputError(
        f"{url} could be any of {', '.join(own.url for own in possible)}, since servers of the "
        "first release don't say which they are. Leave the others first, or have them upgraded."
    )


def _require_known_at(address: str, project: JoinedProject) -> None:
    """A membership of the first release has no project id, so only its token can tell."""
    with closing(Transport(address, project.membership.token, patience_seconds=5)) as transport:
        try:
            beat = Heartbeat(steps_done={}, pipelines=0, host=HostReport(state="stopped"))
            transport.call("POST", "/v1/heartbeat", HeartbeatReply, beat)
        except RefusedError as refusal:
            raise InputError(
                f"{transport.url} doesn't accept this host as {project.url} did, so nothing has "
                f"changed. To add it as another project, leave --moved out. It said: {refusal}"
            ) from None


def _require_own_id(home: Home, project: JoinedProject | None, url: str, info: ProjectInfo) -> None:
    """A server that gave another project's id would be told the volunteer's secret for that one."""
    for other in joined(home):
        if info.id and other.membership.info.id == info.id and other.id != (project and project.id):
            raise InputError(
                f"{url} says that it is the project that this host has joined at {other.url}. If "
                "its operator has moved it, add --moved, and the host keeps its work and credit."
            )


def _add(home: Home, membership: Membership) -> JoinedProject:
    with changing(home):
        taken = any(own.id == FIRST for own in joined(home)) or _has_units(home.state)
        name = secrets.token_hex(6) if taken else FIRST
        folder = home.state / "projects" / name if taken else home.state
        folder.mkdir(0o700, parents=True, exist_ok=True)
        unconfirmed = membership.model_copy(update={"confirmed": False})
        write_record(folder / "membership.json", _MEMBERSHIP, unconfirmed)
    return JoinedProject(name, folder, unconfirmed)


def _has_units(folder: Path) -> bool:
    """A membership may be damaged, and its units must not go to another project."""
    return any(folder.glob("units/*/grant.json"))


def refresh(home: Home, project: JoinedProject, transport: Transport) -> None:
    """Fetch a project's description, and tell its server whose host this is.

    The server or this host may have been upgraded since the host joined, or the key changed.
    """
    project = update(home, project)  # as it is stored now
    info, known_id = _ask_about(transport), project.membership.info.id
    info = info.model_copy(update={"id": known_id or info.id})
    _require_own_id(home, project, project.url, info)
    update(home, project, info=info)
    if info.id and (key := volunteer_key.read_key(home)):
        secret = volunteer_key.secret_for(key, info.id)
        request = JoinRequest(token=project.membership.token, name="", volunteer=secret)
        transport.call("POST", "/v1/hosts", Joined, request)


# The home's list of projects


def _listings(home: Home) -> dict[Path, _Listing]:
    paths = [home.shared / "project.json", *sorted(home.shared.glob("project-*.json"))]
    return {path: listing for path in paths if (listing := read_record(path, _LISTING))}


def add_to_list(home: Home, welcome: Welcome, invite: str) -> None:
    listings, own, former_url = _listings(home), welcome.project.membership, welcome.former_url
    path = next((p for p, old in listings.items() if old.url in (own.url, former_url)), None)
    invite = invite.strip() or (listings[path].invite if path else "")
    moved = former_url is not None or (path is not None and listings[path].moved)
    if path is None:
        first = home.shared / "project.json"
        path = first.with_stem(f"project-{secrets.token_hex(6)}") if first in listings else first
    listing = _Listing(address=own.address, share=own.share, invite=invite, moved=moved)
    write_record(path, _LISTING, listing)


def take_off_list(home: Home, url: str | None) -> None:
    """Remove one project, or all of them."""
    for path, listing in _listings(home).items():
        if url in (None, listing.url):
            path.unlink(missing_ok=True)


def join_listed(home: Home) -> Iterator[MlcrunchError]:
    """Join each project of the home's that this host is not in yet. Yields what goes wrong."""
    for listing in _listings(home).values():
        if all(listing.url != project.url for project in joined(home)):
            try:
                _join_listing(home, listing)
            except MlcrunchError as error:
                yield error


def _join_listing(home: Home, listing: _Listing) -> None:
    terms: dict[str, Any] = {"key": volunteer_key.read_key(home), "share": listing.share}
    if listing.moved and all(own.membership.info.id for own in joined(home)):
        with suppress(InputError):  # This host may never have joined it at its earlier address.
            join(home, listing.address, listing.invite, moved=True, **terms)
            return
    join(home, listing.address, listing.invite, **terms)


def require_projects(home: Home) -> list[JoinedProject]:
    """A machine that is new to its home joins the home's projects first."""
    errors = [] if joined(home) else list(join_listed(home))
    if not (projects := joined(home)):
        raise errors[0] if errors else InputError(NOT_JOINED)
    return projects


def find(home: Home, typed: str) -> JoinedProject:
    """By its address, with or without the scheme, or by its title."""
    wanted, projects = typed.partition("#")[0].strip().rstrip("/").casefold(), joined(home)
    by_url = [p for p in projects if wanted in (u := p.url.casefold(), u.partition("://")[2])]
    found = by_url or [own for own in projects if own.name.casefold() == typed.strip().casefold()]
    if len(found) == 1:
        return found[0]
    if not projects:
        raise InputError(NOT_JOINED)
    problem = "Several projects have the title" if found else "This host has joined no project"
    raise InputError(f"{problem} '{typed}'. Give one of: {', '.join(own.url for own in projects)}")
