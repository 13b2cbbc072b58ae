"""Adagrad with a proximal step for the penalties."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import number
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers._legacy import FromAddons
from tf_sparse_optim.optimizers._rule import (
    Given,
    Rule,
    Scalars,
    Step,
    Tensors,
    Updated,
    shrunk,
)
from tf_sparse_optim.optimizers._settings import Hyperparameter, Setting


def _proximal_adagrad(initial: float) -> Rule:
    def scalars(given: Given) -> Scalars:
        return {"l1": given.l1_regularization_strength, "l2": given.l2_regularization_strength}

    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        total = slots[0] + g * g
        rate = tf.where(tf.equal(total, 0), total, step.lr / tf.sqrt(total))
        return shrunk(w - rate * g, rate, step), [total]

    slot = Slot("accumulator", fill=initial, is_square=True)
    return Rule("proximal_adagrad", [slot], formula, scalars)


@register
class ProximalAdagrad(FromAddons):
    """Adagrad with FOBOS's step (Duchi and Singer, 2009), as in Addons, on the touched rows.

        accumulator += g**2
        rate = lr / sqrt(accumulator)
        w -= rate * g
        w = sign(w) * max(abs(w) - rate * l1, 0) / (1 + rate * l2)

    Where the accumulator is 0, nothing moves.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        initial_accumulator_value: At least 0.
        l1_regularization_strength: At least 0.
        l2_regularization_strength: At least 0.
        name: The optimizer's name.
        **options: `lr`, `decay`, `exact`, and the options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.ProximalAdagrad(0.1, 3.0).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.95, 1.  ], dtype=float32)
    """

    initial_accumulator_value = Setting(number, at_least=0)
    l1_regularization_strength = Hyperparameter(at_least=0)
    l2_regularization_strength = Hyperparameter(at_least=0)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        name: str = "ProximalAdagrad",
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            name=name,
        )

    def _rule(self) -> Rule:
        return _proximal_adagrad(self.initial_accumulator_value)
