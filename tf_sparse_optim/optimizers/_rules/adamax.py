"""Adam in the maximum norm."""

import math
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag, number
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import (
    TOUCHES,
    Descent,
    Given,
    Rule,
    Scalars,
    Step,
    Tensors,
    Updated,
)
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options


def _adamax(correction: str | None, multiplier: float | None, margin: float) -> Rule:
    def scalars(given: Given) -> Scalars:
        alpha = given.lr / (1 - given.beta_1**given.t) if correction == "global" else given.lr
        return {
            "alpha": alpha,
            "multiplier": multiplier or 0.0,
            "margin": margin if multiplier else math.inf,
        }

    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        (m, u), alpha = slots, step.precise.alpha
        if correction == "per_row":
            alpha /= 1 - step.precise.beta_1**step.touches
        if multiplier:
            limit = multiplier * u + margin
            g = tf.clip_by_value(g, -limit, limit)
        m += (g - m) * step.one_minus("beta_1")
        u = tf.maximum(step.beta_2 * u, tf.abs(g))
        return step.narrowed(alpha) * m / (u + step.epsilon), [m, u]

    slots = [Slot("momentum", "m"), Slot("norm", "v", paired=True, is_square=True)]
    return Rule("adamax", slots + [TOUCHES] * (correction == "per_row"), formula, scalars)


@register
class SparseAdamax(SparseOptimizer):
    """Keras's `Adamax` (Kingma and Ba, arXiv 1412.6980), on the rows that a batch touches.

        m += (g - m) * (1 - beta_1)
        u = max(beta_2 * u, abs(g))
        w -= lr / (1 - beta_1**t) * m / (u + epsilon)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        bias_correction: "global" counts `t` in steps, "per_row" in the steps that touched the row,
            and None leaves the correction out.
        clip_multiplier: First clips `g` to `clip_multiplier * u + clip_epsilon` in magnitude.
            Freivalds and Liepins (arXiv 1702.08727) use 1.2, and no bias correction.
        clip_epsilon: As above.
        exact: Gives the dense optimizer's result, by sweeping the table.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseAdamax(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    bias_correction, exact = settings.correction(), Setting(flag)
    clip_multiplier = Setting(number, may_be_off=True, above=0)
    clip_epsilon = Setting(number, above=0, hint="It bounds the first gradient.")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *,
        bias_correction: str | None = "global",
        clip_multiplier: float | None = None,
        clip_epsilon: float = 1e-4,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            bias_correction=bias_correction,
            clip_multiplier=clip_multiplier,
            clip_epsilon=clip_epsilon,
            exact=exact,
        )

    def _rule(self) -> Rule:
        return _adamax(self.bias_correction, self.clip_multiplier, self.clip_epsilon)
