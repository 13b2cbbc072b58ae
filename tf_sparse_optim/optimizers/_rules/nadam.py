"""Adam with Nesterov's momentum."""

from typing import Any

import numpy as np
import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras_api import KERAS_3, register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import Descent, Given, Rule, Scalars, Step, Tensors, Updated
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options

# The product of the first k of `1 - 0.96**t / 2`. After the last, 0.96**t is lost in float64.
_HALVINGS = np.cumprod([1, *(1 - 0.96 ** np.arange(1, 1001) / 2)])


def _scalars(given: Given) -> Scalars:
    t, held = given.t, tf.cast(given.u_product, tf.float64)
    now, following = (given.beta_1 * (1 - 0.96**step / 2) for step in (t, t + 1))
    # The slot is float32, as in Keras. The closed form is more precise, unless `beta_1` changed.
    early = tf.gather(_HALVINGS, tf.cast(tf.minimum(t, len(_HALVINGS)), tf.int32) - 1)
    closed = given.beta_1 ** (t - 1) * early
    product = now * tf.where(tf.abs(held - closed) <= 1e-6 * closed, closed, held)
    return {
        "of_m": given.lr * following / (1 - product * following),
        "of_g": given.lr * (1 - now) / (1 - product),
        "debias": 1 / (1 - given.beta_2**t),
        "u_product": product,
    }


@Descent
def _formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
    m, v = slots
    m += (g - m) * step.one_minus("beta_1")
    v += (g * g - v) * step.one_minus("beta_2")
    return (step.of_m * m + step.of_g * g) / (tf.sqrt(v * step.debias) + step.epsilon), [m, v]


_MOMENTS = [Slot("momentum", "m"), Slot("velocity", "v", paired=True, is_square=True)]
_PRODUCT = Slot("u_product", "momentum_cache", "optimizer", fill=1, dtype=tf.float32)
_NADAM = Rule(
    "nadam", [*_MOMENTS, _PRODUCT] if KERAS_3 else [_PRODUCT, *_MOMENTS], _formula, _scalars
)


@register
class SparseNadam(SparseOptimizer):
    """Keras 3's `Nadam` (Dozat, 2016), on the rows that a batch touches.

    With `m` and `v` as in Adam, `u(t) = beta_1 * (1 - 0.96**t / 2)`, and `U(t)` the product of
    `u(1)` to `u(t)`:

        step = u(t + 1) * m / (1 - U(t + 1)) + (1 - u(t)) * g / (1 - U(t))
        w -= lr * step / (sqrt(v / (1 - beta_2**t)) + epsilon)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        exact: Gives the dense optimizer's result, by sweeping the table.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseNadam(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.8937, 1.    ], dtype=float32)
    """

    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    exact = Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate, options, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon, exact=exact
        )

    def _rule(self) -> Rule:
        return _NADAM
