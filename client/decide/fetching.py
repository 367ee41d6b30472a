"""When to ask the server for work, and when to send it a heartbeat."""

from collections.abc import Iterator

from client.decide import orders
from client.decide.orders import Order
from client.decide.state import Device, HostState, Pipeline, UnitStage
from workunits.spec.shape import FEATURES
from workunits.wire.messages import Heartbeat, LeaseRequest

UNIT_SECONDS = 600.0
# A unit's successor is fetched only this long before its end: any sooner, and one host would sit
# on the end of a sweep while others idle.
AHEAD_SECONDS = 15.0


def fetch(state: HostState, now: float) -> Iterator[Order]:
    if state.asking_for is not None:
        return
    for device in state.devices.values():
        if now >= device.ask_at and _supply(state, device) < device.count:
            state.asking_for = device.id
            request = LeaseRequest(
                features=sorted(FEATURES),
                seconds=UNIT_SECONDS,
                flop_per_second=device.learned.flop_per_second,
                pipelines=state.total_count,
                stack_width=device.learned.stack_width,
                preferred_shape=device.latest and device.latest.shape,
            )
            yield orders.RequestLease(device.id, request)
            return


def _supply(state: HostState, device: Device) -> int:
    """How many of the device's pipelines have work for the near future."""
    held = sum(
        unit.device == device.id and unit.stage != UnitStage.REPORTING
        for unit in state.units.values()
    )
    return held - sum(map(_nearly_done, state.working_on(device)))


def _nearly_done(pipeline: Pipeline) -> bool:
    if pipeline.unit is None or pipeline.steps_per_second is None:
        return False
    steps_left = pipeline.unit.grant.steps - pipeline.unit.steps_done
    seconds_left = min(steps_left / pipeline.steps_per_second, UNIT_SECONDS - pipeline.unit_seconds)
    return seconds_left < AHEAD_SECONDS


def beat(state: HostState, now: float) -> Iterator[Order]:
    if state.units and not state.beating and now >= state.beat_at:
        state.beating = True
        steps_done = {lease: unit.steps_done for lease, unit in state.units.items()}
        yield orders.SendHeartbeat(Heartbeat(steps_done=steps_done, pipelines=state.total_count))
