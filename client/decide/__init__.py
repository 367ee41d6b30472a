"""The daemon's decisions, as pure code: events and the time go in, orders come out."""

from client.decide import (
    bookkeeping,
    ceilings,
    disk,
    fetching,
    hearing,
    measuring,
    orders,
    placing,
    rules,
    supervision,
)
from client.decide.events import Event, PipelineSpoke
from client.decide.orders import Order
from client.decide.state import HostState
from client.pipeline.protocol import Progress

_FAULTS_TO_GIVE_UP = 3


def decide(state: HostState, event: Event, now: float) -> list[Order]:
    if isinstance(event, PipelineSpoke) and isinstance(event.note, Progress):
        return hearing.hear(state, event, now)  # These come often; the next reading acts on them.
    given = bookkeeping.record(state, event, now)
    if state.readings is None:
        return given
    rules.set_holds(state, state.readings, now)
    ceilings.set_ceilings(state, state.readings)
    if (state.until_idle or state.on_demand) and not state.stopping:
        _end_job(state)
    given += measuring.close_windows(state, now)
    given += supervision.supervise(state, now)
    if not state.stopping:
        given += placing.place(state, now)
        given += [*disk.trim(state), *fetching.fetch(state, now), *fetching.beat(state, now)]
    elif not state.pipelines:
        given += [orders.SaveLearned(), orders.Exit(state.failure)]
    given += supervision.throttle(state, now)
    measuring.open_windows(state, now)
    return given


def _end_job(state: HostState) -> None:
    """A job that was to finish the work must end, too, where it can't. A hold only delays it."""
    devices = state.devices.values()
    hopeless = (
        (device.ceiling.count == 0 and not device.hold and not state.pipelines)
        or device.faults >= _FAULTS_TO_GIVE_UP
        for device in devices
    )
    no_more = fetching.finishing(state) or (state.denial and not state.denial.soon)
    if all(hopeless):
        reasons = "; ".join(f"{d.name}: {d.last_fault or d.ceiling.why}" for d in devices)
        state.stopping, state.failure = True, f"No device can train. {reasons}"
    elif state.until_idle and no_more and not (state.units or state.asking):
        state.stopping = True
