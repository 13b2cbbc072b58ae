"""Makes sure that nobody sees a table that exact mode has left behind.

`tso.layers.Embedding` puts a `Watch` on its table, and an exact optimizer gives the watch a ledger.
Lookups then catch up their own rows. Any other access settles the whole table first.
"""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.access import announce_access
from tf_sparse_optim._host.export import exporting, forbid_export
from tf_sparse_optim._host.keras_api import path_of, raw
from tf_sparse_optim._host.tracing import before_each_call, in_dataset, outermost_graph
from tf_sparse_optim.optimizers._core.ledger import Ledger

_ATTRIBUTE = "_tf_sparse_optim_watch"
_SWEEPS_BEFORE_WARNING = 4


class Watch:
    def __init__(self, name: str) -> None:
        self._name = name
        self._ledger: Ledger | None = None
        self._sweeps_in_a_row = 0
        self._of_traces: weakref.WeakKeyDictionary[Any, Ledger] = weakref.WeakKeyDictionary()
        self.is_read_by_dataset = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._name,)  # A copy of a table is caught up, and has no optimizer.

    @staticmethod
    def put_on(table: Any) -> "Watch":
        if not hasattr(table, _ATTRIBUTE):
            setattr(table, _ATTRIBUTE, Watch(path_of(table)))
        return Watch.of(table) or getattr(table, _ATTRIBUTE)

    @staticmethod
    def of(table: Any) -> "Watch | None":
        """The watch on a Keras variable or on the variable in it, if there is one."""
        # Keras 3 may fill a variable some time after its layer has created it.
        watch, inner = getattr(table, _ATTRIBUTE, None), raw(table)
        if watch is not None and inner is not None and not hasattr(inner, _ATTRIBUTE + "_heard"):
            setattr(inner, _ATTRIBUTE, watch)
            setattr(inner, _ATTRIBUTE + "_heard", True)
            announce_access(inner, watch._before_access)
        return watch

    def settle(self) -> None:
        if self._ledger is not None:
            self._ledger.settle()

    def attach(self, ledger: Ledger) -> None:
        """Makes `ledger` the one that may owe steps."""
        if ledger is not self._ledger:
            self.settle()
            self._ledger = ledger

    def attach_new(self, ledger: Ledger, slots: Sequence[Any]) -> None:
        """Also covers the slots as it does the table."""
        self.attach(ledger)
        for slot in slots:
            announce_access(slot, self._before_access)
        self._of_traces.clear()  # A trace that creates variables is made anew before it runs.

    def before_step(self, ledger: Ledger) -> None:
        def owe() -> None:
            self.attach(ledger)
            ledger.owes += 1

        self.attach(ledger)
        before_each_call(owe)
        if (graph := outermost_graph()) is not None:
            self._of_traces[graph] = ledger

    def is_taken(self, ledger: Ledger) -> bool:
        """Whether this trace uses another ledger. They can change places only between calls."""
        graph = outermost_graph()
        return graph is not None and self._of_traces.get(graph, ledger) is not ledger

    def before_other_step(self, ids: tf.Tensor | None) -> None:
        """Catches up the rows, or None for all, that a step without a ledger is about to write."""
        if self._ledger is not None and (ledger := self.ledger_for_reading()):
            ledger.settle_in_graph() if ids is None else ledger.catch_up(ids)

    def ledger_for_reading(self) -> Ledger | None:
        """The ledger with which the code being run or traced must catch up the rows it reads."""
        ledger = self._ledger
        if tf.executing_eagerly():
            return ledger if ledger is not None and ledger.is_behind() else None
        if exporting():
            self.settle()
            return None

        def serve_an_older_trace() -> None:
            if self._ledger is not ledger:
                self._settle_for_a_call(
                    "was traced before the optimizer was built. Call `optimizer.build(variables)` "
                    "before that function's first call."
                )

        def settle_in_a_newer_trace() -> None:  # For steps that the caller itself takes.
            if self._ledger is not ledger and (newer := self.ledger_for_reading()):
                newer.settle_in_graph()

        before_each_call(serve_an_older_trace, settle_in_a_newer_trace)
        self.is_read_by_dataset = self.is_read_by_dataset or in_dataset()
        if ledger is not None:
            self._of_traces[outermost_graph()] = ledger
            forbid_export()
        return ledger

    def _before_access(self) -> None:
        if tf.executing_eagerly():
            self.settle()
            return
        if ledger := self.ledger_for_reading():
            before_each_call(
                lambda: self._settle_for_a_call(
                    "uses it outside its Embedding layer, as tied weights and "
                    "`embeddings_regularizer` do. Use the layer's lookup, and `lookup_l2`."
                )
            )
            ledger.settle_in_graph()  # For steps that the same call has taken.

    def _settle_for_a_call(self, cause: str) -> None:
        if self._ledger is None or not self._ledger.is_behind():
            return
        if self._sweeps_in_a_row < _SWEEPS_BEFORE_WARNING:
            self._sweeps_in_a_row = self._sweeps_in_a_row + 1 if self._ledger.owes == 1 else 0
            if self._sweeps_in_a_row == _SWEEPS_BEFORE_WARNING:
                message = f"Exact mode sweeps '{self._name}' on every step, because a function "
                warnings.warn(message + cause, stacklevel=2)
        self.settle()
