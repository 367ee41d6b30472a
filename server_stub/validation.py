"""The checks that every upload gets before anything refers to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from workunits.errors import FormatError
from workunits.formats import marks
from workunits.formats.state import State, check_array, check_state
from workunits.formats.unit import Unit, UnitHeader


@dataclass(frozen=True)
class Segment:
    """Where a host says that it took one run, from its lease's start."""

    end_step: int
    ending: str | None = None  # diverged or finished
    curve: bytes = b""


def validate(
    unit: Unit, states: Mapping[str, State], start_of: Callable[[str], State]
) -> dict[str, Segment]:
    """The segments in an upload, by run key. Raises `FormatError` if it isn't this unit's."""
    header, keys, segments = unit.header, {run.key for run in unit.runs}, {}
    for key, state in states.items():
        if key not in keys or not header.start_step < state.step <= header.target_step:
            raise FormatError(f"run {key!r:.40} at step {state.step} is no part of this lease")
        check_state(state, header.shape)
        if state.diverged or state.finite:  # or else it was handed back while diverging
            if header.marked:
                _check_commitment(header, state, start_of(key) if key in unit.starts else None)
            segments[key] = segment_of(header, state)
    return segments


def segment_of(header: UnitHeader, state: State) -> Segment:
    ending = "diverged" if state.diverged else "finished" if state.ended(header.shape) else None
    return Segment(
        state.step, ending, state.curve[: state.step // header.shape.epoch_steps].tobytes()
    )


def _check_commitment(header: UnitHeader, state: State, start: State | None) -> None:
    """What is uploaded must be what the marks vouch for, since only they are audited."""
    shape, before = header.shape, marks.marks_until(header.shape, header.start_step)
    check_array("marks", state.marks, (marks.marks_until(shape, state.step) - before, 2), np.uint64)
    if state.diverged:
        return
    if marks.is_mark(shape, state.step):
        uploaded = [state.weights, state.moments] if len(state.moments) else [state.weights]
        if state.marks[-1, : len(uploaded)].tolist() != list(map(marks.fingerprint, uploaded)):
            raise FormatError("the weights are not those of the last mark")
    epochs_before = header.start_step // shape.epoch_steps
    if start and not np.array_equal(state.curve[:epochs_before], start.curve[:epochs_before]):
        raise FormatError("the curve of earlier segments has been changed")
    if len(state.best):
        step = (int(state.val_losses(shape).argmin()) + 1) * shape.epoch_steps
        if start and step <= header.start_step:
            expected = marks.fingerprint(start.best)
        else:
            expected = int(state.marks[marks.marks_until(shape, step) - before - 1, 0])
        if marks.fingerprint(state.best) != expected:
            raise FormatError("the best weights are not those of the best epoch")
