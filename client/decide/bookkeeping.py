"""What each event changes in the state, and the orders that follow from it directly."""

from typing import assert_never

from client.decide import events, orders
from client.decide.orders import Order
from client.decide.readings import CPU, Readings
from client.decide.state import Device, HeldUnit, HostState, Pipeline, UnitStage
from client.decide.tuning import Learned
from client.pipeline import protocol
from workunits.wire.messages import Fault, HeartbeatReply

MAX_CRASHES = 3
_FAULT_PAUSE_SECONDS = 2.0  # doubled for each fault in a row
_MAX_FAULT_PAUSE_SECONDS = 3600.0
_SMOOTHING_SECONDS = 5.0


def record(state: HostState, event: events.Event, now: float) -> list[Order]:
    match event:
        case events.HostRead():
            _see_devices(state, event.readings)
        case events.StopRequested():
            state.stopping, state.failure = True, state.failure or event.failure
        case events.UnitFound():
            unit = state.units[event.lease] = HeldUnit(event.lease, event.grant, event.device)
            return _report(unit) if event.ended else [orders.FetchUnit(unit.lease, unit.grant)]
        case events.TransferFailed():
            state.trouble = event.problem
        case events.PipelineSpoke():
            return _hear(state, state.pipelines[event.pipeline], event.note, now)
        case events.PipelineExited():
            return _bury(state, state.pipelines.pop(event.pipeline), event.how, now)
        case _:
            state.trouble = None
            return _record_transfer(state, event, now)
    return []


def _record_transfer(state: HostState, event: events.TransferEvent, now: float) -> list[Order]:
    match event:
        case events.LeaseGranted():
            state.units[event.lease] = HeldUnit(event.lease, event.grant, state.asking_for or CPU)
            state.asking_for, state.server_has_work = None, True
            return [orders.FetchUnit(event.lease, event.grant)]
        case events.LeaseDenied():
            for device in state.devices.values():
                device.ask_at = max(device.ask_at, now + max(1.0, event.retry_seconds))
            state.asking_for, state.server_has_work = None, False
        case events.UnitFetched():
            return _shelve(state, state.units[event.lease])
        case events.FetchFailed():
            return _fail(state, state.units[event.lease], event.fault, now)
        case events.ReportDelivered():
            state.server_has_work = True  # What it left unfinished waits again.
            return _drop(state, state.units[event.lease])
        case events.HeartbeatAnswered():
            return _settle(state, event.reply, now)
        case _:
            assert_never(event)
    return []


def _see_devices(state: HostState, readings: Readings) -> None:
    state.readings = readings
    names = {gpu.uuid: f"GPU {gpu.index}: {gpu.name}" for gpu in readings.gpus} | {CPU: "CPU"}
    for device_id, name in names.items():
        if device_id not in state.devices:
            learned = state.remembered.setdefault(device_id, Learned())
            state.devices[device_id] = Device(device_id, name, learned)


def _settle(state: HostState, reply: HeartbeatReply, now: float) -> list[Order]:
    state.beating, state.beat_at = False, now + reply.next_seconds
    settled = [state.units[lease] for lease in reply.settled if lease in state.units]
    for unit in settled:
        unit.settled = True
    # A unit that a pipeline or a transfer is using is dropped when that lets go.
    return [o for unit in settled if unit.stage == UnitStage.READY for o in _drop(state, unit)]


def _hear(state: HostState, pipeline: Pipeline, note: protocol.Note, now: float) -> list[Order]:
    device, unit = state.devices[pipeline.device], pipeline.unit
    if not pipeline.stopping:  # Talking doesn't put off the deadline of a stop.
        pipeline.since = now
    if isinstance(note, protocol.DeviceUnusable):
        device.problem = note.problem
        pipeline.stopping = True
        return []
    if unit is None:
        return []
    if isinstance(note, protocol.Progress):
        _progress(device, pipeline, unit, note)
        return []
    pipeline.unit, pipeline.parking = None, False
    if isinstance(note, protocol.Parked):
        return _shelve(state, unit)
    if note.fault is not None:
        return _fail(state, unit, note.fault, now)
    device.faults, device.last_fault = 0, None
    return _report(unit)


def _progress(device: Device, pipeline: Pipeline, unit: HeldUnit, note: protocol.Progress) -> None:
    unit.steps_done = note.steps_done
    if note.steps_done > unit.furthest_steps:
        unit.furthest_steps, unit.crashes = note.steps_done, 0
    if device.window is not None:
        device.window.add(unit.grant.shape, note.steps, note.seconds)
    rate, weight = note.steps / note.seconds, min(1.0, note.seconds / _SMOOTHING_SECONDS)
    before = pipeline.steps_per_second or rate
    pipeline.steps_per_second = before + weight * (rate - before)
    pipeline.unit_seconds += note.seconds
    pipeline.warm, pipeline.engine = True, note.engine
    pipeline.ram_bytes, pipeline.device_bytes = note.ram_bytes, note.device_bytes
    device.learned.flop_per_second = pipeline.steps_per_second * unit.grant.step_flop
    device.learned.stack_width = note.stack_width


def _bury(state: HostState, pipeline: Pipeline, how: str, now: float) -> list[Order]:
    """The unit goes on from its checkpoint, unless it keeps crashing pipelines."""
    unit = pipeline.unit
    if unit is None:
        return []
    if not pipeline.stopping:
        unit.crashes += 1
    if unit.crashes < MAX_CRASHES:
        return _shelve(state, unit)
    what = "hung" if pipeline.killed else how
    return _fail(state, unit, Fault.of("host", f"Its pipeline {what}, {MAX_CRASHES} times."), now)


def _fail(state: HostState, unit: HeldUnit, fault: Fault, now: float) -> list[Order]:
    device = state.devices.get(unit.device)
    if device is not None and fault.owner in ("host", "network"):
        device.faults, device.last_fault = device.faults + 1, fault.message
        pause = _FAULT_PAUSE_SECONDS * 2 ** min(device.faults - 1, 20)
        device.ask_at = now + min(pause, _MAX_FAULT_PAUSE_SECONDS)
    return _report(unit, fault)


def _shelve(state: HostState, unit: HeldUnit) -> list[Order]:
    unit.stage = UnitStage.READY
    return _drop(state, unit) if unit.settled else []


def _report(unit: HeldUnit, fault: Fault | None = None) -> list[Order]:
    unit.stage = UnitStage.REPORTING
    return [orders.ReportUnit(unit.lease, fault)]


def _drop(state: HostState, unit: HeldUnit) -> list[Order]:
    del state.units[unit.lease]
    return [orders.DropUnit(unit.lease)]
