"""`exact=True`: each variable needs nothing, or has a ledger, or is swept for a reason."""

import gc
import weakref

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of
from tf_sparse_optim._host.export import exporting
from tf_sparse_optim._host.keras_api import KERAS_3, Optimizer, Variable, raw
from tf_sparse_optim._host.patches.calls import before_each_call
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.coasting import HISTORY, Coasting
from tf_sparse_optim._table.ledger import Ledger
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.optimizers._rule import Given
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan
from tf_sparse_optim.optimizers._step.stage import Proceed, Stage, Written

_TOO_SLOW = "its idle rows' steps shrink too slowly, or not at all. Lower the momentum"


class Exact(Stage):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._ledgers: dict[str, Ledger] = {}

    def is_on(self) -> bool:
        return self.optimizer.exact

    def _coasting(self) -> Coasting | str:
        settings, coasting = self.optimizer._settings, self.optimizer._rule().coasting
        if isinstance(coasting, str):
            return coasting
        # Weight decay is a part of each step, as the rate is.
        names = [name for name in settings.hyperparameters if name != "weight_decay"]
        if varying := [name for name in names if not isinstance(settings.given[name], float)]:
            return f"`{varying[0]}` can change at any time. Give it as a number"
        found = coasting(Given(**{name: settings.number(name, live=False) for name in names}))
        return _TOO_SLOW if found.window >= HISTORY else found

    def _slots(self, variable: Variable) -> list[Variable]:
        return [self.state.find(name, variable) for name in self.optimizer._rule().arrays]

    def _need(self, variable: Variable) -> Coasting | str | None:
        """What idle rows do, or why they must be swept, or None if they stay as they are."""
        coasting, table, slots = self._coasting(), Table.of(variable), self._slots(variable)
        if isinstance(coasting, str):
            return coasting
        if variable.constraint is not None:
            return "a constraint acts on idle rows too"
        if self.optimizer._user_update():
            return "its subclass has an update of its own"
        if coasting.is_still and not self.optimizer._decays(variable):
            return None
        if in_session():
            return "nothing can catch rows up between a session's runs. Use `tf.function`"
        if table.is_followed:
            return "a wrapper or `use_ema`, of this optimizer or another, must see every row move"
        if not table.is_looked_up:
            return (
                "its lookups would see stale rows. Use tso.layers.Embedding, or tso.tables.convert"
            )
        if table.is_read_by_dataset and key_of(variable) not in self._ledgers:
            return "an older tf.data pipeline reads it. Call `optimizer.build` before `map`"
        if any(raw(v).dtype not in (tf.float32, tf.float64) for v in (variable, *slots)):
            return "it or its slots are in 16 bits, and would round differently"
        if any(slot.shape != variable.shape for slot in slots):
            return "`rowwise=True` has no closed form for idle rows"
        return coasting

    def validate(self) -> None:
        # In Keras 2 the traced steps follow the hyperparameters, and cannot begin to sweep.
        is_followed = self._ledgers and self.optimizer._settings.is_traced and not KERAS_3
        if is_followed and self._coasting() == _TOO_SLOW:
            raise ValueError(f"The traced steps of exact mode cannot follow: {_TOO_SLOW}.")

    def adopt(self, variable: Variable) -> None:
        """Also makes lookups use this ledger, if another optimizer's has taken its place."""
        table, ledger = Table.of(variable), self._ledgers.get(key_of(variable))
        if table.is_followed and not self.optimizer._has_stepped and table.is_looked_up:
            gc.collect()  # They may be those of an optimizer that nobody holds any more.
        if not isinstance(coasting := self._need(variable), Coasting):
            self._ledgers.pop(key_of(variable), None)
            table.when_looked_up = weakref.WeakMethod(self._adopt_late)
        elif ledger is None:
            ledger = self._ledgers[key_of(variable)] = Ledger(
                variable, self._slots(variable), coasting
            )
            table.attach_new(ledger, self._slots(variable))
        else:
            table.attach(ledger)
            ledger.tune(coasting)

    def _adopt_late(self, variable: Variable) -> None:
        if self.is_on():
            self.adopt(variable)

    def plan(self, gradient: Gradient, route: Route) -> None:
        route.is_read_first = True
        need, key = self._need(gradient.variable), key_of(gradient.variable)
        if not isinstance(need, Coasting):
            self._ledgers.pop(key, None)
        elif exporting():
            need = "an exported step cannot keep a ledger"
        elif key not in self._ledgers or gradient.table.trace_has_another(self._ledgers[key]):
            need = (
                "this function serves another exact optimizer. Give each a function of its own, "
                "and call `optimizer.build` just before its first call"
            )
        else:
            ledger = route.ledger = self._ledgers[key]
            if KERAS_3:  # Each trace has the hyperparameters of its own time.
                before_each_call(lambda coasting=need: ledger.tune(coasting))  # type: ignore[misc]
        if isinstance(need, str):
            route.is_densified = True
            if gradient.is_sparse:
                route.sweep(
                    f"`exact=True` sweeps the whole table on every step, because {need}.", True
                )

    def preconditions(self) -> list[tf.Operation]:
        if not self._ledgers or in_xla() or (decay := self.optimizer._decayed_share()) is None:
            return []
        message = "Exact mode needs learning_rate * weight_decay < 1, got"
        return [tf.raw_ops.Assert(condition=decay < 1, data=[message, decay])]

    def run(self, plan: StepPlan, gradients: list[Gradient], proceed: Proceed) -> Written:
        def is_swept(gradient: Gradient) -> bool:
            route = plan.route(gradient)
            return route.is_densified or (route.ledger is not None and not gradient.is_plain)

        return proceed([g.densified() if is_swept(g) else g for g in gradients])
