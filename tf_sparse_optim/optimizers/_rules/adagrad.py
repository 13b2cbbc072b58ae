"""Adagrad."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag, number
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import Descent, Rule, Step, Tensors, Updated, kernel_name
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options


def _adagrad(initial: float, rowwise: bool) -> Rule:
    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        total = slots[0] + (step.row_mean(g * g) if rowwise else g * g)
        return step.lr / tf.sqrt(total + step.epsilon) * g, [total]

    slot = Slot("accumulator", per="row" if rowwise else "element", fill=initial, is_square=True)
    name = kernel_name("adagrad", rowwise=rowwise)
    return Rule(name, [slot], formula, coasting=lambda _: Coasting((1.0,)))


@register
class SparseAdagrad(SparseOptimizer):
    """Keras's `Adagrad` (Duchi, Hazan and Singer, 2011), on the rows that a batch touches.

        accumulator += g**2
        w -= lr * g / sqrt(accumulator + epsilon)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        initial_accumulator_value: At least 0.
        epsilon: As above.
        rowwise: Keeps one accumulator a row, fed by the row's mean of `g**2`.
        exact: Applies weight decay to idle rows too. Nothing else moves them.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseAdagrad(0.1, 3.0).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.95, 1.  ], dtype=float32)
    """

    initial_accumulator_value = Setting(number, at_least=0)
    epsilon, rowwise, exact = settings.epsilon(), Setting(flag), Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *,
        rowwise: bool = False,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            initial_accumulator_value=initial_accumulator_value,
            epsilon=epsilon,
            rowwise=rowwise,
            exact=exact,
        )

    def _rule(self) -> Rule:
        return _adagrad(self.initial_accumulator_value, self.rowwise)
