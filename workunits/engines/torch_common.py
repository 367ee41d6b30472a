"""What the engines built on torch share."""

import functools
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from workunits.formats.dataset import Rows
from workunits.spec import randomness


def prepare_process(device: str) -> None:
    """Set up a process that only trains. Raises if torch can't compute on the device."""
    torch.set_num_threads(1)
    # At high learning rates most of Adam's moments become denormal, which is very slow.
    torch.set_flush_denormal(True)
    if device != "cpu":
        # cuDNN's recurrent layers would otherwise round to TF32.
        torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
        # `is_available()` is true even for a card that this build has no kernels for.
        torch.ones(2, device=device).sum().item()


def peak_device_bytes() -> int:
    return torch.cuda.max_memory_reserved()


@functools.lru_cache(maxsize=1)
def place_rows(rows: Rows, device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows on the device. They are moved once, however many stacks train on them."""
    y_type = dtype if rows.y.dtype.kind == "f" else torch.int64
    return torch.from_numpy(rows.x).to(device, dtype), torch.from_numpy(rows.y).to(device, y_type)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().to("cpu", copy=True).numpy()


def drop_out(x: Tensor, rate: float, streams: Tensor | int) -> Tensor:
    """Dropout for one batch and one stream, or for [runs, ...] and streams [runs, 1]."""
    count = x.numel() if isinstance(streams, int) else x[0].numel()
    draws = randomness.draw(streams, torch.arange(count, device=x.device))
    kept = (draws >= randomness.dropout_threshold(rate)).view(x.shape)
    return x * (kept.to(x.dtype) / (1 - rate))
