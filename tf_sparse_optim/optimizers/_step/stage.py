"""The base class of the options. A step passes its gradients down a chain of stages."""

from collections.abc import Callable
from typing import ClassVar

import tensorflow as tf

from tf_sparse_optim._host.keras_api import Optimizer, Variable
from tf_sparse_optim._host.state import Slot, State
from tf_sparse_optim._table.follower import Follower
from tf_sparse_optim.ops._rows import Rows
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan

Written = list[tf.Tensor]  # They are ready once the rule has been applied.
Proceed = Callable[[list[Gradient]], Written]


class Stage:
    """Only `validate` is called while it is off.

    Attributes:
        SETTINGS: The options that it adds to every optimizer.
    """

    SETTINGS: ClassVar[dict[str, Setting]] = {}
    follower: Follower | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.state: State = optimizer._state

    def is_on(self) -> bool:
        return True

    def validate(self) -> None:
        """Raises if its settings do not go together."""

    def slots(self) -> list[Slot]:
        return []

    def adopt(self, variable: Variable) -> None:
        """Called when the variable's slots exist, and again whenever a setting changes."""

    def resume_from_stock(self, variable: Variable) -> None:
        """Derives, on this replica, the slots that a stock optimizer's state did not bring."""

    def plan(self, gradient: Gradient, route: Route) -> None:
        """Adds to the route what this stage will do."""

    def preconditions(self) -> list[tf.Operation]:
        """Ops that refuse the step, before anything is written."""
        return []

    def moving_rows(self, plan: StepPlan, variable: Variable, rows: Rows | None) -> Rows | None:
        """The rows that may move in the coming step, given those that later stages may move."""
        return rows

    def run(self, plan: StepPlan, gradients: list[Gradient], proceed: Proceed) -> Written:
        return proceed(gradients)
