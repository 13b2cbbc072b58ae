"""Follow the regularized leader."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag, number
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import (
    Given,
    Rule,
    Scalars,
    Step,
    Tensors,
    Updated,
    kernel_name,
)
from tf_sparse_optim.optimizers._settings import Hyperparameter, Setting
from tf_sparse_optim.optimizers._step.options import Options


def _ftrl(power: float, initial: float) -> Rule:
    def scalars(given: Given) -> Scalars:
        per_lr, is_moving = tf.math.reciprocal_no_nan(given.lr), tf.cast(given.lr > 0, tf.float64)
        return {
            "per_lr": per_lr,
            "power": power,
            "l1": given.l1_regularization_strength,
            "ridge": 2 * given.l2_regularization_strength * is_moving + given.beta * per_lr,
            "shrinkage": 2 * given.l2_shrinkage_regularization_strength,
        }

    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        total = slots[0] + g * g
        before, after = (tf.sqrt(n) if power == 0.5 else n**power for n in (slots[0], total))
        z = slots[1] + (g + step.shrinkage * w - (after - before) * step.per_lr * w)
        quadratic = after * step.per_lr + step.ridge
        solved = (tf.clip_by_value(z, -step.l1, step.l1) - z) / quadratic
        return tf.where(tf.equal(quadratic, 0), w, solved), [total, z]

    total = Slot("accumulator", fill=initial, is_square=True)
    slots = [total, Slot("linear", paired=True, legacy_paired=True)]
    return Rule(kernel_name("ftrl", power=power != 0.5), slots, formula, scalars)


@register
class SparseFtrl(SparseOptimizer):
    """Keras 3's `Ftrl` (McMahan et al., 2013), on the rows that a batch touches.

    With `root(n) = n**-learning_rate_power`:

        z += g + 2 * l2_shrinkage * w - (root(n + g**2) - root(n)) / lr * w
        n += g**2
        w = (clip(z, -l1, l1) - z) / ((root(n) + beta) / lr + 2 * l2)

    Where that would divide by zero, as at a rate of 0, the weight stays and Keras gives NaN.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        learning_rate_power: At most 0. With 0 the rate is fixed.
        initial_accumulator_value: The first `n`.
        l1_regularization_strength: `l1`.
        l2_regularization_strength: `l2`.
        l2_shrinkage_regularization_strength: `l2_shrinkage`.
        beta: As above.
        exact: Gives the dense optimizer's result, by sweeping the table.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> optimizer = tso.optimizers.SparseFtrl(0.1, initial_accumulator_value=0.0)
    >>> _ = optimizer.apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    learning_rate_power = Setting(number, at_most=0)
    initial_accumulator_value = Setting(number, at_least=0)
    l1_regularization_strength = Hyperparameter(at_least=0)
    l2_regularization_strength = Hyperparameter(at_least=0)
    l2_shrinkage_regularization_strength = Hyperparameter(at_least=0)
    beta, exact = Hyperparameter(at_least=0), Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
            exact=exact,
        )

    def _rule(self) -> Rule:
        return _ftrl(-self.learning_rate_power, self.initial_accumulator_value)
