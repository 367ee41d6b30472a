"""PyTorch's SGD, Adam and AdamW, with a learning rate and a weight decay for each run."""

from collections.abc import Sequence

from torch import Tensor, sqrt

from workunits.spec.shape import ADAM_BETAS, ADAM_EPSILON, Run, Shape


class StackedOptimizer:
    """Updates weights [runs, weights] and moments [runs, moments, weights] in place."""

    def __init__(self, shape: Shape, runs: Sequence[Run], weights: Tensor, moments: Tensor) -> None:
        self._shape, self._weights, self._moments = shape, weights, moments.unbind(1)
        self._lr = weights.new_tensor([[run.lr] for run in runs])
        self._decay = weights.new_tensor([[run.weight_decay] for run in runs])
        self._decays = any(run.weight_decay for run in runs)

    def update(self, gradient: Tensor, step: int) -> None:
        """Take one step. The gradient is used as scratch space."""
        if self._decays and self._shape.optimizer == "adamw":
            self._weights.mul_(1 - self._lr * self._decay)
        elif self._decays:
            gradient.addcmul_(self._weights, self._decay)
        if self._shape.optimizer == "sgd":
            self._sgd(gradient)
        else:
            self._adam(gradient, step + 1)

    def _sgd(self, gradient: Tensor) -> None:
        if self._shape.momentum:
            gradient = self._moments[0].mul_(self._shape.momentum).add_(gradient)
        self._weights.addcmul_(gradient, self._lr, value=-1)

    def _adam(self, gradient: Tensor, count: int) -> None:
        (mean, square), (beta1, beta2) = self._moments, ADAM_BETAS
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        # Both bias corrections are folded into scalars, which saves passes over the memory.
        root = (1 - beta2**count) ** 0.5
        divisor = sqrt(square, out=gradient).add_(ADAM_EPSILON * root).div_(self._lr)
        self._weights.addcdiv_(mean, divisor, value=-root / (1 - beta1**count))
