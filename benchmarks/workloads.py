"""The four networks that speed is judged on. Their data is random, since time doesn't depend on it."""

import numpy as np

from workunits.engines import Stack, StackSetup, open_stack
from workunits.formats.dataset import Rows
from workunits.formats.state import starting_state
from workunits.spec.layers import Dims, parse_layer
from workunits.spec.shape import EngineName, Network, Run, Shape, Task

LR = 1e-3


def _shape(model: list[object], dims: Dims, task: Task, batch_size: int, rows: int) -> Shape:
    network = Network(input=dims, layers=tuple(parse_layer(entry, 0) for entry in model))
    return Shape(
        data="",
        rows=rows,
        task=task,
        network=network,
        optimizer="adam",
        batch_size=batch_size,
        epochs=1,
    )


def _dense(*sizes: int) -> list[object]:
    return [entry for size in sizes for entry in ({"linear": size}, "relu")][:-1]


_LATCH = [{"gru": {"size": 12, "layers": 4}}, *[{"linear": 12}] * 4, {"linear": 8}]
_LSTM = [{"lstm": {"size": 64, "layers": 4}}, {"linear": 8}]

WORKLOADS = {
    "latch": _shape(list(_LATCH), (1024, 9), "regression", 128, 512),
    "usps": _shape(_dense(64, 10), (256,), "classification", 32, 6560),
    "coinft": _shape(_dense(128, 64, 36, 24, 12, 6), (12,), "regression", 32, 15616),
    "lstm": _shape(list(_LSTM), (256, 16), "regression", 128, 512),
}


def start_stack(engine: EngineName, shape: Shape, width: int) -> Stack:
    runs = [Run.of(shape, seed, LR) for seed in range(width)]
    states = [starting_state(shape, run.seed) for run in runs]
    weights, moments = np.stack([s.weights for s in states]), np.stack([s.moments for s in states])
    return open_stack(engine, StackSetup(shape, runs, weights, moments))


def random_rows(shape: Shape) -> Rows:
    random = np.random.default_rng(0)
    x = random.standard_normal((shape.rows, *shape.network.input), np.float32)
    if shape.task == "classification":
        return Rows(x, random.integers(shape.network.output[-1], size=shape.rows, dtype=np.int32))
    return Rows(x, random.standard_normal((shape.rows, *shape.target), np.float32))
