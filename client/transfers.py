"""The daemon's exchanges with the server.

Each has a thread of its own, so that a bad file holds up only its own units. Each goes on trying
until it has an outcome, and posts that as one event.
"""

import functools
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import assert_never

from client.decide import events, orders
from client.membership import Membership
from client.store import Store
from workunits.files import write_whole
from workunits.wire.messages import Fault, Grant, HeartbeatReply, Receipt, Report
from workunits.wire.transport import CorruptError, RefusedError, Transport

log = logging.getLogger(__name__)

_DISK_PAUSE_SECONDS = 5.0
_REFUSAL_PAUSE_SECONDS = 60.0

_Exchange = Callable[[Transport], events.TransferEvent]


class Transfers:
    def __init__(
        self, membership: Membership, store: Store, post: Callable[[events.Event], None]
    ) -> None:
        self._membership, self._store, self._post = membership, store, post
        self._downloading: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def carry_out(self, order: orders.TransferOrder) -> None:
        match order:
            case orders.RequestLease():
                exchange = functools.partial(self._lease, order)
            case orders.FetchUnit():
                exchange = functools.partial(self._fetch, order)
            case orders.ReportUnit():
                exchange = functools.partial(self._report, order)
            case orders.SendHeartbeat():
                exchange = functools.partial(self._beat, order)
            case _:
                assert_never(order)
        threading.Thread(target=self._persist, args=(exchange,), daemon=True).start()

    def _persist(self, exchange: _Exchange) -> None:
        url, token = self._membership.url, self._membership.token
        transport = Transport(url, token, patience_seconds=math.inf, on_retry=self._complain)
        with closing(transport):
            while (event := self._attempt(exchange, transport)) is None:
                pass
        self._post(event)

    def _attempt(self, exchange: _Exchange, transport: Transport) -> events.Event | None:
        try:
            return exchange(transport)
        except RefusedError as refusal:
            if refusal.status == 401:
                return events.StopRequested(f"{transport.url} turned this host away. {refusal}")
            self._complain(f"{transport.url} refused a request: {refusal}")
            time.sleep(_REFUSAL_PAUSE_SECONDS)
        except OSError as error:
            self._complain(f"This host's disk has a problem: {error}.")
            time.sleep(_DISK_PAUSE_SECONDS)
        except Exception as error:  # A thread that died unheard would leave the daemon waiting.
            log.exception("A transfer failed unexpectedly.")
            return events.StopRequested(f"A transfer failed unexpectedly: {error!r}")
        return None

    def _complain(self, problem: str) -> None:
        self._post(events.TransferFailed(problem))

    def _lease(self, order: orders.RequestLease, transport: Transport) -> events.TransferEvent:
        lease = self._store.lease_to_ask_for()
        reply = transport.poll(f"/v1/leases/{lease}", Grant, order.request)
        if not isinstance(reply, Grant):
            return events.LeaseDenied(reply)
        self._store.unit(lease).record_grant(reply, order.device)
        return events.LeaseGranted(lease, reply)

    def _fetch(self, order: orders.FetchUnit, transport: Transport) -> events.TransferEvent:
        try:
            for sha256, path in self._store.blobs(order.lease, order.grant).items():
                with self._downloading[sha256]:
                    if not path.exists():
                        transport.download(sha256, path)
            if not (unit := self._store.unit(order.lease).unit).exists():
                write_whole(unit, transport.fetch(f"/v1/leases/{order.lease}/unit"))
        except (CorruptError, RefusedError) as error:
            return events.FetchFailed(order.lease, Fault.of("network", str(error)))
        return events.UnitFetched(order.lease)

    def _report(self, order: orders.ReportUnit, transport: Transport) -> events.TransferEvent:
        folder = self._store.unit(order.lease)
        fault, states = folder.record_ending(order.fault), None
        try:
            if folder.checkpoint.exists():
                states = transport.upload(folder.checkpoint, {"lease": order.lease})
            report = Report(states=states, fault=fault)
            transport.call("PUT", f"/v1/leases/{order.lease}/report", Receipt, report)
        except RefusedError as refusal:
            if refusal.status == 401:
                raise
            log.warning("The server refused the report of unit %s: %s", order.lease[:8], refusal)
        return events.ReportDelivered(order.lease)

    def _beat(self, order: orders.SendHeartbeat, transport: Transport) -> events.TransferEvent:
        reply = transport.call("POST", "/v1/heartbeat", HeartbeatReply, order.beat)
        return events.HeartbeatAnswered(reply)
