"""NovoGrad."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag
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
)
from tf_sparse_optim.optimizers._settings import Setting


def _novograd(averages: bool, amsgrad: bool) -> Rule:
    def scalars(given: Given) -> Scalars:
        is_later = tf.cast(given.t > 1, tf.float64)
        return {"kept": is_later * given.beta_2, "share": 1 - is_later * given.beta_1 * averages}

    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        seconds = [step.kept * slots[1] + step.one_minus("kept") * step.touched_sum(g * g)]
        seconds += [tf.maximum(peak, seconds[0]) for peak in slots[2:]]
        move = g / (tf.sqrt(seconds[-1]) + step.epsilon) + step.weight_decay * w
        m = step.beta_1 * slots[0] - step.lr * step.share * move
        return w + m, [m, *seconds]

    slots = [Slot("momentum", "m"), Slot("velocity", "v", per="variable", is_square=True)]
    slots += [Slot("velocity_hat", "vhat", per="variable", is_square=True)] * amsgrad
    problem = "NovoGrad cannot take its gradient's norm. Use a partitioner that leaves it whole"
    return Rule(None, slots, formula, scalars, whole_variable=problem, has_own_decay=True)


@register
class NovoGrad(FromAddons):
    """NovoGrad (Ginsburg et al., arXiv 1905.11286), as in TensorFlow Addons, on the touched rows.

        v = beta_2 * v + (1 - beta_2) * sum(g**2)  # One for a variable. At first, the sum.
        m = beta_1 * m - lr * (g / (sqrt(v) + epsilon) + weight_decay * w)
        w += m

    Unlike the paper's, the momentum holds the rate.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        weight_decay: As above.
        grad_averaging: After the first step, multiplies the bracket by `1 - beta_1`.
        amsgrad: Divides by the largest `v` so far.
        name: The optimizer's name.
        **options: `lr`, `decay`, `exact`, and the options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.NovoGrad(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    grad_averaging, amsgrad = Setting(flag), Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: Any = 0.0,
        grad_averaging: bool = False,
        amsgrad: bool = False,
        name: str = "NovoGrad",
        **options: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            amsgrad=amsgrad,
            name=name,
        )

    def _rule(self) -> Rule:
        return _novograd(self.grad_averaging, self.amsgrad)
