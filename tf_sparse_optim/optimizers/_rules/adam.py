"""Adam, and its two other names."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._legacy import Decaying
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
    kernel_name,
)
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options


def _adam(amsgrad: bool, rowwise: bool, correction: str | None) -> Rule:
    def corrected(given: Given, t: tf.Tensor) -> tf.Tensor:
        return given.lr * tf.sqrt(1 - given.beta_2**t) / (1 - given.beta_1**t)

    def scalars(given: Given) -> Scalars:
        alpha = corrected(given, given.t) if correction == "global" else given.lr
        return {"alpha": alpha, "drive": -alpha}

    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        is_counted = correction == "per_row"
        alpha = step.narrowed(corrected(step.precise, step.touches)) if is_counted else step.alpha
        m, v, *peak = slots
        m += (g - m) * step.one_minus("beta_1")
        v += ((step.row_mean(g * g) if rowwise else g * g) - v) * step.one_minus("beta_2")
        slots = [m, v, *(tf.maximum(highest, v) for highest in peak)]
        return m * alpha / (tf.sqrt(slots[-1]) + step.epsilon), slots

    def coasting(given: Given) -> Coasting:
        rates = (given.beta_1, given.beta_2, 1.0)[: 2 + amsgrad]
        return Coasting(rates, mover=0, scale=len(rates) - 1, epsilon=given.epsilon)

    per: Any = "row" if rowwise else "element"
    slots = [Slot("momentum", "m"), Slot("velocity", "v", per, paired=True, is_square=True)]
    slots += [Slot("velocity_hat", "vhat", per, is_square=True)] * amsgrad
    name = kernel_name("adam", amsgrad=amsgrad, rowwise=rowwise)
    if correction != "per_row":
        return Rule(name, slots, formula, scalars, coasting)
    reason = 'the dense optimizer counts every step for every row. Use "global" correction'
    return Rule(name, [*slots, TOUCHES], formula, scalars, reason)


@register
class SparseAdam(SparseOptimizer):
    """Keras's `Adam` (Kingma and Ba, arXiv 1412.6980), on the rows that a batch touches.

        m += (g - m) * (1 - beta_1)
        v += (g**2 - v) * (1 - beta_2)
        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The gradients of a repeated id are summed first. An idle row and its slots stay as they are,
    where Keras's Adam would keep moving it; `exact=True` gives that result without a sweep.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        amsgrad: Divides by the largest `v` so far (Reddi, Kale and Kumar, 2018).
        bias_correction: "global" counts `t` in steps. "per_row" counts the steps that touched the
            row, so that a row's first step is `lr` however late it comes. None leaves it out.
        rowwise: Keeps one `v` a row, fed by the row's mean of `g**2`.
        exact: Gives the dense optimizer's result, in which idle rows move too.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseAdam(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    amsgrad, rowwise, exact = Setting(flag), Setting(flag), Setting(flag)
    bias_correction = settings.correction()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *,
        bias_correction: str | None = "global",
        rowwise: bool = False,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            bias_correction=bias_correction,
            rowwise=rowwise,
            exact=exact,
        )

    def _rule(self) -> Rule:
        return _adam(self.amsgrad, self.rowwise, self.bias_correction)


@register
class SparseAdamW(SparseAdam):
    """Keras's `AdamW` (Loshchilov and Hutter, arXiv 1711.05101): `SparseAdam` with weight decay.

    Before the step, `w -= lr * weight_decay * w`. Only touched rows decay, unless `exact=True`.
    The other arguments are those of `SparseAdam`.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseAdamW(0.1, 0.5).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.85, 1.  ], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *,
        bias_correction: str | None = "global",
        rowwise: bool = False,
        exact: bool = False,
        **options: Any,
    ) -> None:
        if weight_decay is None:
            raise TypeError("`weight_decay` must be a number, got None. SparseAdam has none.")
        super().__init__(
            learning_rate,
            beta_1,
            beta_2,
            epsilon,
            amsgrad,
            bias_correction=bias_correction,
            rowwise=rowwise,
            exact=exact,
            weight_decay=weight_decay,
            **options,
        )


@register
class LazyAdam(Decaying, SparseAdam):
    """`SparseAdam` under the name of TensorFlow Addons, with its arguments in its order.

    Unlike Addons' class, it honours `amsgrad` on tables, and clips after summing repeated ids.

    Args:
        decay: Divides the learning rate by `1 + decay * iterations`, as in Keras 2.
        lr: Keras 2's other name for `learning_rate`.
        **options: The other arguments of `SparseAdam`.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.LazyAdam(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        *,
        decay: float = 0.0,
        **options: Any,
    ) -> None:
        learning_rate = options.pop("lr", learning_rate)
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, name=name, **options)
        self.decay = decay
