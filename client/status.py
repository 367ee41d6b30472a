"""What the daemon is doing and why, as a file that `mlcrunch status` reads."""

from collections.abc import Mapping

from pydantic import BaseModel

from client.decide.state import Device, HostState, Pipeline, UnitStage
from client.home import Home
from client.membership import read_membership
from client.store import Store, read_record, write_record
from workunits.formats.header import Format


class PipelineStatus(BaseModel):
    pid: int | None
    sweep: str | None = None
    runs: int = 0
    progress: float = 0.0  # 0 to 1
    engine: str | None = None
    steps_per_second: float | None = None


class DeviceStatus(BaseModel):
    id: str
    name: str
    count: int
    why: str
    ceiling: int
    ceiling_why: str
    steps_per_second: float  # now
    throughputs: dict[int, float]  # steps a second, at each count that has been measured
    pipelines: list[PipelineStatus]


class Status(BaseModel):
    running: bool
    server: str | None
    reason: str | None = None  # why nothing is training
    trouble: str | None = None
    units: dict[UnitStage, int] = {}
    devices: list[DeviceStatus] = []


_STATUS = Format("status", 1, Status)


def write_status(home: Home, status: Status) -> None:
    write_record(home.state / "status.json", _STATUS, status, durable=False)


def read_status(home: Home) -> Status:
    """The running daemon's status; or, if there is none, what the last one had measured."""
    membership = read_membership(home)
    if membership is None:
        reason = "This host has joined no server. Use `mlcrunch join URL --invite CODE`."
        return Status(running=False, server=None, reason=reason)
    status = read_record(home.state / "status.json", _STATUS)
    if Store(home).is_claimed():
        return status or Status(running=True, server=membership.url, reason="It is starting.")
    stopped = {"pipelines": [], "steps_per_second": 0.0}
    return Status(
        running=False,
        server=membership.url,
        reason="The daemon is not running. Start it with `mlcrunch run`.",
        devices=[device.model_copy(update=stopped) for device in status.devices] if status else [],
    )


def describe(state: HostState, server: str, pids: Mapping[int, int]) -> Status:
    stages = [unit.stage for unit in state.units.values()]
    return Status(
        running=True,
        server=server,
        reason=_reason(state),
        trouble=state.trouble,
        units={stage: stages.count(stage) for stage in UnitStage},
        devices=[_device(state, device, pids) for device in state.devices.values()],
    )


def _reason(state: HostState) -> str | None:
    devices = state.devices.values()
    if any(pipeline.working for pipeline in state.pipelines.values()):
        return None
    if state.stopping:
        return "It is stopping."
    if state.total_count == 0:
        return "No device may train. " + "; ".join(f"{d.name}: {d.ceiling.why}" for d in devices)
    if state.trouble:
        return state.trouble
    if any(unit.stage == UnitStage.FETCHING for unit in state.units.values()):
        return "Work is being downloaded."
    if fault := next((device.last_fault for device in devices if device.last_fault), None):
        return f"It waits before asking for more work, since the last failed: {fault}"
    return "It is asking for work." if state.server_has_work else "The server has no work."


def _device(state: HostState, device: Device, pids: Mapping[int, int]) -> DeviceStatus:
    pipelines, family = state.pipelines_on(device), device.family
    curve = sorted(family.governor.curve.items()) if family else []
    return DeviceStatus(
        id=device.id,
        name=device.name,
        count=device.count,
        why=_why(device),
        ceiling=device.ceiling.count,
        ceiling_why=device.ceiling.why,
        steps_per_second=sum(pipeline.steps_per_second or 0.0 for pipeline in pipelines),
        throughputs={count: point.throughput for count, point in curve},
        pipelines=[_pipeline(pipeline, pids.get(pipeline.id)) for pipeline in pipelines],
    )


def _why(device: Device) -> str:
    if device.ceiling.count <= 1:
        return f"the ceiling allows no more: {device.ceiling.why}"
    if not device.tune:
        return "gpu.tune is off, so it runs the ceiling"
    if device.family is None:
        return "the ceiling, until there is work to measure"
    return device.family.governor.explain(device.ceiling.count)


def _pipeline(pipeline: Pipeline, pid: int | None) -> PipelineStatus:
    if (unit := pipeline.unit) is None:
        return PipelineStatus(pid=pid)
    return PipelineStatus(
        pid=pid,
        sweep=unit.grant.sweep,
        runs=unit.grant.runs,
        progress=unit.steps_done / max(1, unit.grant.steps),
        engine=pipeline.engine,
        steps_per_second=pipeline.steps_per_second,
    )
