"""Lookahead."""

import tensorflow as tf

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.distribute.variables import local
from tf_sparse_optim._host.keras_api import Optimizer, Variable, register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.periodic import Pending, Periodic, ends_period
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._rounding import SYNCHRONIZATION, stream_of
from tf_sparse_optim.ops._rows import Rows
from tf_sparse_optim.optimizers._settings import Setting, share
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan
from tf_sparse_optim.optimizers._wrappers.wrapper import Wrapper


class _SlowWeights(Periodic):
    """A row that is not ahead is its own slow weights, so they are copied as it leaves."""

    def slots(self) -> list[Slot]:
        return [Slot("slow", in_a_new_row="weights"), *super().slots()]

    def catch_up(self, variable: Variable, rows: Rows) -> None:
        level = rows.only(~rows.read(self.flags(variable)))
        level.write(self._state("slow", variable), rows.read(local(variable)))

    def before_write(self, variable: Variable, rows: Rows) -> None:
        self.catch_up(variable, rows)
        self.add(variable, rows)

    def take_as_current(self, variable: Variable) -> None:
        """For slow weights that were set from elsewhere."""
        self.add(variable, Rows())


@register
class Lookahead(Wrapper):
    """Lookahead (Zhang et al., arXiv 1907.08610), as in TensorFlow Addons.

    Every `sync_period` steps, `w = slow = slow + slow_step_size * (w - slow)`. That visits only the
    rows that have moved since the last time.

    Args:
        optimizer: An optimizer, ours or stock, or its name.
        sync_period: The steps between two synchronizations.
        slow_step_size: In [0, 1].
        name: The wrapper's name.

    >>> w = tf.Variable(0.0)
    >>> optimizer = tso.optimizers.Lookahead(tso.optimizers.SparseSGD(1.0), sync_period=2)
    >>> for _ in range(2):
    ...     _ = optimizer.apply_gradients([(tf.constant(-1.0), w)])
    >>> float(w)
    1.0
    """

    sync_period, slow_step_size = Setting(integer, at_least=1), share()
    _follower: _SlowWeights

    def __init__(
        self,
        optimizer: Optimizer,
        sync_period: int = 6,
        slow_step_size: float = 0.5,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name, sync_period=sync_period, slow_step_size=slow_step_size)
        self._follower = _SlowWeights(self._state, "ahead")

    def _route(self, gradient: Gradient) -> Route:
        route = super()._route(gradient)
        route.sweeps += Periodic.sweeps(gradient.is_sparse and not route.moves_all)
        return route

    def _moving_rows(self, plan: StepPlan, variable: Variable) -> Rows | None:
        syncs = ends_period(self._steps_taken(), self.sync_period)
        return self._follower.foresee(variable, self._inner_rows(plan, variable), syncs)

    def _step(self, plan: StepPlan, gradients: list[Gradient]) -> None:
        def synchronize(pending: Pending) -> None:
            stream = stream_of(self._steps_taken(), SYNCHRONIZATION)
            size = tf.convert_to_tensor(self._settings.number("slow_step_size"), tf.float64)
            for variable, rows in pending:
                held = self._state("slow", variable)
                slow = rows.read(held)
                slow += tf.cast(size, slow.dtype) * (rows.read(local(variable), slow.dtype) - slow)
                rows.write(held, slow)
                Table.of(variable).write(rows, slow, stream, writer=self._follower)

        syncs = ends_period(self._steps_taken(), self.sync_period)
        has_stepped = self._inner_step(plan, gradients)
        self._follower.visit(syncs & has_stepped, plan.dense_keys, synchronize)
