"""Adam with a rectified variance, and AdaBelief, which Addons rectifies too."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag, integer, number
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._legacy import FromAddons
from tf_sparse_optim.optimizers._rule import (
    Descent,
    Given,
    Rule,
    Scalars,
    Step,
    Tensors,
    Updated,
    kernel_name,
)
from tf_sparse_optim.optimizers._settings import Setting


def _rectified(belief: bool, amsgrad: bool, threshold: float | None) -> Rule:
    def scalars(given: Given) -> Scalars:
        power, alpha = given.beta_2**given.t, given.lr / (1 - given.beta_1**given.t)
        root, floor = tf.math.rsqrt(1 - power), given.epsilon
        if threshold is not None:
            limit = 2 / (1 - given.beta_2) - 1
            length = limit - 2 * given.t * power / (1 - power)
            square = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            adapts, one = length >= threshold, tf.ones_like(root)
            alpha *= tf.sqrt(tf.where(adapts, square, one))
            root, floor = tf.where(adapts, root, 0 * one), tf.where(adapts, floor * one, one)
        return {"alpha": alpha, "root": root, "floor": floor}

    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        m = slots[0] + (g - slots[0]) * step.one_minus("beta_1")
        v = slots[1] + (tf.square(g - m if belief else g) - slots[1]) * step.one_minus("beta_2")
        seconds = [v + step.epsilon if belief else v]
        seconds += [tf.maximum(peak, seconds[0]) for peak in slots[2:]]
        return m * step.alpha / (tf.sqrt(seconds[-1]) * step.root + step.floor), [m, *seconds]

    slots = [Slot("momentum", "m"), Slot("velocity", "v", is_square=True)]
    slots += [Slot("velocity_hat", "vhat", is_square=True)] * amsgrad
    return Rule(kernel_name("rectified", belief=belief, amsgrad=amsgrad), slots, formula, scalars)


class _WarmingUp(FromAddons):
    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    amsgrad, total_steps = Setting(flag), Setting(integer, at_least=0)
    sma_threshold = Setting(number, above=4, hint="The variance is not defined below that.")
    warmup_proportion, min_lr = Setting(number, at_least=0, at_most=1), Setting(number, at_least=0)

    def _learning_rate_now(self) -> tf.Tensor:
        rate = super()._learning_rate_now()
        if not self.total_steps:
            return rate
        t, rise = (
            tf.cast(self._steps_taken() + 1, tf.float64),
            self.total_steps * self.warmup_proportion,
        )
        fallen = tf.minimum((t - rise) / max(self.total_steps - rise, 1), 1)
        return tf.where(t <= rise, rate * t / rise, rate + (self.min_lr - rate) * fallen)


@register
class RectifiedAdam(_WarmingUp):
    """RAdam (Liu et al., arXiv 1908.03265), as in TensorFlow Addons, on the touched rows.

    With `m` and `v` Adam's corrected moments, and `n` the length of the simple average that `v`
    resembles, which grows to `N = 2 / (1 - beta_2) - 1`:

        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        w -= lr * (r * m / (sqrt(v) + epsilon) if n >= sma_threshold else m)

    The paper's threshold is 4, and it has no warm-up.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        weight_decay: Also `w -= lr * weight_decay * w`. It may be a schedule.
        amsgrad: Divides by the largest `v` so far.
        sma_threshold: Above 4.
        total_steps: If above 0, the rate rises from 0 and then falls to `min_lr` at this step.
        warmup_proportion: The share of those steps in which it rises.
        min_lr: As above.
        name: The optimizer's name.
        **options: `lr`, `decay`, `exact`, and the options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.RectifiedAdam(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Any = 0.0,
        amsgrad: bool = False,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str = "RectifiedAdam",
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            sma_threshold=sma_threshold,
            total_steps=total_steps,
            warmup_proportion=warmup_proportion,
            min_lr=min_lr,
            name=name,
        )

    def _rule(self) -> Rule:
        return _rectified(False, self.amsgrad, self.sma_threshold)


@register
class AdaBelief(_WarmingUp):
    """AdaBelief (Zhuang et al., arXiv 2010.07468), as in TensorFlow Addons, on the touched rows.

    It is `RectifiedAdam`, and has its arguments, with the variance of the gradient around `m`:

        v = beta_2 * v + (1 - beta_2) * (g - m)**2 + epsilon

    Args:
        rectify: False gives the paper's step, `w -= lr * m / (sqrt(v) + epsilon)`.
        **options: `lr`, `decay`, `exact`, and the options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.AdaBelief(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    rectify = Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-14,
        weight_decay: Any = 0.0,
        amsgrad: bool = False,
        rectify: bool = True,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str = "AdaBelief",
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            rectify=rectify,
            sma_threshold=sma_threshold,
            total_steps=total_steps,
            warmup_proportion=warmup_proportion,
            min_lr=min_lr,
            name=name,
        )

    def _rule(self) -> Rule:
        return _rectified(True, self.amsgrad, self.sma_threshold if self.rectify else None)
