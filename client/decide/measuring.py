"""Opens and closes each device's windows. Anything but steady work at its count spoils one."""

from collections.abc import Iterator

from client.decide import orders
from client.decide.meter import WINDOW_SECONDS, Window
from client.decide.orders import Order
from client.decide.state import Device, HostState


def measure(state: HostState, now: float) -> Iterator[Order]:
    for device in state.devices.values():
        window, family = device.window, device.family
        if family is None or not _steady(state, device):
            device.window = None
        elif window is None or window.count != device.count:
            device.window = Window(device.count, now)
        elif now - window.began >= WINDOW_SECONDS:
            family.observe(window, device.ceiling.count)
            device.window = Window(window.count, now) if window.count == device.count else None
            yield orders.SaveLearned()


def _steady(state: HostState, device: Device) -> bool:
    busy = [pipeline for pipeline in state.pipelines_on(device) if pipeline.unit]
    return len(busy) == device.count > 0 and all(p.working and p.warm for p in busy)
