"""What a server does between requests: it tends the leases, and keeps its workers running."""

import logging
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from server_stub.ledger import heartbeats, presence
from server_stub.settings import Server
from server_stub.worker.intake import NO_PLUGINS
from workunits.processes import describe_exit, start_child

log = logging.getLogger(__name__)

_TEND_SECONDS = 2.0
_RESTART_SECONDS = 1.0


def tend(server: Server) -> None:
    with server.storage.database.reading() as session:
        counted = presence.count(session, server.clock())
    more = True
    while more:
        with server.storage.database.writing(durable=False) as session:
            now = server.clock()
            whole = heartbeats.pulse(session, now, server.policy)
            whole.hosts, whole.pipelines = counted
            more = heartbeats.expire(session, now)


def _keep_tending(server: Server, stopping: threading.Event) -> None:
    while not stopping.wait(min(_TEND_SECONDS, server.policy.lease_seconds / 5)):
        try:
            tend(server)
        except Exception as error:  # Leases must go on expiring, whatever went wrong this once.
            log.warning("The leases can't be tended: %s", getattr(error, "orig", repr(error)))


def _keep_worker(server: Server, stopping: threading.Event) -> None:
    while not stopping.is_set():
        with start_child(
            "server_stub.worker", environment=NO_PLUGINS, stdin=subprocess.PIPE
        ) as worker:
            assert worker.stdin is not None
            with suppress(BrokenPipeError), worker.stdin:
                worker.stdin.write(server.orders.model_dump_json().encode() + b"\n")
            while worker.poll() is None:
                if stopping.wait(0.2):
                    worker.kill()  # It holds nothing that the database doesn't.
                    return
        log.warning("A worker %s, and is restarted.", describe_exit(worker.returncode))
        stopping.wait(_RESTART_SECONDS)


@contextmanager
def running(server: Server, workers: int) -> Iterator[None]:
    stopping = threading.Event()
    jobs: list[Callable[[Server, threading.Event], None]] = [
        _keep_tending,
        *[_keep_worker] * workers,
    ]
    threads = [threading.Thread(target=job, args=(server, stopping), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join(5)
