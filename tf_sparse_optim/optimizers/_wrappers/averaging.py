"""Wrappers that keep an average of the weights."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag, integer
from tf_sparse_optim._host.keras_api import raw, register
from tf_sparse_optim._host.sessions import one_op_in_sessions
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._host.tracing import before_each_call
from tf_sparse_optim.ops._rows import assign, read
from tf_sparse_optim.optimizers._core import average
from tf_sparse_optim.optimizers._core.gradient import Gradient
from tf_sparse_optim.optimizers._core.options import optional, share
from tf_sparse_optim.optimizers._wrappers.wrapper import Wrapper


class Averaging(Wrapper):
    """After each step, `average = d * average + (1 - d) * w`. A subclass chooses `d`."""

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        """`d` for this step, counted from 0. Both are float64."""
        raise NotImplementedError

    def _layout(self) -> list[Slot]:
        return [average.AVERAGE, *average.BOOKKEEPING]

    def _step(self, gradients: list[Gradient]) -> None:
        before_each_call(self._finalize_after_fit)
        for gradient in gradients:
            average.visit(self._state, gradient.weights, self._inner_rows(gradient))
        decay = self._decay(tf.cast(self._steps_taken(), tf.float64))
        average.advance(self._state, tf.where(self._inner_step(gradients), decay, 1))

    def _averages(self, variables: Sequence[Any] | None = None) -> list[tuple[Any, Any]]:
        return list(average.up_to_date(self._each_copy(variables)))

    @one_op_in_sessions
    def catch_up(self) -> None:
        super().catch_up()
        self._averages()

    @one_op_in_sessions
    def assign_average_vars(self, var_list: Sequence[Any]) -> None:
        """Replaces variables by their averages. Those that this optimizer does not train stay."""
        for weights, mean in self._averages(var_list):
            assign(weights, tf.cast(read(mean), weights.dtype))

    @one_op_in_sessions
    def swap_weights(self) -> None:
        """Exchanges the weights and their averages, as for an evaluation. Call again to go on."""
        for weights, mean in self._averages():
            trained, averaged = read(weights), read(mean)
            assign(weights, tf.cast(averaged, weights.dtype))
            assign(mean, tf.cast(trained, mean.dtype))


@register
class MovingAverage(Averaging):
    """Keeps an exponential moving average of the weights, as TensorFlow Addons' class does.

    After each step, `average = decay * average + (1 - decay) * w`, from `average = w` before the
    first. Idle rows catch up when they next move or are read, so over a lazy optimizer the average
    is the dense one at the cost of the touched rows.

    Args:
        optimizer: An optimizer, ours or stock, or its name.
        average_decay: In [0, 1].
        num_updates: Caps the decay at `(1 + num_updates) / (10 + num_updates)`. A variable is read
            on every step, and saved as the number that it then holds.
        start_step: Before this step the average is the weights.
        dynamic_decay: Caps the decay in the same way by the number of steps since `start_step`.
        name: The wrapper's name.

    >>> w = tf.Variable(1.0)
    >>> optimizer = tso.optimizers.MovingAverage(tso.optimizers.SparseSGD(1.0), 0.75)
    >>> _ = optimizer.apply_gradients([(tf.constant(1.0), w)])
    >>> optimizer.assign_average_vars([w])
    >>> float(w)
    0.75
    """

    def __init__(
        self,
        optimizer: Any,
        average_decay: float = 0.99,
        num_updates: Any = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        self.average_decay = share("average_decay", average_decay)
        if not isinstance(raw(num_updates), tf.Variable):
            num_updates = optional(integer, "num_updates", num_updates, at_least=0)
        self._num_updates = lambda: raw(num_updates)  # Hidden, or Keras would adopt the variable.
        self.start_step = integer("start_step", start_step, at_least=0)
        self.dynamic_decay = flag("dynamic_decay", dynamic_decay)

    @property
    def num_updates(self) -> int | None:
        return None if self._num_updates() is None else int(self._num_updates())

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        decay = tf.constant(self.average_decay, tf.float64)
        for count in (self._num_updates(), step - self.start_step if self.dynamic_decay else None):
            if count is not None:
                count = tf.cast(count, tf.float64)
                decay = tf.minimum(decay, (1 + count) / (10 + count))
        return tf.where(step >= self.start_step, decay, 0)


@register
class SWA(Averaging):
    """Stochastic weight averaging (Izmailov et al., arXiv 1803.05407), as in TensorFlow Addons.

    The average is the plain mean of snapshots, taken after step `start_averaging` (counted from 0)
    and every `average_period` steps from there. Until the first it is the weights themselves.

    Args:
        optimizer: An optimizer, ours or stock, or its name.
        start_averaging: The step of the first snapshot.
        average_period: The steps between snapshots.
        name: The wrapper's name.

    >>> w = tf.Variable(0.0)
    >>> optimizer = tso.optimizers.SWA(tso.optimizers.SparseSGD(1.0), average_period=2)
    >>> for _ in range(4):
    ...     _ = optimizer.apply_gradients([(tf.constant(-1.0), w)])
    >>> optimizer.assign_average_vars([w])
    >>> float(w)
    2.0
    """

    def __init__(
        self,
        optimizer: Any,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        self.start_averaging = integer("start_averaging", start_averaging, at_least=0)
        self.average_period = integer("average_period", average_period, at_least=1)

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        since = tf.maximum(step - self.start_averaging, 0)
        earlier = since // self.average_period
        return tf.where(tf.equal(since % self.average_period, 0), earlier / (earlier + 1), 1)
