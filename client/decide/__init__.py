"""The daemon's decisions, as pure code: events and the time go in, orders come out."""

from client.decide import bookkeeping, ceilings, fetching, measuring, orders, supervision
from client.decide.events import Event
from client.decide.orders import Order
from client.decide.state import HostState

_FAULTS_TO_GIVE_UP = 3


def decide(state: HostState, event: Event, now: float) -> list[Order]:
    given = bookkeeping.record(state, event, now)
    if state.readings is None:
        return given
    ceilings.set_ceilings(state, state.readings)
    if (state.until_idle or state.on_demand) and not state.stopping:
        _end_job(state)
    given += supervision.supervise(state, now)
    given += measuring.measure(state, now)
    if not state.stopping:
        given += [*fetching.fetch(state, now), *fetching.beat(state, now)]
    elif not state.pipelines:
        given += [orders.SaveLearned(), orders.Exit(state.failure)]
    return given


def _end_job(state: HostState) -> None:
    """A job that was to finish the work must end, too, where it can't."""
    devices = state.devices.values()
    if all(d.ceiling.count == 0 or d.faults >= _FAULTS_TO_GIVE_UP for d in devices):
        reasons = "; ".join(f"{d.name}: {d.last_fault or d.ceiling.why}" for d in devices)
        state.stopping, state.failure = True, f"No device can train. {reasons}"
    elif state.until_idle and not (state.units or state.server_has_work or state.asking_for):
        state.stopping = True
