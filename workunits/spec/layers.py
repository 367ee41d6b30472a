"""The vocabulary of layers, and each one's arithmetic. Dims leave out the batch axis."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from workunits.errors import InputError, suggest
from workunits.spec.schema import Count, Number, Schema, parse

Dims = tuple[int, ...]
ActivationName = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh"]


@dataclass(frozen=True)
class Tensor:
    """One of a layer's weight tensors, named and laid out as in PyTorch."""

    name: str
    dims: Dims
    bound: float  # It starts uniform within plus and minus this.

    @property
    def size(self) -> int:
        return math.prod(self.dims)


class _Layer(Schema):
    short_key: ClassVar[str | None] = None  # what `kind: value` sets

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


class Linear(_Layer):
    short_key = "size"
    kind: Literal["linear"]
    size: Count

    def output(self, dims: Dims) -> Dims:
        return (*dims[:-1], self.size)

    def tensors(self, dims: Dims) -> list[Tensor]:
        bound = dims[-1] ** -0.5
        return [Tensor("weight", (self.size, dims[-1]), bound), Tensor("bias", (self.size,), bound)]


class Recurrent(_Layer):
    short_key = "size"
    kind: Literal["gru", "lstm"]
    size: Count
    layers: Count = Field(default=1, le=100)

    @property
    def gates(self) -> int:
        return 3 if self.kind == "gru" else 4

    def output(self, dims: Dims) -> Dims:
        _require_sequence(self.kind, dims)
        return (dims[0], self.size)

    def tensors(self, dims: Dims) -> list[Tensor]:
        rows, bound = self.gates * self.size, self.size**-0.5
        return [
            Tensor(f"{name}_l{depth}", tensor_dims, bound)
            for depth in range(self.layers)
            for name, tensor_dims in (
                ("weight_ih", (rows, self.size if depth else dims[-1])),
                ("weight_hh", (rows, self.size)),
                ("bias_ih", (rows,)),
                ("bias_hh", (rows,)),
            )
        ]

    def kept_floats(self, dims: Dims) -> int:
        return dims[0] * self.size * self.layers * 3 * self.gates


class Last(_Layer):
    kind: Literal["last"]

    def output(self, dims: Dims) -> Dims:
        _require_sequence(self.kind, dims)
        return dims[1:]


class Dropout(_Layer):
    short_key = "rate"
    kind: Literal["dropout"]
    rate: Number = Field(default=0.5, ge=0, lt=1)


class Activation(_Layer):
    kind: ActivationName


AnyLayer = Linear | Recurrent | Last | Dropout | Activation
Layer = Annotated[AnyLayer, Field(discriminator="kind")]
KINDS: dict[str, type[AnyLayer]] = {
    kind: layer_type
    for layer_type in get_args(AnyLayer)
    for kind in get_args(layer_type.model_fields["kind"].annotation)
}


def _require_sequence(kind: str, dims: Dims) -> None:
    if len(dims) != 2:
        raise InputError(
            f"{kind} needs rows of shape (time steps, features), but gets {dims}. "
            "Give it data with three axes, and put it before any `last`."
        )


def parse_layer(entry: object, outputs: int) -> AnyLayer:
    """Read one entry of a sweep's `model`: `relu`, `linear: 64` or `gru: {size: 12}`."""
    if isinstance(entry, Mapping) and len(entry) != 1:
        raise InputError("an entry names one layer. Start each layer's line with '- '.")
    name, given = next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, None)
    kind = str(name).lower()
    if kind not in KINDS:
        raise InputError(f"'{name}' is not a layer. {suggest(kind, KINDS)}")
    layer_type = KINDS[kind]
    if given is not None and layer_type.short_key is None:
        raise InputError(f"{kind} takes no settings. Write it as '- {kind}'.")
    if not isinstance(given, Mapping):
        given = {} if given is None else {layer_type.short_key: given}
    settings = {key: outputs if str(v).lower() == "output" else v for key, v in given.items()}
    return parse(layer_type, {**settings, "kind": kind})
