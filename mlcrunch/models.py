"""Trained networks as PyTorch modules."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from workunits.engines.modules import build_model
from workunits.errors import InputError
from workunits.formats.weights import WeightsHeader, read_weights
from workunits.spec.data import Scaling


class Model(nn.Sequential):
    """The sweep's layers, with what the import did before and after them.

    Its `state_dict` has the layers' tensors alone, as the weights file does.
    """

    header: WeightsHeader | None = None  # A slice of a model is only its layers.
    classes: tuple[int | str, ...] = ()

    def forward(self, input: Tensor) -> Tensor:
        if self.header is None:
            return self._layers(input)
        recipe, dims, like = self.header.recipe, self.header.network.input, next(self.parameters())
        x = torch.as_tensor(input, device=like.device)
        if x.dim() == len(recipe.order) + 1:
            x = x.permute(0, *(axis + 1 for axis in recipe.order))
            if len(dims) > len(recipe.order):  # The import added an axis of one.
                x = x.unsqueeze(1 if dims[0] == 1 and dims[-1] != 1 else -1)
        if recipe.inputs is not None:
            mean, deviation = _along(recipe.inputs, x)
            x = (x.to(mean.dtype) - mean) / deviation
        y = self._layers(x.to(like.dtype))
        if recipe.targets is not None:
            mean, deviation = _along(recipe.targets, y)
            y = (y * deviation + mean).to(y.dtype)
        return y

    def _layers(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x


def _along(scaling: Scaling, x: Tensor) -> tuple[Tensor, Tensor]:
    dtype = (
        torch.float32 if x.device.type == "mps" else torch.float64
    )  # Apple's GPUs have no other.
    figures = torch.tensor([scaling.mean, scaling.deviation], dtype=dtype, device=x.device)
    mean, deviation = figures.view(2, -1, *[1] * (x.dim() - 2 - scaling.axis))
    if x.dim() < mean.dim() or x.shape[-mean.dim()] != len(mean):  # One would be broadcast.
        raise InputError(f"The model takes {len(mean)} features or channels, not {tuple(x.shape)}.")
    return mean, deviation


def load_model(path: str | os.PathLike[str]) -> nn.Module:
    """The network in a weights file, in evaluation mode.

    It takes a batch of rows as the researcher's file has them, and predicts in the targets' own
    units. A classifier gives logits, and `model.classes[i]` is the label of the i-th.
    """
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give one of the results' weights/*.safetensors.")
    header, weights = read_weights(Path(path))
    model = Model(*build_model(header.network, weights))
    model.header, model.classes = header, header.classes
    return model.eval()
