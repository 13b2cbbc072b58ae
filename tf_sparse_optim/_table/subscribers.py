"""What is owed to one variable's rows, and by whom.

Exact mode's `Ledger` leaves idle rows behind, so it catches them up before any access. A `Follower`
keeps state that depends on the rows, so it is told before any write. The `Journal` notes each write
for the checkpoints. None knows of another.

A trace serves the subscribers that it found. Before each call, those that came later are settled.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Container

import tensorflow as tf

from tf_sparse_optim._host.distribute.lock import locked
from tf_sparse_optim._host.distribute.variables import (
    copies,
    local,
    on_each_replica,
    on_server,
)
from tf_sparse_optim._host.export import exporting, forbid_export
from tf_sparse_optim._host.keras_api import Variable, path_of, raw
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._host.patches.calls import before_each_call, uninterrupted
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim._host.tracing import outermost_graph
from tf_sparse_optim._table.companions import Companions
from tf_sparse_optim._table.follower import Follower
from tf_sparse_optim._table.journal import Journal
from tf_sparse_optim._table.ledger import Ledger
from tf_sparse_optim.ops._rows import Rows, end_sparse_access

_SWEEPS_BEFORE_WARNING = 4
_OLDER_TRACE = (
    "was traced before the optimizer was built. Call `optimizer.build(variables)` before that "
    "function's first call."
)


class Subscribers:
    """Those of one table.

    Attributes:
        ledger: The one that may leave rows behind now.
        is_read_by_dataset: Whether `tf.data` has traced a read. It runs no Python before a call.
    """

    def __init__(self, variable: Variable) -> None:
        self.name, self.companions, self.is_read_by_dataset = path_of(variable), Companions(), False
        self.ledger: Ledger | None = None
        self.has_begun: weakref.WeakKeyDictionary[Follower, bool] = weakref.WeakKeyDictionary()
        self.of_traces: weakref.WeakKeyDictionary[tf.Graph, Ledger] = weakref.WeakKeyDictionary()
        self._variable = weakref.ref(raw(variable))
        self._changes = self._sweeps_in_a_row = 0
        self._is_retired = False

    @property
    def variable(self) -> tf.Variable:
        return self._variable()

    @property
    def followers(self) -> list[Follower]:
        """Those whose first step has begun. Until then they have nothing to follow from."""
        return [f for f, has_begun in self.has_begun.items() if has_begun] if self.has_begun else []

    def add_follower(self, follower: Follower, begins: bool) -> None:
        self.attach(None)
        self.has_begun[follower] = begins
        self._changes += 1

    def journal(self) -> Journal:
        """From the first call on, all writes are noted."""
        if self.companions.journal is None:
            self._changes += 1
        return self.companions.journal or self.companions.start_journal(self.variable)

    def retire(self) -> None:
        self._is_retired = True
        self._changes += 1

    def attach(self, ledger: Ledger | None) -> None:
        if ledger is not self.ledger:
            self.settle()
            self.ledger = ledger
            self._changes += 1

    # Before an access.

    def settle(self) -> None:
        """Catches up every row on every replica, now."""
        if self.ledger is not None:
            self.ledger.settle()

    def ledger_for_reading(self) -> Ledger | None:
        """The ledger with which the code being run or traced must catch up the rows it reads."""
        ledger = self.ledger
        if tf.executing_eagerly():
            return ledger if ledger is not None and ledger.is_behind() else None
        if exporting():
            self.settle()
            return None
        self.serve_later_ones(writes=False)
        self.is_read_by_dataset = self.is_read_by_dataset or stack.called_from(stack.DATASET)
        if ledger is not None:
            self.of_traces[outermost_graph()] = ledger
            forbid_export()
        return ledger

    def catch_up(self, rows: Rows) -> None:
        """In place, on this replica."""
        if ledger := self.ledger_for_reading():
            # Replicas that caught up different rows would part by rounding.
            if rows.ids is not None and len(copies(self.variable)) == 1:
                ledger.catch_up(rows.ids)
            elif tf.executing_eagerly():
                ledger.settle()
            else:
                ledger.settle_in_graph()

    def catch_up_everywhere(self, rows: Rows) -> None:
        """Between steps, eagerly or in a trace."""
        if rows.is_all and tf.executing_eagerly():
            self.settle()
        elif self.ledger is not None:
            on_each_replica(self.variable, functools.partial(self.ledger.catch_up, rows.ids))

    def before_write(self, rows: Callable[[], Rows], writer: Follower | None = None) -> None:
        """All followers but `writer` are told. `rows` is called only if someone needs them."""
        followers = [follower for follower in self.followers if follower is not writer]
        written = rows() if followers or self.ledger is not None else Rows()
        if self.ledger is not None:
            self.catch_up(written)
        self.serve_later_ones(writes=True)
        for follower in followers:
            follower.before_write(self.variable, written)

    def before_ledger_step(self, ledger: Ledger) -> None:
        def owe() -> None:
            self.attach(ledger)
            ledger.owes += 1

        self.attach(ledger)
        self.serve_later_ones(writes=True)
        before_each_call(owe)
        if (graph := outermost_graph()) is not None:
            self.of_traces[graph] = ledger

    def between_steps(self, work: Callable[[Variable, Rows], None], rows: Rows) -> None:
        """Runs a method of a follower on caught-up rows, on every replica."""
        variable = self.variable

        def visit() -> None:
            if rows.is_all:
                end_sparse_access(local(variable))
            with locked(variable) if on_server(variable) else contextlib.nullcontext():
                work(variable, rows)

        self.catch_up_everywhere(rows)
        with uninterrupted():
            on_each_replica(variable, visit)

    # Subscribers that are newer than a trace.

    def serve_later_ones(self, writes: bool, moves_rows: bool = True) -> None:
        """A write that does not `moves_rows` gives them a new start, followers' slots included."""
        if tf.executing_eagerly() or in_session():
            return
        known, ledger, journal = self._changes, self.ledger, self.companions.journal
        followers, was_retired = weakref.WeakSet(self.followers), self._is_retired

        def before_call() -> None:
            if self._changes == known:
                return
            if self._is_retired and not was_retired:
                raise RuntimeError(
                    f"This function was traced before '{self.name}' was quantized, and would use "
                    "the old rows. Make a new `tf.function`, or quantize the whole model."
                )
            if self.ledger is not ledger:
                self.settle_for_a_call(_OLDER_TRACE)
            if (writes or ledger) and self.companions.journal is not journal:
                self.journal().lose_track()
            if writes and moves_rows:
                self._tell_of_older_trace(followers)

        def in_caller() -> None:  # For steps that the caller itself takes.
            if self.ledger is not ledger and (newer := self.ledger_for_reading()):
                newer.settle_in_graph()

        before_each_call(before_call, in_caller, key=(self, known, writes, moves_rows))

    def before_unheard_trace(self) -> None:
        """A function that knows of no subscriber is about to write."""
        if self.companions.journal is not None:
            self.journal().lose_track()
        self._tell_of_older_trace(())

    def _tell_of_older_trace(self, served: Container[Follower]) -> None:
        for follower in self.followers:
            if follower not in served and follower.is_listening(self.variable):
                self._warn("An average or a wrapper", _OLDER_TRACE)
                self.between_steps(follower.before_write, Rows())

    def settle_for_a_call(self, cause: str) -> None:
        if self.ledger is None or not self.ledger.is_behind():
            return
        if self._sweeps_in_a_row < _SWEEPS_BEFORE_WARNING:
            self._sweeps_in_a_row = self._sweeps_in_a_row + 1 if self.ledger.owes == 1 else 0
            if self._sweeps_in_a_row == _SWEEPS_BEFORE_WARNING:
                self._warn("Exact mode", cause)
        self.settle()

    def _warn(self, who: str, cause: str) -> None:
        message = f"{who} sweeps '{self.name}' on every step, because a function {cause}"
        warnings.warn(message, stacklevel=3)
