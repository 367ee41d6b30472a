"""The gateway to NVML. Each reading may be missing on its own."""

from collections.abc import Callable
from typing import Any

import pynvml

from client.decide.readings import GpuReading


class Nvml:
    def __init__(self) -> None:
        # Handles are kept, since looking one up can fail while any card is lost.
        self._cards: list[tuple[Any, str, str, int]] = []
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return
        for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
            handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is not None and (uuid := _ask(pynvml.nvmlDeviceGetUUID, handle)):
                name = _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
                self._cards.append((handle, uuid, name, index))

    def read(self) -> tuple[GpuReading, ...]:
        readings = []
        for handle, uuid, name, index in self._cards:
            memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            total, free = (memory.total, memory.free) if memory else (None, None)
            readings.append(GpuReading(uuid, name, index, total, free))
        return tuple(readings)


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None
