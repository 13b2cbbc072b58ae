"""Gradient descent as approximate Bayesian inference."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag, integer, number
from tf_sparse_optim._host.distribute import is_shard
from tf_sparse_optim._host.keras_api import path_of, register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim.optimizers._core.optimizer import SparseOptimizer, touches
from tf_sparse_optim.optimizers._core.options import Options, share
from tf_sparse_optim.optimizers._core.paths import Scalars, Tensors, Updated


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
        super().__init__(max_learning_rate, **options)
        self.batch_size = integer("batch_size", batch_size, at_least=1)
        self.total_num_examples = integer("total_num_examples", total_num_examples, at_least=1)
        self.preconditioner_decay_rate = share(
            "preconditioner_decay_rate", preconditioner_decay_rate
        )
        self.burnin = integer("burnin", burnin, at_least=0)
        self.burnin_max_learning_rate = number(
            "burnin_max_learning_rate", burnin_max_learning_rate, at_least=0
        )
        self.use_single_learning_rate = flag("use_single_learning_rate", use_single_learning_rate)

    def _adopt(self, variables: Sequence[Any]) -> None:
        if self.use_single_learning_rate and (shards := list(filter(is_shard, variables))):
            raise ValueError(
                f"'{path_of(shards[0])}' is a shard, so it cannot share one rate with the rest of "
                "its table. Pass `use_single_learning_rate=False`, or leave the variable whole."
            )
        super()._adopt(variables)

    def _rule_slots(self) -> list[Slot]:
        return [Slot("mean"), Slot("variance", paired=True), *touches()]

    def _scalars(self, lr: tf.Tensor, t: tf.Tensor) -> Scalars:
        early_cap = tf.constant(self.burnin_max_learning_rate, tf.float64)
        return {
            "cap": tf.where(t <= self.burnin, early_cap, lr),
            "decay": self.preconditioner_decay_rate,
            "scale": 2 / self.total_num_examples,
        }

    def _rule(self, w: tf.Tensor, g: tf.Tensor, slots: Tensors, h: Any) -> Updated:
        mean, variance = slots
        delta = g - mean
        mean += tf.where(tf.equal(h.n, 1), delta, (1 - h.decay) * delta)
        variance = h.decay * (variance + (1 - h.decay) * (delta * delta))
        spread = tf.clip_by_value(variance, 1e-12, 1e12)
        if self.use_single_learning_rate:
            spread = h.touched_mean(spread)
        return w - tf.minimum(h.scale / spread, h.cap) * g, [mean, variance]

    def _kernel(self) -> str | None:
        return None if self.use_single_learning_rate else "variational_sgd"
