"""COCOB."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import (
    Rule,
    Step,
    Tensors,
    Updated,
)
from tf_sparse_optim.optimizers._settings import Hyperparameter, Setting


def _formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
    largest, sizes, total, bet, reward = slots
    largest, sizes, total = tf.maximum(largest, tf.abs(g)), sizes + tf.abs(g), total + g
    reward = tf.maximum(reward - g * bet, 0)
    new = -total / tf.maximum(sizes + largest, step.alpha * largest) * (1 + reward / largest)
    return w + (new - bet), [largest, sizes, total, new, reward]


_SLOTS = [
    Slot("largest", "lr", fill=1e-8, is_square=True),
    *(
        Slot(name, paired=True, legacy_paired=True)
        for name in ("grad_norm_sum", "gradients_sum", "tilde_w", "reward")
    ),
]


@register
class COCOB(SparseOptimizer):
    """COCOB-Backprop (Orabona and Tommasi, arXiv 1705.07795), as in Addons, on the touched rows.

    It has no learning rate, and so no weight decay. With `L` the largest `abs(g)` so far, `G` the
    sum of those, `S` the sum of `g`, and `w0` the first weights:

        reward = max(reward - g * (w - w0), 0)
        w = w0 - S / (L * max(G + L, alpha * L)) * (L + reward)

    Args:
        alpha: At least 1. The first step is `1 / alpha` at most.
        use_locking: Ignored, as in Addons.
        name: The optimizer's name.
        exact: Gives the dense optimizer's result. A zero gradient moves nothing.
        **options: Clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.COCOB().apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.99, 1.  ], dtype=float32)
    """

    _RATE_ARGUMENT = None
    alpha, exact = Hyperparameter(at_least=1), Setting(flag)

    def __init__(
        self,
        alpha: float = 100,
        use_locking: bool = False,
        name: str = "COCOB",
        *,
        exact: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(0.0, {**options, "name": name}, alpha=alpha, exact=exact)  # type: ignore[typeddict-item]

    def _validate(self) -> None:
        super()._validate()
        if self.weight_decay is not None:
            raise ValueError("COCOB has no learning rate by which to multiply `weight_decay`.")

    def _rule(self) -> Rule:
        return Rule("cocob", _SLOTS, _formula)
