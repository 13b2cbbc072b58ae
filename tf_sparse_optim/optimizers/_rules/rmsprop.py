"""RMSprop."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import (
    Descent,
    Given,
    Rule,
    Step,
    Tensors,
    Updated,
    kernel_name,
)
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options


def _rmsprop(has_momentum: bool, centered: bool) -> Rule:
    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        slots = list(slots)
        variance = slots[0] = step.rho * slots[0] + step.one_minus("rho") * (g * g)
        if centered:
            mean = slots[-1] = step.rho * slots[-1] + step.one_minus("rho") * g
            variance = tf.maximum(variance - mean * mean, 0)
        move = step.lr * g / tf.sqrt(variance + step.epsilon)
        if has_momentum:
            move = slots[1] = step.momentum * slots[1] + move
        return move, slots

    def coasting(given: Given) -> Coasting:
        rates = [given.rho] + [given.momentum] * has_momentum + [given.rho] * centered
        return Coasting(tuple(rates), mover=1 if has_momentum else -1)

    slots = [Slot("velocity", "rms", is_square=True)] + [Slot("momentum")] * has_momentum
    slots += [Slot("average_gradient", "mg")] * centered
    name = kernel_name("rmsprop", momentum=has_momentum, centered=centered)
    return Rule(name, slots, formula, lambda _: {"drive": -1.0}, coasting)


@register
class SparseRMSprop(SparseOptimizer):
    """Keras 3's `RMSprop` (Tieleman and Hinton, 2012), on the rows that a batch touches.

        v = rho * v + (1 - rho) * g**2
        m = momentum * m + lr * g / sqrt(v + epsilon)
        w -= m

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        rho: In [0, 1].
        momentum: In [0, 1].
        epsilon: As above.
        centered: Subtracts the square of the average gradient from `v`. Unlike in Keras, rounding
            cannot take the difference below zero.
        exact: Gives the dense optimizer's result, in which idle rows move too.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseRMSprop(0.1, rho=0.75).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.8, 1. ], dtype=float32)
    """

    rho, momentum, epsilon = settings.share(), settings.share(), settings.epsilon(above=0)
    centered, exact = Setting(flag), Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            rho=rho,
            momentum=momentum,
            epsilon=epsilon,
            centered=centered,
            exact=exact,
        )

    def _rule(self) -> Rule:
        return _rmsprop(self._is_nonzero("momentum"), self.centered)
