"""LAMB."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import patterns
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._exemptions import Exemptions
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


def _lamb(unadapted: Exemptions) -> Rule:
    def scalars(given: Given) -> Scalars:
        return {"first": 1 - given.beta_1**given.t, "second": 1 - given.beta_2**given.t}

    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        m = slots[0] + (g - slots[0]) * step.one_minus("beta_1")
        v = slots[1] + (g * g - slots[1]) * step.one_minus("beta_2")
        move = m / step.first / (tf.sqrt(v / step.second) + step.epsilon) + step.weight_decay * w
        if not unadapted.has(step.variable):
            size, length = (tf.sqrt(step.touched_sum(x * x)) for x in (w, move))
            move *= tf.where((size > 0) & (length > 0), size / length, tf.ones_like(size))
        return w - step.lr * move, [m, v]

    return Rule(
        None,
        [Slot("momentum", "m"), Slot("velocity", "v", is_square=True)],
        formula,
        scalars,
        whole_variable="LAMB cannot take its norm. Use a partitioner that leaves it whole",
        has_own_decay=True,
        sweep="LAMB scales its step by the norm of the whole table. Use SparseAdam for the tables.",
    )


def _patterns(name: str, value: Any) -> list[str]:
    patterns(name, found := tf.nest.flatten(value or []))
    return found


@register
class LAMB(FromAddons):
    """LAMB (You et al., arXiv 1904.00962), as in TensorFlow Addons. It sweeps a table, and warns.

    With `m` and `v` Adam's corrected moments, and norms over the whole variable:

        u = m / (sqrt(v) + epsilon) + weight_decay * w
        w -= lr * norm(w) / norm(u) * u

    If either norm is 0, their ratio counts as 1.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: In [0, 1).
        beta_2: In [0, 1).
        epsilon: As above.
        weight_decay: As above.
        exclude_from_weight_decay: Patterns of names, as the method of this name takes them.
        exclude_from_layer_adaptation: Patterns of the variables whose ratio is 1. By default, the
            same.
        name: The optimizer's name.
        **options: `lr`, `decay`, and the options of every optimizer.

    >>> w = tf.Variable([3.0, 4.0])
    >>> _ = tso.optimizers.LAMB(0.1).apply_gradients([(tf.constant([1.0, 0.0]), w)])
    >>> w.numpy().round(4)
    array([2.5, 4. ], dtype=float32)
    """

    beta_1, beta_2, epsilon = settings.beta(), settings.beta(), settings.epsilon()
    exclude_from_layer_adaptation = Setting(_patterns)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: Any = 0.0,
        exclude_from_weight_decay: list[str] | None = None,
        exclude_from_layer_adaptation: list[str] | None = None,
        name: str = "LAMB",
        **options: Any,
    ) -> None:
        undecayed = _patterns("exclude_from_weight_decay", exclude_from_weight_decay)
        weight_decay = options.pop("weight_decay_rate", weight_decay)  # Addons' older name.
        super().__init__(
            learning_rate,
            options,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            exclude_from_layer_adaptation=exclude_from_layer_adaptation or undecayed,
            name=name,
        )
        self.exclude_from_weight_decay(var_names=undecayed)

    def _rule(self) -> Rule:
        return _lamb(Exemptions(patterns=self.exclude_from_layer_adaptation))
