"""Keeps what the daemon stores within the volunteer's limits."""

from collections.abc import Iterator

from client.decide import orders
from client.decide.orders import Order
from client.decide.readings import Readings
from client.decide.state import HostState

_PLENTY_BYTES = 2**62


def room_bytes(state: HostState, readings: Readings) -> int:
    """For more units, if every dataset that no unit needs were evicted."""
    return max(0, _limit(state, readings) - _held_bytes(state))


def trim(state: HostState) -> Iterator[Order]:
    if (readings := state.readings) is None or not readings.datasets or state.asking:
        return
    needed = {unit.grant.dataset for unit in state.units.values()}
    spare = {name: size for name, size in readings.datasets.items() if name not in needed}
    excess = sum(spare.values()) + _held_bytes(state) - _limit(state, readings)
    for name, size in spare.items():
        if excess > 0:
            excess -= size
            yield orders.EvictDataset(name)


def _limit(state: HostState, readings: Readings) -> int:
    if state.on_demand:
        return _PLENTY_BYTES
    disk, free = state.preferences.disk, readings.disk_free_bytes
    if free is None:
        return disk.max_used
    return min(disk.max_used, free - disk.min_free + sum(readings.datasets.values()), _PLENTY_BYTES)


def _held_bytes(state: HostState) -> int:
    grants = [unit.grant for unit in state.units.values()]
    datasets = {grant.dataset: grant.dataset_bytes for grant in grants}
    return sum(datasets.values()) + sum(grant.own_bytes for grant in grants)
