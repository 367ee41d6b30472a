"""Running a server: its folder, its secrets, its socket and its worker."""

import logging
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from filelock import FileLock, Timeout
from sqlalchemy.exc import DatabaseError

from server_stub.app import create_app
from server_stub.ledger import access, leases
from server_stub.routes.context import Server
from server_stub.storage import Storage, migrations
from workunits.errors import InputError
from workunits.files import write_whole
from workunits.processes import describe_exit, start_child

log = logging.getLogger(__name__)

_RESTART_SECONDS = 2.0


@dataclass(frozen=True)
class Address:
    url: str
    admin_token: str
    invite_code: str


def serve(
    folder: Path,
    host: str,
    port: int,
    on_ready: Callable[[Address], None],
    lease_seconds: float = leases.LEASE_SECONDS,
) -> None:
    """Serve until SIGINT or SIGTERM."""
    with _claim(folder), _listen(host, port) as listener:
        server = Server(Storage(folder), lease_seconds)
        token, invite = prepare(folder, server)
        config = uvicorn.Config(
            create_app(server), log_level="warning", timeout_graceful_shutdown=5
        )
        with _keep_worker(folder):
            on_ready(Address(_url(host, listener.getsockname()[1]), token, invite))
            uvicorn.Server(config).run([listener])


def prepare(folder: Path, server: Server) -> tuple[str, str]:
    """Make or upgrade the project in a folder. Returns its admin token and first invite."""
    token, invite = _secret(folder / "admin.token"), _secret(folder / "invite.code")
    try:
        with server.storage.database.writing() as session:
            migrations.upgrade(session.connection())
            access.set_first_secrets(session, token, invite)
            leases.forgive_outage(session, server.clock(), server.lease_seconds)
    except DatabaseError as error:
        raise InputError(
            f"The database in {folder} can't be opened: {error.orig}. Restore it from a backup."
        ) from None
    server.storage.blobs.remove_drafts()
    return token, invite


def _secret(path: Path) -> str:
    """The file is the truth: removing it gives a new secret at the next start."""
    if not path.exists() or not path.read_text().strip():
        write_whole(path, f"{secrets.token_hex(20)}\n".encode(), private=True)
    return path.read_text().strip()


@contextmanager
def _claim(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        claimed = FileLock(folder / "server.lock").acquire(timeout=2)
    except Timeout:
        raise InputError(f"Another server is using {folder}. Stop it first.") from None
    except OSError as error:
        raise InputError(f"{folder} can't hold a project: {error.strerror}.") from None
    with claimed:
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Can't listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(host: str, port: int) -> str:
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


@contextmanager
def _keep_worker(folder: Path) -> Iterator[None]:
    stopping = threading.Event()

    def supervise() -> None:
        while not stopping.is_set():
            worker = start_child("server_stub.worker", folder)
            while worker.poll() is None:
                if stopping.wait(0.2):
                    worker.kill()  # It holds nothing that the database doesn't.
                    worker.wait()
                    return
            log.warning("The worker %s, and is restarted.", describe_exit(worker.returncode))
            stopping.wait(_RESTART_SECONDS)

    thread = threading.Thread(target=supervise, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
