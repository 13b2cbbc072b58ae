"""Adadelta."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import Descent, Rule, Step, Tensors, Updated
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options


@Descent
def _formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
    gradients = step.rho * slots[0] + step.one_minus("rho") * (g * g)
    move = tf.sqrt(slots[1] + step.epsilon) * g / tf.sqrt(gradients + step.epsilon)
    moves = step.rho * slots[1] + step.one_minus("rho") * (move * move)
    return step.lr * move, [gradients, moves]


_ADADELTA = Rule(
    "adadelta",
    [
        Slot("accumulated_grad", "accum_grad", is_square=True),
        Slot("accumulated_delta_var", "accum_var", paired=True, is_square=True),
    ],
    _formula,
    coasting=lambda given: Coasting((given.rho, given.rho)),
)


@register
class SparseAdadelta(SparseOptimizer):
    """Keras's `Adadelta` (Zeiler, arXiv 1212.5701), on the rows that a batch touches.

        gradients = rho * gradients + (1 - rho) * g**2
        step = sqrt(steps + epsilon) * g / sqrt(gradients + epsilon)
        steps = rho * steps + (1 - rho) * step**2
        w -= lr * step

    Args:
        learning_rate: A number, a schedule, or a function without arguments. The paper's is 1.
        rho: In [0, 1].
        epsilon: As above.
        exact: Gives the dense optimizer's result, in which idle rows move too.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseAdadelta(1.0).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9986, 1.    ], dtype=float32)
    """

    rho, epsilon, exact = settings.share(), settings.epsilon(), Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        *,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, options, rho=rho, epsilon=epsilon, exact=exact)

    def _rule(self) -> Rule:
        return _ADADELTA
