"""Trained networks as PyTorch modules."""

import os
from pathlib import Path

from torch import nn

from workunits.engines.modules import build_model
from workunits.errors import InputError
from workunits.formats.weights import read_weights


def load_model(path: str | os.PathLike[str]) -> nn.Module:
    """The network in a weights file, in evaluation mode.

    A classifier gives logits, and `model.classes[i]` is the label of the i-th.
    """
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give one of the results' weights/*.safetensors.")
    header, weights = read_weights(Path(path))
    model = build_model(header.network, weights)
    model.classes = header.classes  # type: ignore[assignment]
    return model.eval()
