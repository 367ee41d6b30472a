"""The daemon's shell: it gathers events, lets `decide` think, and carries out the orders."""

import logging
import queue
import signal
import time
from collections.abc import Callable

from client import status
from client.decide import decide, events, orders
from client.decide.state import HostState
from client.home import Home
from client.journal import narrate
from client.machine import Machine
from client.membership import Membership
from client.pipeline.pool import Pool
from client.preferences import read_preferences
from client.store import Store
from client.transfers import Transfers
from workunits.errors import MlcrunchError
from workunits.spec.shape import EngineName

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0


class Daemon:
    def __init__(
        self,
        home: Home,
        membership: Membership,
        *,
        until_idle: bool = False,
        on_demand: bool = False,
        engine: EngineName | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._home, self._membership, self._clock = home, membership, clock
        self._state = HostState(read_preferences(home.preferences), until_idle, on_demand)
        self._store, self._machine = Store(home), Machine()
        # A SimpleQueue, since that alone may be filled from a signal handler.
        self._events: queue.SimpleQueue[events.Event] = queue.SimpleQueue()
        self._pool = Pool(self._store, self._events.put, engine)
        self._transfers = Transfers(membership, self._store, self._events.put)
        self._tick_at = clock()
        self._shown: status.Status | None = None
        self._exit: orders.Exit | None = None

    def run(self) -> None:
        """Work until SIGINT or SIGTERM, then checkpoint and return. Call it on the main thread."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._events.put(events.StopRequested()))
        with self._store.claim():
            self._state.remembered = self._store.learned()
            for found in self._store.held():
                self._handle(found)
            while self._exit is None:
                self._handle(self._next_event())
        if self._exit.failure:
            raise MlcrunchError(self._exit.failure)

    def _next_event(self) -> events.Event:
        while (wait_seconds := self._tick_at - self._clock()) > 0:
            try:
                return self._events.get(timeout=wait_seconds)
            except queue.Empty:
                pass
        self._tick_at = self._clock() + _TICK_SECONDS
        return events.HostRead(self._machine.read())

    def _handle(self, event: events.Event) -> None:
        narrate(self._state, event)
        if isinstance(event, events.PipelineExited):
            self._pool.forget(event.pipeline)
        for order in decide(self._state, event, self._clock()):
            self._carry_out(order)
        if isinstance(event, events.HostRead) or self._exit:
            self._show()

    def _carry_out(self, order: orders.Order) -> None:
        if isinstance(order, orders.TransferOrder):
            self._transfers.carry_out(order)
        elif isinstance(order, orders.PipelineOrder):
            self._pool.carry_out(order)
        elif isinstance(order, orders.DropUnit):
            _if_possible(lambda: self._store.drop(order.lease))
        elif isinstance(order, orders.SaveLearned):
            _if_possible(lambda: self._store.record_learned(self._state.remembered))
        else:
            self._exit = order

    def _show(self) -> None:
        current = status.describe(self._state, self._membership.url, self._pool.pids())
        if current != self._shown:
            if current.reason and (self._shown is None or current.reason != self._shown.reason):
                log.info("%s", current.reason)
            _if_possible(lambda: status.write_status(self._home, current))
            self._shown = current


def _if_possible(write: Callable[[], None]) -> None:
    """For writes that no result depends on, and that a full disk must not turn into a crash."""
    try:
        write()
    except OSError as error:
        log.warning("A file can't be written: %s", error)
