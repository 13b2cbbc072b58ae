"""Nesterov's momentum with Adam's bias correction."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import (
    TOUCHES,
    Descent,
    Given,
    Rule,
    Scalars,
    Step,
    Tensors,
    Updated,
)
from tf_sparse_optim.optimizers._step.options import Options


def _debiased_nesterov(correction: str | None) -> Rule:
    def scalars(given: Given) -> Scalars:
        return {"power": given.momentum**given.t if correction == "global" else 0.0}

    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        lr, mu = step.precise.lr, step.precise.momentum
        power = mu**step.touches if correction == "per_row" else step.precise.power
        of_m, of_g = map(step.narrowed, (lr * mu / (1 - mu * power), lr * (1 - mu) / (1 - power)))
        m = step.momentum * slots[0] + step.one_minus("momentum") * g
        return of_m * m + of_g * g, [m]

    slots = [Slot("momentum")] + [TOUCHES] * (correction == "per_row")
    return Rule("debiased_nesterov", slots, formula, scalars)


@register
class DebiasedNesterov(SparseOptimizer):
    """Nesterov's momentum as an unbiased average, so that the step size does not grow with it.

        m = mu * m + (1 - mu) * g
        w -= lr * (mu * m / (1 - mu * P) + (1 - mu) * g / (1 - P)),  P = mu**t

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        momentum: `mu`, in [0, 1).
        bias_correction: "global" counts `t` in steps, "per_row" in the steps that touched the row,
            and None takes `P = 0`.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.DebiasedNesterov(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.8526, 1.    ], dtype=float32)
    """

    momentum, bias_correction = settings.beta(), settings.correction()

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        bias_correction: str | None = "global",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, options, momentum=momentum, bias_correction=bias_correction)

    def _rule(self) -> Rule:
        return _debiased_nesterov(self.bias_correction)
