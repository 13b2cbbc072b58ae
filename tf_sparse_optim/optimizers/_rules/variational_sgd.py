"""Gradient descent as approximate Bayesian inference."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag, integer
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
from tf_sparse_optim.optimizers._settings import Hyperparameter, Setting
from tf_sparse_optim.optimizers._step.options import Options

_NO_SHARDS = (
    "it cannot share one rate with the rest of its table. Pass `use_single_learning_rate=False`, "
    "or leave the variable whole"
)


def _variational_sgd(examples: int, burnin: int, is_single: bool) -> Rule:
    def scalars(given: Given) -> Scalars:
        early_cap = tf.convert_to_tensor(given.burnin_max_learning_rate, tf.float64)
        cap = tf.where(given.t <= burnin, early_cap, given.lr)
        return {"cap": cap, "decay": given.preconditioner_decay_rate, "scale": 2 / examples}

    @Descent
    def formula(g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        (mean, variance), rest = slots, step.one_minus("decay")
        delta = g - mean
        mean += tf.where(tf.equal(step.touches, 1), delta, rest * delta)
        variance = step.decay * (variance + rest * (delta * delta))
        spread = tf.clip_by_value(variance, 1e-12, 1e12)
        spread = step.touched_mean(spread) if is_single else spread
        return tf.minimum(step.scale / spread, step.cap) * g, [mean, variance]

    slots = [Slot("mean"), Slot("variance", paired=True, is_square=True), TOUCHES]
    if is_single:
        return Rule(None, slots, formula, scalars, whole_variable=_NO_SHARDS)
    return Rule("variational_sgd", slots, formula, scalars)


@register
class VariationalSGD(SparseOptimizer):
    """SGD at the rates whose iterates sample the posterior (Mandt et al., arXiv 1704.04289).

        delta = g - mean
        mean += delta at a row's first touch, else (1 - d) * delta
        variance = d * (variance + (1 - d) * delta**2)
        w -= min(2 / (total_num_examples * clip(variance, 1e-12, 1e12)), cap) * g

    The arguments are those of TensorFlow Probability's class. `optimizer.learning_rate` is
    `max_learning_rate`.

    Args:
        batch_size: It cancels out of the formula, and is only checked.
        total_num_examples: The size of the data set.
        max_learning_rate: The cap after the burn-in: a number or a schedule.
        preconditioner_decay_rate: `d`, in [0, 1].
        burnin: The number of steps that only gather statistics.
        burnin_max_learning_rate: The cap during them.
        use_single_learning_rate: Averages the clipped variance over the touched elements of each
            variable. That takes two passes, so it runs on the TensorFlow path.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.VariationalSGD(2, 20, 0.1, burnin=0).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    _RATE_ARGUMENT = "max_learning_rate"
    batch_size, total_num_examples = Setting(integer, at_least=1), Setting(integer, at_least=1)
    burnin, burnin_max_learning_rate = Setting(integer, at_least=0), Hyperparameter(at_least=0)
    preconditioner_decay_rate, use_single_learning_rate = settings.share(), Setting(flag)

    def __init__(
        self,
        batch_size: int,
        total_num_examples: int,
        max_learning_rate: Any = 1.0,
        preconditioner_decay_rate: float = 0.95,
        burnin: int = 25,
        burnin_max_learning_rate: float = 1e-6,
        use_single_learning_rate: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            max_learning_rate,
            options,
            batch_size=batch_size,
            total_num_examples=total_num_examples,
            preconditioner_decay_rate=preconditioner_decay_rate,
            burnin=burnin,
            burnin_max_learning_rate=burnin_max_learning_rate,
            use_single_learning_rate=use_single_learning_rate,
        )

    def _rule(self) -> Rule:
        return _variational_sgd(self.total_num_examples, self.burnin, self.use_single_learning_rate)
