"""The most pipelines that each device may run, and which limit says so."""

import math

from client.decide.readings import CPU, GpuReading, Readings
from client.decide.state import Ceiling, Device, HostState

_PIPELINE_RAM_BYTES = 500_000_000  # until one has been measured
_RAM_SHARE = 0.9


def factor_count(factor: float) -> int:
    """The factor is the share of a GPU that one pipeline books: 0.33 allows three, 0.34 two."""
    return math.floor(1 / factor + 1e-9)


def set_ceilings(state: HostState, readings: Readings) -> None:
    """GPUs come first, since each of their pipelines books a core before the CPU's do."""
    cores, slots = readings.cores, _ram_slots(state, readings)
    for position, gpu in enumerate(readings.gpus):
        device = state.devices[gpu.uuid]
        later = sum(not state.devices[g.uuid].problem for g in readings.gpus[position + 1 :])
        device.tune = state.preferences.gpu.tune
        device.ceiling = _least(
            device,
            *_gpu_limits(state, device, gpu),
            Ceiling(max(1, cores - later), "each pipeline needs a core"),
            Ceiling(min(slots, max(1, slots - later)), "the host's memory holds no more"),
        )
        cores, slots = cores - device.count, slots - device.count
    cpu, wanted = state.devices[CPU], state.preferences.cpu.max_cores
    allowed = max(wanted.of(readings.cores), 1 if wanted.share else 0)
    booked = cores < readings.cores
    cpu.ceiling = _least(
        cpu,
        Ceiling(max(0, cores), "GPU pipelines book the other cores" if booked else "one a core"),
        Ceiling(allowed, "cpu.max_cores"),
        Ceiling(slots, "the host's memory holds no more"),
    )


def _least(device: Device, *limits: Ceiling) -> Ceiling:
    if device.problem:
        return Ceiling(0, device.problem)
    return min(limits, key=lambda limit: limit.count)


def _gpu_limits(state: HostState, device: Device, gpu: GpuReading) -> list[Ceiling]:
    preferences, limits = state.preferences.gpu, []
    if factor := preferences.utilization_factor:
        limits.append(Ceiling(factor_count(factor), f"gpu.utilization_factor is {factor:g}"))
    used = [p.device_bytes for p in state.pipelines_on(device) if p.device_bytes]
    if not used:
        limits.append(Ceiling(1, "the first pipeline must show how much memory it needs"))
    elif gpu.free_bytes is not None and gpu.total_bytes is not None:
        budget = min(gpu.free_bytes + sum(used), preferences.max_memory.of(gpu.total_bytes))
        limits.append(Ceiling(max(1, budget // max(used)), "its memory holds no more"))
    return limits


def _ram_slots(state: HostState, readings: Readings) -> int:
    used = [pipeline.ram_bytes for pipeline in state.pipelines.values() if pipeline.ram_bytes]
    budget = _RAM_SHARE * (readings.ram_available_bytes + sum(used))
    return max(1, int(budget // max(used, default=_PIPELINE_RAM_BYTES)))
