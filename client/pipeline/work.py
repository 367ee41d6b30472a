"""One unit's training or proof inside a pipeline, and whose fault it is if that fails."""

import errno
import logging
import time

import psutil

from client.pipeline import inputs, protocol
from client.pipeline.channel import Channel
from client.pipeline.hardware import Processor
from workunits.errors import FormatError
from workunits.files import write_whole
from workunits.formats.state import State, encode_states, read_states
from workunits.formats.unit import Unit
from workunits.training.choice import choose
from workunits.training.method import Method
from workunits.training.proof import retrace, shown_as
from workunits.training.trainer import Trainer, start_of
from workunits.wire.messages import Fault

log = logging.getLogger(__name__)

_NOTE_SECONDS = 0.2
_BUSY_SECONDS = 5.0
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "ALLOC_FAILED")
_CARD_TROUBLE = ("CUDA error", "CUDNN_STATUS", "CUBLAS_STATUS")


class _InterruptedError(Exception):
    pass


class Workbench:
    def __init__(self, hardware: Processor, channel: Channel) -> None:
        self._hardware, self._channel = hardware, channel
        self._width, self._told_at = 1, 0.0

    def carry_out(self, command: protocol.Train) -> protocol.Parked | protocol.Ended:
        self._width = 1
        try:
            unit = inputs.load_unit(command.unit)
            if excess := _excess(unit, command):
                return protocol.Ended(fault=Fault.of("volunteer", excess))
            self._hardware.begin(command.memory_bytes)
            ended = (self._prove if command.challenges else self._train)(unit, command)
            outcome = protocol.Ended() if ended else protocol.Parked()
        except _InterruptedError:
            outcome = protocol.Parked()
        except Exception as error:
            outcome = self._explain(error)
        if not (isinstance(outcome, protocol.Ended) and outcome.fault):
            self._hardware.end()
        return outcome

    def _explain(self, error: Exception) -> protocol.Parked | protocol.Ended:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return protocol.Parked(cause="disk")
        if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
            return protocol.Parked(cause="memory", stack_width=self._width)
        of_host = isinstance(error, OSError | FormatError | ImportError) or any(
            words in str(error) for words in _CARD_TROUBLE
        )
        log.warning("The unit failed: %s", error, exc_info=None if of_host else error)
        return protocol.Ended(fault=Fault.of("host" if of_host else "run", error))

    def _busy(self) -> None:
        if self._channel.interrupted:
            raise _InterruptedError
        if time.monotonic() - self._told_at >= _BUSY_SECONDS:
            self._channel.send(protocol.Busy())
            self._told_at = time.monotonic()

    def _method(self, unit: Unit, command: protocol.Train) -> Method:
        shape, hardware = unit.header.shape, self._hardware
        method = choose(
            shape,
            hardware.device,
            forced=command.engine,
            device_name=hardware.name(),
            waiting=self._busy,
        )
        fitting = max(1, command.memory_bytes // 2 // shape.run_bytes)
        width = min(method.width, fitting, command.most_width or method.width)
        self._width = min(width, len(unit.runs))
        return method.model_copy(update={"width": width})

    def _train(self, unit: Unit, command: protocol.Train) -> bool:
        dataset, starts = (
            inputs.load_dataset(unit, command.blobs),
            inputs.load_starts(unit, command.blobs),
        )
        method = self._method(unit, command)
        trainer = Trainer(unit, dataset, starts, command.checkpoint, method)
        untold_steps, self._told_at = 0, time.monotonic()

        def proceed(steps: int) -> bool:
            nonlocal untold_steps
            untold_steps += steps
            if (seconds := time.monotonic() - self._told_at) >= _NOTE_SECONDS:
                progress = protocol.Progress(
                    steps=untold_steps,
                    seconds=seconds,
                    steps_done=trainer.steps_done,
                    engine=str(method),
                    stack_width=method.width,
                    ram_bytes=psutil.Process().memory_info().rss,
                    device_bytes=self._hardware.device_bytes(),
                )
                self._channel.send(progress)
                untold_steps, self._told_at = 0, self._told_at + seconds
            return not self._channel.interrupted

        return trainer.train(proceed, command.budget_seconds)

    def _prove(self, unit: Unit, command: protocol.Train) -> bool:
        dataset, starts = (
            inputs.load_dataset(unit, command.blobs),
            inputs.load_starts(unit, command.blobs),
        )
        ends, shown = read_states(command.checkpoint), dict[str, State]()
        for run in unit.runs:
            steps = {s for c in command.challenges if c.run == run.key for s in (c.start, c.end)}
            if steps:
                start, legs = start_of(unit, run, starts), ends[run.key].legs
                device = self._hardware.device
                found = retrace(
                    unit.header.shape, run, start, legs, steps, dataset, device, self._busy
                )
                shown |= {shown_as(run.key, step): state for step, state in found.items()}
        write_whole(command.proof, encode_states(shown))
        return True


def _excess(unit: Unit, command: protocol.Train) -> str | None:
    """A unit is held to what its grant declared, before anything of its size is allocated."""
    shape, runs = unit.header.shape, len(unit.runs)
    if runs * shape.state_bytes > command.disk_bytes:
        return "The unit's states are larger than its grant declared."
    if shape.run_bytes + 3 * runs * shape.state_bytes > max(command.memory_bytes, 300_000_000):
        return "The unit needs more memory than this device may use."
    return None
