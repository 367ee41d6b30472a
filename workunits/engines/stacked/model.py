"""A network for many runs at once. Every tensor here has the runs as its first axis."""

from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor

from workunits.engines.modules import ACTIVATIONS
from workunits.engines.torch_common import drop_out
from workunits.spec import layers, randomness
from workunits.spec.shape import Network, Placed, Run

_ACTIVATIONS = {kind: module() for kind, module in ACTIVATIONS.items()}


class StackedModel:
    def __init__(self, network: Network, runs: Sequence[Run], weights: Tensor) -> None:
        self._network = network
        self._seeds = torch.tensor([[run.seed] for run in runs], device=weights.device)
        self._gradient = torch.empty_like(weights)
        # Views of the flat weights, so that one optimizer step updates every layer.
        self._tensors = [
            [weights[:, span].view(-1, *t.dims).requires_grad_() for t, span in placed.tensors]
            for placed in network.placed
        ]

    def forward(self, x: Tensor, step: int | None) -> Tensor:
        """[runs, batch, *input] to [runs, batch, *output]. With no step there is no dropout."""
        for placed in self._network.placed:
            x = self._apply(placed, x, step)
        return x

    def gradient(self, losses: Tensor) -> Tensor:
        """Of each run's loss by its own weights [runs, weights]. Valid until the next call."""
        leaves = [tensor for tensors in self._tensors for tensor in tensors]
        parts = torch.autograd.grad(losses.sum(), leaves)
        return torch.cat([part.flatten(1) for part in parts], dim=1, out=self._gradient)

    def _apply(self, placed: Placed, x: Tensor, step: int | None) -> Tensor:
        tensors = self._tensors[placed.position]
        match layer := placed.layer:
            case layers.Linear():
                return _linear(x, *tensors)
            case layers.Recurrent():
                recur = _gru if layer.kind == "gru" else _lstm
                for first in range(0, len(tensors), 4):
                    weight_ih, weight_hh, bias_ih, bias_hh = tensors[first : first + 4]
                    x = recur(_linear(x, weight_ih, bias_ih), weight_hh, bias_hh)
                return x
            case layers.Last():
                return x[:, :, -1]
            case layers.Dropout():
                if step is None:
                    return x
                streams = randomness.dropout_stream(self._seeds, placed.position, step)
                return drop_out(x, layer.rate, streams)
            case layers.Activation():
                activated: Tensor = _ACTIVATIONS[layer.kind].forward(x)
                return activated
            case _:
                assert_never(layer)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x [runs, ..., in], weight [runs, out, in], bias [runs, out].

    The product is taken as weight times x, so that the weight's gradient comes out in the
    weight's own layout and needs no transposing copy.
    """
    product = torch.baddbmm(bias.unsqueeze(2), weight, x.flatten(1, -2).mT)
    return product.mT.view(*x.shape[:-1], -1)


def _gru(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """From the inputs' share of the gates [runs, batch, time, 3 * size] to the hidden states."""
    hidden = inputs.new_zeros(*inputs.shape[:2], weight.shape[-1])
    outputs = []
    for now in inputs.unbind(2):
        x_reset, x_update, x_new = now.chunk(3, dim=-1)
        h_reset, h_update, h_new = _linear(hidden, weight, bias).chunk(3, dim=-1)
        new = torch.tanh(torch.addcmul(x_new, torch.sigmoid(x_reset + h_reset), h_new))
        hidden = torch.lerp(new, hidden, torch.sigmoid(x_update + h_update))
        outputs.append(hidden)
    return torch.stack(outputs, dim=2)


def _lstm(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """From the inputs' share of the gates [runs, batch, time, 4 * size] to the hidden states."""
    hidden = cell = inputs.new_zeros(*inputs.shape[:2], weight.shape[-1])
    outputs = []
    for now in inputs.unbind(2):
        enter, forget, new, leave = (now + _linear(hidden, weight, bias)).chunk(4, dim=-1)
        cell = torch.addcmul(torch.sigmoid(forget) * cell, torch.sigmoid(enter), torch.tanh(new))
        hidden = torch.sigmoid(leave) * torch.tanh(cell)
        outputs.append(hidden)
    return torch.stack(outputs, dim=2)
