"""The daemon's log: a line for each event that a volunteer might care about."""

import logging

from client.decide import events
from client.decide.state import HostState
from client.pipeline import protocol

log = logging.getLogger(__name__)


def narrate(state: HostState, event: events.Event) -> None:
    """Call this before the event has changed the state."""
    match event:
        case events.LeaseGranted(lease, grant):
            log.info("Unit %.8s: %d runs of sweep %s.", lease, grant.runs, grant.sweep)
        case events.UnitFound(lease, grant):
            log.info(
                "Unit %.8s: going on with %d runs of sweep %s.", lease, grant.runs, grant.sweep
            )
        case events.ReportDelivered(lease):
            log.info("Unit %.8s: reported.", lease)
        case events.FetchFailed(lease, fault):
            log.warning("Unit %.8s can't be fetched: %s", lease, fault.message)
        case events.TransferFailed(problem) if state.trouble is None:
            log.warning("%s Trying again.", problem)
        case events.PipelineExited(pipeline, how) if not state.pipelines[pipeline].stopping:
            log.warning("A pipeline %s.", how)
        case events.PipelineSpoke(pipeline, protocol.DeviceUnusable(problem=problem)):
            log.warning("%s: %s", state.devices[state.pipelines[pipeline].device].name, problem)
