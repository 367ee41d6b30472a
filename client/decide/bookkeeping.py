"""What each event changes in the state, and the orders that follow from it directly."""

from typing import assert_never

from client.decide import events, hearing, observing, orders, units
from client.decide.orders import Order
from client.decide.readings import CPU
from client.decide.state import HeldUnit, HostState, UnitStage
from workunits.wire.messages import Denial, Fault, HeartbeatReply

_IDLE_ASK_SECONDS = 10.0  # the longest that an idle host waits, unless the server says longer
_IDLE_BEAT_SECONDS = 60.0


def record(state: HostState, event: events.Event, now: float) -> list[Order]:
    if isinstance(event, events.HostEvent):
        return observing.observe(state, event, now)
    match event:
        case events.UnitFound(lease, grant):
            unit = HeldUnit(lease, grant, event.device, deadline=now, begun=event.begun)
            state.units[lease] = unit
            return units.report(unit) if event.ended else [orders.FetchUnit(lease, grant)]
        case events.TransferFailed():
            state.trouble = event.problem
            return []
        case events.PipelineSpoke():
            return hearing.hear(state, event, now)
        case events.PipelineExited():
            return hearing.bury(state, event, now)
        case _:
            state.trouble = None
            return _record_transfer(state, event, now)


def _record_transfer(state: HostState, event: events.TransferEvent, now: float) -> list[Order]:
    match event:
        case events.LeaseGranted():
            return _accept(state, event, now)
        case events.LeaseDenied():
            _wait(state, event.denial, now)
        case events.UnitFetched():
            return units.shelve(state, state.units[event.lease])
        case events.FetchFailed():
            return units.fail(state, state.units[event.lease], event.fault, now)
        case events.ReportDelivered():
            unit = state.units[event.lease]
            if not event.receipt.keep:
                return _let_go(state, unit, now)
            units.keep(unit, event.receipt.prove)
        case events.HeartbeatAnswered():
            return _settle(state, event.reply, now)
        case _:
            assert_never(event)
    return []


def _accept(state: HostState, event: events.LeaseGranted, now: float) -> list[Order]:
    lease, grant = event.lease, event.grant
    device, disk_bytes = state.asking or (CPU, 0)
    state.asking, state.denial, state.denials = None, None, 0
    cached = state.readings is not None and grant.dataset in state.readings.datasets
    cached = cached or any(unit.grant.dataset == grant.dataset for unit in state.units.values())
    unit = state.units[lease] = HeldUnit(lease, grant, device, now + grant.deadline_seconds)
    if grant.own_bytes + (0 if cached else grant.dataset_bytes) > disk_bytes:
        return units.fail(state, unit, Fault.of("host", "It needs more disk than allowed."), now)
    return [orders.FetchUnit(lease, grant)]


def _wait(state: HostState, denial: Denial, now: float) -> None:
    state.denials += 1
    patience = 1.0 if state.on_demand or denial.soon else min(state.denials, _IDLE_ASK_SECONDS)
    if state.asking is not None:
        device = state.devices[state.asking[0]]
        device.ask_at = max(device.ask_at, now + max(patience, denial.retry_seconds))
    state.asking, state.denial = None, denial


def _let_go(state: HostState, unit: HeldUnit, now: float) -> list[Order]:
    state.denial = None  # What it left unfinished waits again.
    state.idle_beat_at = min(state.idle_beat_at, now)  # for the new credit
    return units.drop(state, unit)


def _settle(state: HostState, reply: HeartbeatReply, now: float) -> list[Order]:
    state.beating, state.beat_at = False, now + max(1.0, reply.next_seconds)
    state.idle_beat_at, state.standing = now + _IDLE_BEAT_SECONDS, reply.standing
    given = []
    for unit in list(state.units.values()):
        unit.settled |= unit.lease in reply.settled
        # A unit that a pipeline or a transfer is using is dropped when that lets go.
        if unit.settled and unit.stage in (UnitStage.READY, UnitStage.KEPT):
            given += _let_go(state, unit, now)
        elif unit.stage == UnitStage.KEPT:
            units.keep(unit, reply.prove.get(unit.lease, ()))
    return given
