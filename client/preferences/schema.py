"""The keys of app_config.yaml, and their defaults."""

from pydantic import Field

from client.preferences.values import Amount, Cores, Factor, Memory
from workunits.spec.schema import FileVersion, Schema


class GpuPreferences(Schema):
    utilization_factor: Factor = None
    tune: bool = True
    max_memory: Memory = Amount(share=0.8)


class CpuPreferences(Schema):
    max_cores: Cores = Amount(share=1.0)


class Preferences(Schema):
    version: FileVersion = 1
    gpu: GpuPreferences = Field(default_factory=GpuPreferences)
    cpu: CpuPreferences = Field(default_factory=CpuPreferences)
