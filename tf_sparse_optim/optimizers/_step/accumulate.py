"""`gradient_accumulation_steps`."""

import dataclasses

import tensorflow as tf

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.distribute.variables import key_of, local
from tf_sparse_optim._host.keras_api import KERAS_3, Optimizer, Variable
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.periodic import Pending, Periodic, ends_period
from tf_sparse_optim.ops._rows import Rows, increase, read, row_axes
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan
from tf_sparse_optim.optimizers._step.stage import Proceed, Stage, Written

_TOTAL = "gradient_accumulator"


class Accumulate(Stage):
    """A step is for every row that any of its calls touched, in whichever variable."""

    SETTINGS = {"gradient_accumulation_steps": Setting(integer, may_be_off=True, at_least=2)}

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._pending = Periodic(self.state, "accumulating")
        self._dense: set[str] = set()

    def is_on(self) -> bool:
        return bool(self.optimizer.gradient_accumulation_steps)

    def slots(self) -> list[Slot]:
        # Keras 3 counts calls, and Keras 2 steps.
        calls = [] if KERAS_3 else [Slot("calls", per="optimizer", dtype=tf.int64, is_stock=False)]
        return [Slot(_TOTAL), *self._pending.slots(), *calls]

    def resume_from_stock(self, variable: Variable) -> None:
        total = read(self.state(_TOTAL, variable))
        self._pending.add(
            variable, Rows(keep=tf.reduce_any(tf.not_equal(total, 0), row_axes(total)))
        )

    def _is_step(self) -> tf.Tensor:
        return ends_period(
            read(self.optimizer._calls()), self.optimizer.gradient_accumulation_steps
        )

    def plan(self, gradient: Gradient, route: Route) -> None:
        route.is_read_first = route.is_written_apart = True
        route.sweeps += Periodic.sweeps(gradient.is_sparse)

    def moving_rows(self, plan: StepPlan, variable: Variable, rows: Rows | None) -> Rows | None:
        rows = self._pending.foresee(variable, rows, self._is_step())
        return Rows() if plan.route(Gradient.empty(variable)).moves_all else rows

    def run(self, plan: StepPlan, gradients: list[Gradient], proceed: Proceed) -> Written:
        present = {key_of(gradient.variable) for gradient in gradients}
        self._dense = (self._dense - present) | plan.dense_keys
        for gradient in map(Gradient.summed, gradients):
            total = self.state(_TOTAL, gradient.variable)
            gradient.rows.write(total, gradient.rows.read(total) + gradient.values)
            self._pending.add(gradient.variable, gradient.rows)
            if (listener := gradient.table.companions.on_accumulating) and (tell := listener()):
                tell(~self._is_step())

        def mean(variable: Variable, rows: Rows) -> Gradient:
            total, key = self.state(_TOTAL, variable), key_of(variable)
            values = rows.read(total) / self.optimizer.gradient_accumulation_steps
            rows.fill(total, 0)
            found = Gradient(variable, values, rows, was_dense=key in self._dense)
            if key in present:
                return found
            has_rows = tf.size(rows.ids) > 0 if rows.keep is None else tf.reduce_any(rows.keep)
            return dataclasses.replace(found, is_real=has_rows)

        def step(pending: Pending) -> None:
            with tf.control_dependencies(proceed([mean(*each) for each in pending])):
                if not KERAS_3:
                    increase(local(self.optimizer._counter), 1)

        self._pending.visit(self._is_step(), plan.dense_keys, step)
        return []
