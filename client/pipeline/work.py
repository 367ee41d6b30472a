"""One unit's training inside a pipeline, and whose fault it is if that fails."""

import dataclasses
import functools
import logging
import time
from pathlib import Path

import psutil

from client.pipeline import protocol
from client.pipeline.channel import Channel
from workunits.engines import open_stack
from workunits.engines.torch_common import peak_device_bytes
from workunits.errors import FormatError
from workunits.files import sha256_of
from workunits.formats.dataset import Dataset, read_dataset
from workunits.formats.state import State, check_state, read_states
from workunits.formats.unit import Unit, read_unit
from workunits.training.choice import stack_width
from workunits.training.trainer import Method, Trainer
from workunits.wire.messages import Fault

log = logging.getLogger(__name__)

_NOTE_SECONDS = 0.2
_CUDA_CONTEXT_BYTES = 500_000_000  # which torch's own count leaves out


class Workbench:
    def __init__(self, device: str, channel: Channel) -> None:
        self._device, self._channel = device, channel

    def train(self, command: protocol.Train) -> protocol.Parked | protocol.Ended:
        try:
            return protocol.Ended() if self._train(command) else protocol.Parked()
        except Exception as error:
            log.exception("The unit failed.")
            of_host = isinstance(error, OSError | MemoryError | FormatError) or any(
                words in str(error) for words in ("out of memory", "allocate memory", "CUDA error")
            )
            return protocol.Ended(fault=Fault.of("host" if of_host else "run", error))

    def _train(self, command: protocol.Train) -> bool:
        unit = read_unit(command.unit)
        dataset = _dataset(command.blobs[unit.header.dataset])
        engine = command.engine or "stacked"
        width = 1 if engine == "reference" else stack_width(unit.header.shape, self._device)
        method = Method(
            lambda setup: open_stack(engine, dataclasses.replace(setup, device=self._device)), width
        )
        trainer = Trainer(unit, dataset, _starts(unit, command.blobs), command.checkpoint, method)
        untold_steps, told_at = 0, time.monotonic()

        def proceed(steps: int) -> bool:
            nonlocal untold_steps, told_at
            untold_steps += steps
            if (seconds := time.monotonic() - told_at) >= _NOTE_SECONDS:
                progress = protocol.Progress(
                    steps=untold_steps,
                    seconds=seconds,
                    steps_done=trainer.steps_done,
                    engine=engine,
                    stack_width=width,
                    ram_bytes=psutil.Process().memory_info().rss,
                    device_bytes=self._device_bytes(),
                )
                self._channel.send(progress)
                untold_steps, told_at = 0, told_at + seconds
            return not self._channel.interrupted

        return trainer.train(proceed, command.budget_seconds)

    def _device_bytes(self) -> int | None:
        return None if self._device == "cpu" else peak_device_bytes() + _CUDA_CONTEXT_BYTES


@functools.lru_cache(maxsize=1)
def _dataset(path: Path) -> Dataset:
    return read_dataset(_verified(path))


def _starts(unit: Unit, blobs: dict[str, Path]) -> dict[str, State]:
    states: dict[str, State] = {}
    for sha256 in set(unit.starts.values()):
        keys = [key for key, start in unit.starts.items() if start == sha256]
        states |= read_states(_verified(blobs[sha256]), keys)
    for state in states.values():
        check_state(state, unit.header.shape)
    return states


def _verified(path: Path) -> Path:
    """A blob's name is its hash. A damaged one is removed, so that it is fetched again."""
    if sha256_of(path) != path.name:
        path.unlink(missing_ok=True)
        raise FormatError(f"{path} was damaged on this host's disk")
    return path
