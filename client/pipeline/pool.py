"""The daemon's handles on its pipelines: orders go to processes, and their notes become events."""

import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import assert_never

from pydantic import ValidationError

from client.decide import events, orders
from client.decide.fetching import UNIT_SECONDS
from client.decide.readings import CPU
from client.pipeline import protocol
from client.store import Store
from workunits.processes import describe_exit, start_child
from workunits.spec.shape import EngineName


class Pool:
    def __init__(
        self, store: Store, post: Callable[[events.Event], None], engine: EngineName | None
    ) -> None:
        self._store, self._post, self._engine = store, post, engine
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def pids(self) -> dict[int, int]:
        return {pipeline: child.pid for pipeline, child in self._children.items()}

    def carry_out(self, order: orders.PipelineOrder) -> None:
        match order:
            case orders.StartPipeline():
                self._start(order.pipeline, order.device)
            case orders.TrainUnit():
                folder = self._store.unit(order.lease)
                command = protocol.Train(
                    unit=folder.unit,
                    blobs=self._store.blobs(order.lease, order.grant),
                    checkpoint=folder.checkpoint,
                    budget_seconds=UNIT_SECONDS,
                    engine=self._engine,
                )
                self._tell(order.pipeline, command)
            case orders.ParkPipeline():
                self._tell(order.pipeline, protocol.Park())
            case orders.StopPipeline():
                self._tell(order.pipeline, None)
            case orders.KillPipeline():
                self._children[order.pipeline].kill()
            case _:
                assert_never(order)

    def forget(self, pipeline: int) -> None:
        self._tell(pipeline, None)
        del self._children[pipeline]

    def _start(self, pipeline: int, device: str) -> None:
        child = self._children[pipeline] = start_child(
            "client.pipeline",
            "cpu" if device == CPU else "cuda",
            # By UUID, since NVML and CUDA may number the cards differently.
            environment={"CUDA_VISIBLE_DEVICES": "" if device == CPU else device},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        threading.Thread(target=self._listen, args=(pipeline, child), daemon=True).start()

    def _tell(self, pipeline: int, command: protocol.Command | None) -> None:
        stdin = self._children[pipeline].stdin
        assert stdin is not None
        with suppress(OSError):  # It has died, and `_listen` will say so.
            if command is None:
                stdin.close()
            else:
                stdin.write(protocol.encode(command))
                stdin.flush()

    def _listen(self, pipeline: int, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout is not None
        with child.stdout:
            for line in child.stdout:
                with suppress(ValidationError):  # A kill can cut a line short.
                    self._post(events.PipelineSpoke(pipeline, protocol.NOTES.validate_json(line)))
        self._post(events.PipelineExited(pipeline, describe_exit(child.wait())))
