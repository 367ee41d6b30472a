"""Opens and closes each device's windows. Anything but steady work at its count spoils one."""

from collections.abc import Iterator

from client.decide import meter, orders
from client.decide.orders import Order
from client.decide.state import Device, HostState


def close_windows(state: HostState, now: float) -> Iterator[Order]:
    for device in state.devices.values():
        window, family = device.window, device.family
        if window and family and now - window.began >= meter.WINDOW_SECONDS:
            if _fits(state, device, window):
                family.observe(window, device.ceiling.count)
                yield orders.SaveLearned()
            device.window = None


def open_windows(state: HostState, now: float) -> None:
    for device in state.devices.values():
        if device.window is None or not _fits(state, device, device.window):
            family = device.latest.family if device.latest else ""
            window = meter.Window(device.count, now, family, device.duty)
            device.window = window if _fits(state, device, window) else None


def _fits(state: HostState, device: Device, window: meter.Window) -> bool:
    busy = [pipeline for pipeline in state.pipelines_on(device) if pipeline.unit]
    return (
        device.latest is not None
        and (window.family, window.duty) == (device.latest.family, device.duty)
        and len(busy) == window.count == device.count > 0
        and device.duty > 0
        and all(p.working and p.warm and p.unit and p.unit.to_train for p in busy)
    )
