"""What the daemon has observed of the host. A reading that can't be had is None."""

from dataclasses import dataclass

CPU = "cpu"  # the CPU's device id; a GPU's is its UUID


@dataclass(frozen=True)
class GpuReading:
    uuid: str
    name: str
    index: int  # as nvidia-smi counts
    total_bytes: int | None = None
    free_bytes: int | None = None


@dataclass(frozen=True)
class Readings:
    cores: int
    ram_total_bytes: int
    ram_available_bytes: int
    gpus: tuple[GpuReading, ...] = ()
