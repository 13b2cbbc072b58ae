"""Decides, for each table, how an optimizer gives the dense result."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute import key_of
from tf_sparse_optim._host.export import exporting
from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._host.servers import near
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim.optimizers._core.coasting import HISTORY, Coasting
from tf_sparse_optim.optimizers._core.ledger import Ledger
from tf_sparse_optim.optimizers._core.paths import Step, Target
from tf_sparse_optim.optimizers._core.watch import Watch


class ExactTables:
    """Each variable needs nothing, or has a ledger, or is swept for a reason."""

    def __init__(self) -> None:
        self._obstacle: str | None = None
        self._ledgers: dict[str, tuple[Watch, Ledger]] = {}
        self._reasons: dict[str, str] = {}

    def adopt(
        self, variable: Any, slots: list[Any], coasting: Coasting | str, decays: bool
    ) -> None:
        """`coasting` is the rule's, or the reason why it has none."""
        watch = Watch.of(variable)
        if isinstance(coasting, str):
            reason = coasting
        elif variable.constraint is not None:
            reason = "a constraint acts on idle rows too"
        elif coasting.is_still and not decays:
            return
        elif coasting.window >= HISTORY:
            reason = "its idle rows' steps shrink too slowly, or not at all. Lower the momentum"
        elif in_session():
            reason = "nothing can catch rows up between a session's runs. Use `tf.function`"
        elif watch is None:
            reason = "its lookups would see stale rows. Use tso.layers.Embedding for it"
        elif watch.is_read_by_dataset:
            reason = "an older tf.data pipeline reads it. Call `optimizer.build` before `map`"
        elif any(raw(v).dtype not in (tf.float32, tf.float64) for v in (variable, *slots)):
            reason = "it or its slots are in 16 bits, and would round differently"
        elif any(slot.shape != variable.shape for slot in slots):
            reason = "`rowwise=True` has no closed form for idle rows"
        elif self._obstacle:
            reason = self._obstacle
        else:
            ledger = Ledger(variable, slots, coasting)
            watch.attach_new(ledger, slots)
            self._ledgers[key_of(variable)] = watch, ledger
            return
        self._reasons[key_of(variable)] = reason

    def claim(self) -> None:
        """Makes lookups use these ledgers, if another optimizer's have taken their place."""
        for watch, ledger in self._ledgers.values():
            watch.attach(ledger)

    def give_up(self, reason: str) -> None:
        """From now on, sweeps the tables that would have had a ledger."""
        self._obstacle = reason
        for _, ledger in self._ledgers.values():
            ledger.settle()

    def sweep_reason(self, variable: Any) -> str | None:
        if key_of(variable) not in self._ledgers:
            return self._reasons.get(key_of(variable))
        watch, ledger = self._ledgers[key_of(variable)]
        if watch.is_taken(ledger):
            return (
                "this function serves another exact optimizer. Give each a function of its own, "
                "and call `optimizer.build` just before its first call"
            )
        return self._obstacle or ("an exported step cannot keep a ledger" if exporting() else None)

    def has_ledger(self, variable: Any) -> bool:
        return key_of(variable) in self._ledgers and not self.sweep_reason(variable)

    def step(self, step: Step, target: Target) -> tf.Tensor:
        watch, ledger = self._ledgers[key_of(target.gradient.variable)]
        watch.before_step(ledger)
        if not target.decays:
            step = dataclasses.replace(step, decay=None)
        with near(target.gradient.variable):
            return ledger.step(step, target)

    def catch_up(self, variable: Any, ids: tf.Tensor | None = None) -> None:
        if key_of(variable) in self._ledgers:
            ledger = self._ledgers[key_of(variable)][1]
            if ids is None and tf.executing_eagerly():
                ledger.settle()
            else:
                ledger.catch_up_everywhere(ids)
