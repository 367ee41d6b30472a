"""The steps of a unit's way through a host."""

from collections.abc import Sequence

from client.decide import orders
from client.decide.orders import Order
from client.decide.state import HeldUnit, HostState, UnitStage
from workunits.wire.messages import Challenge, Fault

_FAULT_PAUSE_SECONDS = 2.0  # doubled for each fault in a row
_MAX_FAULT_PAUSE_SECONDS = 3600.0


def shelve(state: HostState, unit: HeldUnit) -> list[Order]:
    unit.stage = UnitStage.READY
    return drop(state, unit) if unit.settled else []


def refetch(unit: HeldUnit) -> list[Order]:
    unit.stage = UnitStage.FETCHING
    return [orders.FetchUnit(unit.lease, unit.grant)]


def report(unit: HeldUnit, fault: Fault | None = None) -> list[Order]:
    unit.stage, challenges, unit.challenges = UnitStage.REPORTING, unit.challenges, ()
    if challenges:
        unit.answered.update(challenge.id for challenge in challenges)
        return [orders.SendProof(unit.lease, challenges, made=fault is None)]
    return [orders.ReportUnit(unit.lease, fault)]


def fail(state: HostState, unit: HeldUnit, fault: Fault, now: float) -> list[Order]:
    """A device whose units keep failing asks for more ever less often."""
    device = state.devices.get(unit.device)
    if device is not None and fault.owner == "host" and not unit.challenges:
        device.faults, device.last_fault = device.faults + 1, fault.message
        pause = _FAULT_PAUSE_SECONDS * 2 ** min(device.faults - 1, 20)
        device.ask_at = now + min(pause, _MAX_FAULT_PAUSE_SECONDS)
    return report(unit, fault)


def keep(unit: HeldUnit, challenges: Sequence[Challenge]) -> None:
    unit.challenges = tuple(c for c in challenges if c.id not in unit.answered)
    unit.stage = UnitStage.READY if unit.challenges else UnitStage.KEPT
    unit.begun, unit.crashes = True, 0


def drop(state: HostState, unit: HeldUnit) -> list[Order]:
    del state.units[unit.lease]
    return [orders.DropUnit(unit.lease)]
