"""A real server on loopback, in a thread, with a clock that the test moves."""

import secrets
import socket
import threading
from contextlib import contextmanager

import uvicorn

from mlcrunch import Project
from server_stub.app import create_app
from server_stub.routes.context import Server
from server_stub.serving import prepare
from server_stub.storage import Storage
from workunits.spec.shape import FEATURES
from workunits.wire.messages import Grant, Joined, JoinRequest, LeaseRequest
from workunits.wire.transport import Transport


def lease_request(**changes):
    usual = {"features": sorted(FEATURES), "seconds": 600, "flop_per_second": 1e12}
    return LeaseRequest(**(usual | {"pipelines": 1, "stack_width": 32} | changes))


class LiveServer:
    def __init__(self, folder, url):
        self.now, self.url, self.folder = 1000.0, url, folder
        self.storage = Storage(folder)
        self.server = Server(self.storage, clock=lambda: self.now)
        self.token, self.invite = prepare(folder, self.server)
        self.project = Project(url, self.token)

    def host(self):
        token = secrets.token_hex(20)
        transport = Transport(self.url, token, patience_seconds=0)
        request = JoinRequest(invite=self.invite, token=token, name="host")
        transport.call("POST", "/v1/hosts", Joined, request)
        transport.headers = {"Authorization": f"Bearer {token}"}
        return transport

    def lease(self, host, **changes):
        lease = secrets.token_hex(16)
        return lease, host.poll(f"/v1/leases/{lease}", Grant, lease_request(**changes))


@contextmanager
def live_server(folder):
    folder.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        live = LiveServer(folder, f"http://127.0.0.1:{listener.getsockname()[1]}")
        web = uvicorn.Server(uvicorn.Config(create_app(live.server), log_level="warning"))
        thread = threading.Thread(target=web.run, args=([listener],))
        thread.start()
        try:
            yield live
        finally:
            web.should_exit = web.force_exit = True
            thread.join()
            live.storage.database.close()
