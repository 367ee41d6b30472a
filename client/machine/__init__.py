"""What the daemon can find out about the host."""

import os

import psutil

from client.decide.readings import Readings
from client.machine.nvml import Nvml


class Machine:
    def __init__(self) -> None:
        self._nvml = Nvml()

    def read(self) -> Readings:
        memory = psutil.virtual_memory()
        return Readings(usable_cores(), memory.total, memory.available, self._nvml.read())


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
