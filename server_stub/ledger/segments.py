"""A run is a chain of segments, and the first valid segment that extends its head wins.

That one rule covers going on at another host, hand-backs, late reports and duplicates.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy.orm import Session

from server_stub.ledger import leases
from server_stub.storage.tables import LeaseRow, RunRow, SegmentRow, Stage
from workunits.errors import FormatError
from workunits.formats.state import State, check_state
from workunits.formats.unit import Unit
from workunits.wire.messages import Fault, Receipt

MAX_FAILURES = 3


@dataclass(frozen=True)
class Segment:
    """Where a host says that it took one run, from its lease's start."""

    end_step: int
    states: str
    diverged: bool = False
    train_loss: float | None = None


def validate(unit: Unit, states: Mapping[str, State], sha256: str) -> dict[str, Segment]:
    """The segments in an upload, by run key. Raises `FormatError` if it isn't this unit's."""
    header, keys, segments = unit.header, {run.key for run in unit.runs}, {}
    for key, state in states.items():
        if key not in keys or not header.start_step < state.step <= header.target_step:
            raise FormatError(f"run {key!r:.40} at step {state.step} is no part of this lease")
        check_state(state, header.shape)
        epochs = state.step // header.shape.epoch_steps
        if state.diverged:
            segments[key] = Segment(state.step, sha256, diverged=True)
        elif state.finite:  # or else it was handed back while diverging, and is done again
            loss = float(state.curve[epochs - 1, 0]) if epochs else None
            segments[key] = Segment(state.step, sha256, train_loss=loss)
    return segments


def report(
    session: Session, lease: LeaseRow, segments: Mapping[str, Segment], fault: Fault | None
) -> Receipt:
    """End a lease. Only its first report counts, and a repeat gets the same receipt."""
    if lease.stage != "reported":
        winners = [run for run in leases.extendable(lease) if run.key in segments]
        for run in winners:
            _extend(session, run, lease, segments[run.key])
        untouched = leases.release(lease)
        if fault is not None:
            lease.fault = f"{fault.owner}: {fault.message}"
            for run in untouched if fault.owner == "run" else ():
                _blame(run, fault)
        lease.stage, lease.accepted = "reported", len(winners)
    return Receipt(accepted=lease.accepted)


def _extend(session: Session, run: RunRow, lease: LeaseRow, segment: Segment) -> None:
    session.add(
        SegmentRow(
            run_id=run.id,
            start_step=run.head_step,
            end_step=segment.end_step,
            lease_id=lease.id,
            states=segment.states,
        )
    )
    run.head_step, run.head_states = segment.end_step, segment.states
    run.train_loss, run.lease_id, run.error = segment.train_loss, None, None
    if segment.diverged:
        run.stage = Stage.DIVERGED
    else:
        run.stage = Stage.SCORING if run.head_step == run.target_step else Stage.WAITING


def _blame(run: RunRow, fault: Fault) -> None:
    run.failures += 1
    run.error = fault.message
    if run.failures >= MAX_FAILURES:
        run.stage = Stage.FAILED
