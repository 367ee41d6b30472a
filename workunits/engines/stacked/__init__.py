"""The `stacked` engine: many runs as one batched model, so that they share torch's overhead."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from workunits.engines import StackSetup
from workunits.engines.stacked.model import StackedModel
from workunits.engines.stacked.optimizer import StackedOptimizer
from workunits.engines.torch_common import place_rows, to_numpy
from workunits.formats.dataset import Rows
from workunits.formats.state import Floats


class StackedStack:
    def __init__(self, setup: StackSetup) -> None:
        self._shape, self._device = setup.shape, setup.device
        self._weights = torch.tensor(setup.weights, device=setup.device)
        self._moments = torch.tensor(setup.moments, device=setup.device)
        self._model = StackedModel(setup.shape.network, setup.runs, self._weights)
        self._optimizer = StackedOptimizer(setup.shape, setup.runs, self._weights, self._moments)

    def advance(self, rows: Rows, order: NDArray[np.int64], step: int) -> Floats:
        x, y = place_rows(rows, self._device, self._weights.dtype)
        batches = torch.from_numpy(order).to(self._device).split(self._shape.batch_size, dim=1)
        losses = [
            self.take_step(_gather(x, batch), _gather(y, batch), at)
            for at, batch in enumerate(batches, step)
        ]
        return to_numpy(torch.stack(losses, dim=1))

    def take_step(self, x: Tensor, y: Tensor, step: int) -> Tensor:
        """Train on x and y [runs, batch, ...], and return each run's loss."""
        outputs = self._model.forward(x, step)
        if self._shape.task == "classification":
            errors = functional.cross_entropy(outputs.flatten(0, -2), y.flatten(), reduction="none")
        else:
            errors = functional.mse_loss(outputs, y, reduction="none")
        losses = errors.reshape(len(x), -1).mean(dim=1)
        self._optimizer.update(self._model.gradient(losses), step)
        return losses.detach()

    @torch.no_grad()
    def predict(self, x: Floats) -> Floats:
        inputs = torch.from_numpy(x).to(self._weights)
        return to_numpy(self._model.forward(inputs.expand(len(self._weights), *x.shape), step=None))

    def export(self) -> tuple[Floats, Floats]:
        return to_numpy(self._weights), to_numpy(self._moments)


def _gather(rows: Tensor, batch: Tensor) -> Tensor:
    """`rows[batch]`, several times faster."""
    return rows.index_select(0, batch.flatten()).view(*batch.shape, *rows.shape[1:])


open_stack = StackedStack
