"""A network as stock PyTorch modules."""

from collections.abc import Callable
from typing import assert_never

import torch
from torch import Tensor, nn

from workunits.formats.state import Floats
from workunits.spec import layers
from workunits.spec.shape import Network, Placed

ACTIVATIONS: dict[layers.ActivationName, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
}


class GRU(nn.GRU):
    """Gives its outputs alone, so that it fits a `Sequential`."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


class LSTM(nn.LSTM):
    """Gives its outputs alone, so that it fits a `Sequential`."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


class Last(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[..., -1, :]


def build_model(network: Network, weights: Floats, device: str = "cpu") -> nn.Sequential:
    # Modules draw weights that are replaced at once; the caller's generator must not notice.
    with torch.random.fork_rng(devices=[]):
        model = nn.Sequential(*map(_module, network.placed))
    flat = torch.tensor(weights)
    model.to(flat.dtype).load_state_dict(
        {name: flat[span].view(tensor.dims) for name, (tensor, span) in network.tensors.items()}
    )
    return model.to(device)


def _module(placed: Placed) -> nn.Module:
    match layer := placed.layer:
        case layers.Linear():
            return nn.Linear(placed.input[-1], layer.size)
        case layers.Recurrent():
            module = GRU if layer.kind == "gru" else LSTM
            return module(placed.input[-1], layer.size, layer.layers, batch_first=True)
        case layers.Last():
            return Last()
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.Activation():
            return ACTIVATIONS[layer.kind]()
        case _:
            assert_never(layer)
