"""Adam with another power than the square root."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import Given, Rule, Scalars, Step, Tensors, Updated
from tf_sparse_optim.optimizers._settings import Hyperparameter
from tf_sparse_optim.optimizers._step.options import Options


def _scalars(given: Given) -> Scalars:
    first, second = (1 - beta**given.t for beta in (given.beta_1, given.beta_2))
    return {"alpha": given.lr * second**given.power / first}


def _formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
    m, v = slots
    m += (g - m) * step.one_minus("beta_1")
    v += (g * g - v) * step.one_minus("beta_2")
    w -= m * step.alpha / (v**step.power + step.epsilon)
    return w - (step.sparse_regularization if step.is_sparse else step.dense_regularization) * w, [
        m,
        v,
    ]


_MOMENTS = [Slot("momentum", "m"), Slot("velocity", "v", paired=True, is_square=True)]
_POWER_ADAM = Rule("power_adam", _MOMENTS, _formula, _scalars)


@register
class PowerAdam(SparseOptimizer):
    """Adam that divides by any power of the second moment. At `power=0.5` it is Adam.

    With `m` and `v` as in Adam:

        w -= lr * (1 - beta_2**t)**power / (1 - beta_1**t) * m / (v**power + epsilon)
        w -= r * w

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        power: At least 0.
        sparse_regularization: `r` for a sparse gradient, in [0, 1].
        dense_regularization: `r` for a dense gradient, in [0, 1].
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> optimizer = tso.optimizers.PowerAdam(0.1, sparse_regularization=0.5)
    >>> _ = optimizer.apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.45, 1.  ], dtype=float32)
    """

    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    power = Hyperparameter(at_least=0)
    sparse_regularization, dense_regularization = settings.share(), settings.share()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        power: float = 0.7,
        sparse_regularization: float = 0.0,
        dense_regularization: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            power=power,
            sparse_regularization=sparse_regularization,
            dense_regularization=dense_regularization,
        )

    def _rule(self) -> Rule:
        return _POWER_ADAM
