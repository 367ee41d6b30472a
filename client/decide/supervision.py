"""Keeps each device's pipelines at its count, and ends those that hang or aren't needed."""

from collections.abc import Iterator

from client.decide import orders
from client.decide.orders import Order
from client.decide.state import Device, HeldUnit, HostState, Pipeline, UnitStage

STOP_SECONDS = 8.0  # from a request to exit until a kill
SILENCE_SECONDS = 600.0  # from a pipeline's last word until it counts as hung
IDLE_SECONDS = 120.0  # that a pipeline with no unit is kept, since waking is cheaper than starting


def supervise(state: HostState, now: float) -> Iterator[Order]:
    for pipeline in state.pipelines.values():
        yield from _watch(state, pipeline, now)
    if not state.stopping:
        for device in state.devices.values():
            yield from _park_surplus(state, device)
            yield from _fill(state, device, now)
    for pipeline in state.pipelines.values():
        if pipeline.unit is None:
            pipeline.warm, pipeline.steps_per_second = False, None


def _watch(state: HostState, pipeline: Pipeline, now: float) -> Iterator[Order]:
    device, waited = state.devices[pipeline.device], now - pipeline.since
    if pipeline.killed:
        return
    if pipeline.stopping:
        overdue = waited > STOP_SECONDS
    else:
        overdue = pipeline.unit is not None and waited > SILENCE_SECONDS
    staying = sum(not other.stopping for other in state.pipelines_on(device))
    unneeded = pipeline.unit is None and (waited > IDLE_SECONDS or staying > device.ceiling.count)
    if overdue:
        pipeline.killed = True
        yield orders.KillPipeline(pipeline.id)
    elif not pipeline.stopping and (state.stopping or unneeded):
        pipeline.stopping, pipeline.since = True, now
        yield orders.StopPipeline(pipeline.id)


def _park_surplus(state: HostState, device: Device) -> Iterator[Order]:
    wanted = [p for p in state.working_on(device) if p.unit and not p.unit.settled][: device.count]
    for pipeline in state.working_on(device):
        if pipeline not in wanted:
            pipeline.parking = True
            yield orders.ParkPipeline(pipeline.id)


def _fill(state: HostState, device: Device, now: float) -> Iterator[Order]:
    while len(state.working_on(device)) < device.count and (unit := _next_unit(state, device)):
        present = state.pipelines_on(device)
        pipeline = next((p for p in present if p.unit is None and not p.stopping), None)
        if pipeline is None:
            if len(present) >= device.count:  # One is about to come free, or to make room.
                return
            state.pipelines_started += 1
            pipeline = Pipeline(state.pipelines_started, device.id, now)
            state.pipelines[pipeline.id] = pipeline
            yield orders.StartPipeline(pipeline.id, device.id)
        pipeline.unit, pipeline.since, pipeline.unit_seconds = unit, now, 0.0
        unit.stage, unit.device, device.latest = UnitStage.TRAINING, device.id, unit.grant
        yield orders.TrainUnit(pipeline.id, unit.lease, unit.grant)


def _next_unit(state: HostState, device: Device) -> HeldUnit | None:
    """The oldest ready unit that is the device's own, or that its own device can't take."""

    def available(unit: HeldUnit) -> bool:
        owner = state.devices.get(unit.device)
        return owner is device or owner is None or owner.count == 0

    ready = (unit for unit in state.units.values() if unit.stage == UnitStage.READY)
    return next(filter(available, ready), None)
