"""What every layer can say about itself. Dims leave out the batch axis."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from workunits.errors import InputError
from workunits.spec.schema import Schema

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """One of a layer's tensors, named, laid out and started as in PyTorch."""

    name: str
    dims: Dims
    scale: float  # the uniform's bound, the normal's deviation, or the constant
    start: Literal["uniform", "normal", "constant"] = "uniform"
    trained: bool = True  # False for running statistics

    @property
    def size(self) -> int:
        return math.prod(self.dims)


class BaseLayer(Schema):
    short_key: ClassVar[str | None] = None  # what `kind: value` sets
    dropouts: ClassVar[int] = 1  # how many streams of dropout masks are set aside for it

    def output(self, dims: Dims) -> Dims:
        return dims

    def tensors(self, dims: Dims) -> list[Tensor]:
        return []

    def multiplies(self, dims: Dims) -> int:
        """For one row's forward pass: every matrix is applied once at each position."""
        matrices = sum(tensor.size for tensor in self.tensors(dims) if len(tensor.dims) == 2)
        return matrices * math.prod(dims[:-1])

    def kept_floats(self, dims: Dims) -> int:
        """About how many numbers one row leaves for the backward pass."""
        return math.prod(self.output(dims))


def affine(prefix: str, outputs: int, *inputs: int) -> list[Tensor]:
    bound = math.prod(inputs) ** -0.5
    weight = Tensor(f"{prefix}weight", (outputs, *inputs), bound)
    return [weight, Tensor(f"{prefix}bias", (outputs,), bound)]


def gain_and_bias(prefix: str, size: int) -> list[Tensor]:
    gain = Tensor(f"{prefix}weight", (size,), 1.0, "constant")
    return [gain, Tensor(f"{prefix}bias", (size,), 0.0, "constant")]


def require_sequence(kind: str, dims: Dims) -> None:
    if len(dims) != 2:
        raise InputError(
            f"{kind} needs rows of shape (time steps, features), but gets {dims}. "
            "Give it data with three axes, or `data.axes: {x: NT}`, and put it before any `last`."
        )
