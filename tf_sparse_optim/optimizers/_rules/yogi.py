"""Yogi."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import choice, number
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._legacy import FromAddons
from tf_sparse_optim.optimizers._rule import (
    Given,
    Rule,
    Scalars,
    Step,
    Tensors,
    Updated,
    kernel_name,
    shrunk,
)
from tf_sparse_optim.optimizers._settings import Hyperparameter, Setting


def _yogi(initial: float, tanh: bool) -> Rule:
    def scalars(given: Given) -> Scalars:
        alpha = given.lr * (1 - given.beta2**given.t) ** 0.5 / (1 - given.beta1**given.t)
        l1, l2 = given.l1_regularization_strength, given.l2_regularization_strength
        return {"alpha": alpha, "l1": l1, "l2": l2}

    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        (v, m), square = slots, g * g
        direction = tf.tanh(10 * (square - v)) if tanh else tf.sign(square - v)
        v += step.one_minus("beta2") * direction * square
        m += (g - m) * step.one_minus("beta1")
        rate = step.alpha / (tf.sqrt(v) + step.epsilon)
        return shrunk(w - rate * m, rate, step), [v, m]

    second = Slot("velocity", "v", fill=initial, is_square=True)
    first = Slot("momentum", "m", paired=True, legacy_paired=True)
    return Rule(kernel_name("yogi", tanh=tanh), [second, first], formula, scalars)


def _also_called(name: str) -> property:
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )


@register
class Yogi(FromAddons):
    """Yogi (Zaheer et al., NeurIPS 2018), as in TensorFlow Addons, on the touched rows.

        v += (1 - beta2) * sign(g**2 - v) * g**2
        m += (g - m) * (1 - beta1)
        rate = lr * sqrt(1 - beta2**t) / (1 - beta1**t) / (sqrt(v) + epsilon)
        w -= rate * m

    The penalties then act as in `ProximalAdagrad`. They and the correction are not the paper's.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta1: In [0, 1).
        beta2: In [0, 1).
        epsilon: As above.
        l1_regularization_strength: At least 0.
        l2_regularization_strength: At least 0.
        initial_accumulator_value: Of `v`.
        activation: "tanh" takes `tanh(10 * x)` for `sign(x)`.
        name: The optimizer's name.
        **options: `lr`, `decay`, `exact`, and the options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> yogi = tso.optimizers.Yogi(0.1, epsilon=0, initial_accumulator_value=0)
    >>> _ = yogi.apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    beta1, beta2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    l1_regularization_strength = Hyperparameter(at_least=0)
    l2_regularization_strength = Hyperparameter(at_least=0)
    initial_accumulator_value = Setting(number, at_least=0)
    activation = Setting(choice, allowed=("sign", "tanh"))
    beta_1, beta_2 = _also_called("beta1"), _also_called("beta2")  # As Addons' attributes are.

    def __init__(
        self,
        learning_rate: Any = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-3,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        initial_accumulator_value: float = 1e-6,
        activation: str = "sign",
        name: str = "Yogi",
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            initial_accumulator_value=initial_accumulator_value,
            activation=activation,
            name=name,
        )

    def _rule(self) -> Rule:
        return _yogi(self.initial_accumulator_value, self.activation == "tanh")
