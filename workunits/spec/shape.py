"""Networks, shapes and runs: everything that fixes the result of training."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from pydantic import BaseModel

from workunits.spec.layers import KINDS, AnyLayer, Dims, Layer, Tensor
from workunits.spec.schema import Count, Schema

Task = Literal["classification", "regression"]
Optimizer = Literal["sgd", "adam", "adamw"]
EngineName = Literal["reference", "stacked", "fused"]

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
# What this version can train. A host lists these, and is sent no shape that needs another.
FEATURES = frozenset({"unit-1", *KINDS, *get_args(Task), *get_args(Optimizer)})


def digest(value: object) -> str:
    """A short key for a JSON value."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Placed:
    """A layer at its place in a network."""

    layer: AnyLayer
    position: int
    input: Dims
    output: Dims
    tensors: list[tuple[Tensor, slice]]  # each with its span of the flat weights


class Network(Schema):
    """A chain of layers. Its weights are one flat vector: each tensor in turn, row-major."""

    input: tuple[Count, ...]
    layers: tuple[Layer, ...]

    @cached_property
    def placed(self) -> list[Placed]:
        chain, dims, offset = [], self.input, 0
        for position, layer in enumerate(self.layers):
            tensors = []
            for tensor in layer.tensors(dims):
                tensors.append((tensor, slice(offset, offset + tensor.size)))
                offset += tensor.size
            chain.append(Placed(layer, position, dims, layer.output(dims), tensors))
            dims = chain[-1].output
        return chain

    @cached_property
    def tensors(self) -> dict[str, tuple[Tensor, slice]]:
        """By their names in a `torch.nn.Sequential`."""
        return {
            f"{placed.position}.{tensor.name}": (tensor, span)
            for placed in self.placed
            for tensor, span in placed.tensors
        }

    @property
    def output(self) -> Dims:
        return self.placed[-1].output

    @cached_property
    def weight_count(self) -> int:
        return sum(tensor.size for tensor, _ in self.tensors.values())

    @property
    def row_floats(self) -> int:
        """About how many numbers one row occupies on its way through."""
        return math.prod(self.input) + sum(p.layer.kept_floats(p.input) for p in self.placed)


class Shape(Schema):
    """All that runs must share to be trained together."""

    data: str  # `DatasetInfo.contents`
    rows: Count
    task: Task
    network: Network
    optimizer: Optimizer
    momentum: float = 0.0
    batch_size: Count
    epochs: Count

    @cached_property
    def key(self) -> str:
        """Defaults are left out, so that a setting added later changes no earlier key."""
        return digest(self.model_dump(mode="json", exclude_defaults=True))

    @cached_property
    def family(self) -> str:
        """Shared by shapes that load a device alike: the same layers, at about the same size."""
        kinds = [layer.kind for layer in self.network.layers]
        scale = round(math.log(self.step_flop, 4))
        return digest([kinds, self.task, self.optimizer, scale])

    @property
    def features(self) -> frozenset[str]:
        kinds = (layer.kind for layer in self.network.layers)
        return frozenset({"unit-1", self.task, self.optimizer, *kinds})

    @property
    def target(self) -> Dims:
        """The dims of one row's target: class indices have no class axis."""
        return self.network.output[: -1 if self.task == "classification" else None]

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_steps

    @property
    def batch_rows(self) -> int:
        return min(self.batch_size, self.rows)

    @property
    def moment_count(self) -> int:
        """How many numbers the optimizer keeps for each weight."""
        return 2 if self.optimizer != "sgd" else 1 if self.momentum else 0

    @property
    def step_flop(self) -> int:
        """A multiply and an add, once forward and twice backward."""
        return 6 * self.batch_rows * sum(p.layer.multiplies(p.input) for p in self.network.placed)

    @property
    def state_bytes(self) -> int:
        """The most that one run's state takes in a file, with room for its header."""
        return 4 * self.network.weight_count * (1 + self.moment_count) + 16 * self.epochs + 1024


class Run(BaseModel, frozen=True):
    """The numbers that are one run's own."""

    key: str
    seed: int
    lr: float
    weight_decay: float

    @classmethod
    def of(cls, shape: Shape, seed: int, lr: float, weight_decay: float = 0.0) -> "Run":
        numbers = {"lr": float(lr)} | (
            {"weight_decay": float(weight_decay)} if weight_decay else {}
        )
        key = digest({"shape": shape.key, "seed": seed, **numbers})
        return cls(key=key, seed=seed, lr=lr, weight_decay=weight_decay)
