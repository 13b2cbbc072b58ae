"""Wrappers that keep an average of the weights."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag, integer, optional
from tf_sparse_optim._host.keras_api import Optimizer, Variable, raw, register
from tf_sparse_optim._host.sessions import in_session, one_op_in_sessions
from tf_sparse_optim._table.average import RunningAverage
from tf_sparse_optim.optimizers._settings import Setting, share
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan
from tf_sparse_optim.optimizers._wrappers.wrapper import Wrapper


class Averaging(Wrapper):
    """After each step, `average = d * average + (1 - d) * w`. A subclass chooses `d`."""

    _follower: RunningAverage

    def __init__(self, optimizer: Optimizer, name: str | None, **arguments: Any) -> None:
        super().__init__(optimizer, name, **arguments)
        self._follower = RunningAverage(self._state)

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        """`d` for this step, counted from 0. Both are float64."""
        raise NotImplementedError

    def _route(self, gradient: Gradient) -> Route:
        route = super()._route(gradient)
        route.sweeps += [RunningAverage.SESSION_SWEEP] * (gradient.is_sparse and in_session())
        return route

    def _step(self, plan: StepPlan, gradients: list[Gradient]) -> None:
        decay = self._decay(tf.cast(self._steps_taken(), tf.float64))
        decay = tf.where(self._inner_step(plan, gradients), decay, 1)
        plan.at_the_end.append(lambda: self._follower.advance(decay))

    @one_op_in_sessions
    def assign_average_vars(self, var_list: Sequence[Variable]) -> None:
        """Replaces variables by their averages. Those that this optimizer does not train stay."""
        for variable in self._known(var_list):
            self._follower.replace(variable)

    @one_op_in_sessions
    def swap_weights(self) -> None:
        """Exchanges the weights and their averages, as for an evaluation. Call again to go on."""
        for variable in self._known():
            self._follower.replace(variable, swap=True)


def _count(name: str, value: Any) -> Any:
    is_variable = isinstance(raw(value), tf.Variable)
    return value if is_variable else optional(integer, name, value, at_least=0)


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

    average_decay, dynamic_decay = share(), Setting(flag)
    start_step, _num_updates = Setting(integer, at_least=0), Setting(_count)

    def __init__(
        self,
        optimizer: Optimizer,
        average_decay: float = 0.99,
        num_updates: Any = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name, average_decay=average_decay, start_step=start_step)
        self.dynamic_decay, self._num_updates = dynamic_decay, _count("num_updates", num_updates)

    @property
    def num_updates(self) -> int | None:
        return None if self._num_updates is None else int(raw(self._num_updates))

    def _arguments(self) -> dict[str, Any]:
        arguments = {**super()._arguments(), "num_updates": self.num_updates}
        del arguments["_num_updates"]
        return arguments

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        decay = tf.convert_to_tensor(self._settings.number("average_decay"), tf.float64)
        for count in (
            raw(self._num_updates),
            step - self.start_step if self.dynamic_decay else None,
        ):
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

    start_averaging, average_period = Setting(integer, at_least=0), Setting(integer, at_least=1)

    def __init__(
        self,
        optimizer: Optimizer,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str | None = None,
    ) -> None:
        super().__init__(
            optimizer, name, start_averaging=start_averaging, average_period=average_period
        )

    def _decay(self, step: tf.Tensor) -> tf.Tensor:
        since = tf.maximum(step - self.start_averaging, 0)
        earlier = since // self.average_period
        return tf.where(tf.equal(since % self.average_period, 0), earlier / (earlier + 1), 1)
