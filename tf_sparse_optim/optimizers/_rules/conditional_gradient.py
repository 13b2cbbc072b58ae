"""The conditional gradient, or Frank-Wolfe, method."""

import math
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import choice
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._legacy import FromAddons
from tf_sparse_optim.optimizers._rule import (
    Rule,
    Step,
    Tensors,
    Updated,
)
from tf_sparse_optim.optimizers._settings import Hyperparameter, Setting


def _conditional_gradient(norm: str) -> Rule:
    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        if norm == "fro":
            corner = g / (tf.sqrt(step.touched_sum(g * g)) + step.epsilon)
        else:
            matrix = tf.reshape(step.touched(g), [-1, math.prod(g.shape[1:])])
            _, left, right = tf.linalg.svd(matrix)
            corner = tf.reshape(tf.matmul(left[:, :1], right[:, :1], transpose_b=True), tf.shape(g))
        return step.lr * w - step.one_minus("lr") * step.lambda_ * corner, []

    problem = "the gradient's norm would be the shard's. Use a partitioner that leaves it whole"
    return Rule(None, [], formula, whole_variable=problem)


@register
class ConditionalGradient(FromAddons):
    """The conditional gradient (Ravi et al., arXiv 1803.06453), as in Addons, on the touched rows.

        w = lr * w - (1 - lr) * lambda_ * s

    So `lr` is the share of the weights that stays, and belongs just below 1.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        lambda_: The norm within which a variable is drawn.
        epsilon: As below.
        ord: With "fro", `s = g / (norm(g) + epsilon)`. With "nuclear" it is the product of the
            first singular vectors of `g`, whose later axes count as one.
        name: The optimizer's name.
        **options: `lr`, `decay`, `exact`, and the options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.ConditionalGradient(0.9, 1.0).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.8, 1. ], dtype=float32)
    """

    lambda_, epsilon = Hyperparameter(at_least=0), settings.epsilon()
    ord = Setting(choice, allowed=("fro", "nuclear"))

    def __init__(
        self,
        learning_rate: Any,
        lambda_: float = 0.01,
        epsilon: float = 1e-7,
        ord: str = "fro",
        name: str = "ConditionalGradient",
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate, options, lambda_=lambda_, epsilon=epsilon, ord=ord, name=name
        )

    def _rule(self) -> Rule:
        return _conditional_gradient(self.ord)
