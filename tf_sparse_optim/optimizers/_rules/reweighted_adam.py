"""Adam with averages that are unbiased for each row."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import TOUCHES, Descent, Rule, Step, Tensors, Updated
from tf_sparse_optim.optimizers._step.options import Options


def _average(mean: tf.Tensor, x: tf.Tensor, beta: settings.Number, n: tf.Tensor) -> tf.Tensor:
    decay = tf.where(beta < 1, beta * (1 - beta ** (n - 1)) / (1 - beta**n), (n - 1) / n)
    return tf.cast(decay, x.dtype) * mean + tf.cast(1 - decay, x.dtype) * x


@Descent
def _formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
    m = _average(slots[0], g, step.precise.beta_1, step.touches)
    v = _average(slots[1], g * g, step.precise.beta_2, step.touches)
    direction = step.one_minus("gamma") * m + step.gamma * g
    return step.lr * direction / tf.sqrt(v + step.epsilon), [m, v]


_SLOTS = [Slot("momentum", "m"), Slot("velocity", "v", paired=True, is_square=True), TOUCHES]
_REWEIGHTED_ADAM = Rule("reweighted_adam", _SLOTS, _formula)


@register
class ReweightedAdam(SparseOptimizer):
    """Timothy Dozat's variant of Adam, whose averages are unbiased from a row's first touch.

    At a row's `n`-th touch an average decays by `b * (1 - b**(n - 1)) / (1 - b**n)`. `m` averages
    `g` with `b = beta_1`, and `v` averages `g**2` with `b = beta_2`.

        w -= lr * ((1 - gamma) * m + gamma * g) / sqrt(v + epsilon)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1]. With 1 the average is a plain mean.
        beta_2: The same.
        gamma: The share of the current gradient in the step, in [0, 1].
        epsilon: As above.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.ReweightedAdam(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    beta_1, beta_2, gamma = settings.share(), settings.share(), settings.share()
    epsilon = settings.epsilon()

    def __init__(
        self,
        learning_rate: Any = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.9,
        gamma: float = 0.05,
        epsilon: float = 1e-7,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate, options, beta_1=beta_1, beta_2=beta_2, gamma=gamma, epsilon=epsilon
        )

    def _rule(self) -> Rule:
        return _REWEIGHTED_ADAM
