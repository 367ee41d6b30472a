"""What the doctor finds."""

from pydantic import BaseModel


class Check(BaseModel):
    engine: str
    network: str = ""
    problem: str | None = None
    speedup: float | None = None  # over `reference`, on a cut-down batch


class Measurement(BaseModel):
    """Steps a second, by the number of processes."""

    workload: str
    throughputs: dict[int, float]
    stock: dict[int, float]


class DeviceFindings(BaseModel):
    id: str
    name: str
    problem: str | None = None
    checks: list[Check] = []
    measurements: list[Measurement] = []
