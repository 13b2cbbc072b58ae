"""One variable's rows, and all that is owed to them.

Two kinds of subscriber put work off, and neither knows of another. Exact mode's `Ledger` leaves
idle rows behind, so it catches them up before any access. A `Follower` keeps state that depends on
the rows, so it is told before any write. Our own accesses go through `Table`, and everyone else's
arrive in `_hear`.

A trace serves the subscribers that it found. Before each call, those that came later are settled.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import (
    copies,
    key_of,
    local,
    on_each_replica,
    on_server,
)
from tf_sparse_optim._host.export import exporting, forbid_export
from tf_sparse_optim._host.gathering import is_recorded
from tf_sparse_optim._host.keras_api import Variable, path_of, raw
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._host.patches.access import listen
from tf_sparse_optim._host.patches.calls import before_each_call, uninterrupted
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim._host.tracing import outermost_graph
from tf_sparse_optim._table.companions import Companions
from tf_sparse_optim._table.follower import Follower
from tf_sparse_optim._table.journal import Journal
from tf_sparse_optim._table.ledger import Ledger
from tf_sparse_optim.ops._duplicates import rows_of
from tf_sparse_optim.ops._rows import Rows, end_sparse_access, note_write

_TABLE, _LOOKED_UP = "tf_sparse_optim_table", "tf_sparse_optim_looked_up"
_SWEEPS_BEFORE_WARNING = 4
_OLDER_TRACE = (
    "was traced before the optimizer was built. Call `optimizer.build(variables)` before that "
    "function's first call."
)
_WHOLE_READ = (
    "uses it outside its Embedding layer, as tied weights and `embeddings_regularizer` do. Use the "
    "layer's lookup, and `lookup_l2`."
)


def _is_for_later() -> bool:
    """Whether this is a trace, other than that in which a checkpoint restores several devices."""
    return not (tf.executing_eagerly() or stack.called_from(stack.CHECKPOINT))


class Table:
    """Any variable that an optimizer trains has one, however small.

    Attributes:
        is_looked_up: Whether lookups come here, and so can see caught-up rows.
        when_looked_up: Called if that becomes true later.
        companions: Its optimizers' slots, and the journal.
        is_read_by_dataset: Whether `tf.data` has traced a read. It runs no Python before a call.
    """

    def __init__(self, variable: Variable) -> None:
        self.name, self.companions = path_of(variable), Companions()
        self.is_looked_up = self.is_read_by_dataset = False
        self.when_looked_up: weakref.WeakMethod[Callable[[Variable], None]] | None = None
        self._traces_that_read_all: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._is_on_a_tape = False
        self._variable = weakref.ref(raw(variable))
        self._followers: weakref.WeakKeyDictionary[Follower, bool] = weakref.WeakKeyDictionary()
        self._ledger: Ledger | None = None
        self._ledgers_of_traces: weakref.WeakKeyDictionary[tf.Graph, Ledger] = (
            weakref.WeakKeyDictionary()
        )
        self._subscriptions = self._sweeps_in_a_row = self._declared_writes = 0

    @staticmethod
    def of(variable: Variable) -> "Table":
        """The same for a Keras variable, the variable in it, and each replica's copy of that."""
        if (table := vars(raw(variable)).get(_TABLE)) is None:
            table = Table(variable)
            for holder in (raw(variable), *copies(variable)):
                vars(holder)[_TABLE] = table
        if _LOOKED_UP in vars(variable) and not table.is_looked_up:
            table.is_looked_up = True
            table._listen()
            if table.when_looked_up and (tell := table.when_looked_up()):
                tell(variable)
        return table

    @staticmethod
    def expect_lookups(variable: Variable) -> None:
        setattr(variable, _LOOKED_UP, True)
        if raw(variable) is not None:  # Keras 3 may fill it some time after creating it.
            Table.of(variable)

    @property
    def variable(self) -> tf.Variable:
        return self._variable()

    @property
    def is_read_whole(self) -> bool:
        """Whether this step may hold the whole buffer, which a read by rows would then copy."""
        graph = outermost_graph()
        return self._is_on_a_tape if graph is None else graph in self._traces_that_read_all

    @property
    def ledger(self) -> Ledger | None:
        return self._ledger

    # Our own accesses.

    def before_write(self, rows: Rows, writer: Follower | None = None) -> None:
        """Call it before an op that writes these rows. All followers but `writer` are told."""
        self._is_on_a_tape = False
        if self._ledger is not None:
            self._catch_up(rows)
        self.serve_later_subscribers(writes=True)
        for follower in self.followers:
            if follower is not writer:
                follower.before_write(self.variable, rows)

    def write(
        self,
        rows: Rows,
        values: tf.Tensor,
        stream: tf.Tensor | None = None,
        writer: Follower | None = None,
    ) -> None:
        self.before_write(rows, writer)
        rows.write(local(self.variable), values, stream)

    def renew(self, rows: Rows, values: tf.Tensor) -> None:
        """Starts rows afresh with these values, in every optimizer. All replicas must do the same.

        Nobody need be told first, as nothing of their past is kept.
        """
        if ledger := self.ledger_for_reading():
            ledger.forgive(rows)
        self.serve_later_subscribers(writes=True)
        self.companions.renew(self.variable, rows, tf.cast(values, self.variable.dtype))
        rows.write(local(self.variable), values)

    @contextlib.contextmanager
    def written_by_others(self, rows: Rows) -> Iterator[None]:
        """For a stock optimizer, which may use raw ops, and methods that overstate their rows."""
        self.before_write(rows)
        note_write(local(self.variable), rows.ids)
        self._declared_writes += 1
        try:
            yield
        finally:
            self._declared_writes -= 1

    def settle(self) -> None:
        """Catches up every row on every replica, now."""
        if self._ledger is not None:
            self._ledger.settle()

    def catch_up_everywhere(self, rows: Rows) -> None:
        """Between steps, eagerly or in a trace."""
        if rows.is_all and tf.executing_eagerly():
            self.settle()
        elif self._ledger is not None:
            on_each_replica(self.variable, functools.partial(self._ledger.catch_up, rows.ids))

    def ledger_for_reading(self) -> Ledger | None:
        """The ledger with which the code being run or traced must catch up the rows it reads."""
        ledger = self._ledger
        if tf.executing_eagerly():
            return ledger if ledger is not None and ledger.is_behind() else None
        if exporting():
            self.settle()
            return None
        self.serve_later_subscribers(writes=False)
        self.is_read_by_dataset = self.is_read_by_dataset or stack.called_from(stack.DATASET)
        if ledger is not None:
            self._ledgers_of_traces[outermost_graph()] = ledger
            forbid_export()
        return ledger

    def _catch_up(self, rows: Rows) -> None:
        if ledger := self.ledger_for_reading():
            # Replicas that caught up different rows would part by rounding.
            if rows.ids is not None and len(copies(self.variable)) == 1:
                ledger.catch_up(rows.ids)
            elif tf.executing_eagerly():
                ledger.settle()
            else:
                ledger.settle_in_graph()

    # Subscribing.

    @property
    def followers(self) -> list[Follower]:
        """Those whose first step has begun. Until then they have nothing to follow from."""
        return (
            [f for f, has_begun in self._followers.items() if has_begun] if self._followers else []
        )

    @property
    def is_followed(self) -> bool:
        return bool(self._followers)

    @property
    def has_subscribers(self) -> bool:
        return self.is_followed or self._ledger is not None

    def follow(self, follower: Follower, slots: Iterable[Variable], begins: bool) -> None:
        """Until the follower is deleted. `slots` are its state for this variable's rows."""
        if not self._followers.get(follower):
            self.attach(None)
            self._followers[follower] = begins
            self._subscriptions += 1
            self._listen()
            for slot in slots if not in_session() else ():
                listen(slot, functools.partial(self._hear_of_slot, weakref.ref(follower)))

    def journal(self) -> Journal:
        """From the first call on, all writes are noted."""
        if self.companions.journal is None:
            self._subscriptions += 1
        return self.companions.journal or self.companions.start_journal(self.variable)

    def attach(self, ledger: Ledger | None) -> None:
        """Makes `ledger` the one that may leave rows behind."""
        if ledger is not self._ledger:
            self.settle()
            self._ledger = ledger
            self._subscriptions += 1

    def attach_new(self, ledger: Ledger, slots: Sequence[Variable]) -> None:
        """Its slots fall behind as the rows do."""
        self.attach(ledger)
        for slot in slots:
            listen(slot, lambda writes, ids: self._hear(False, ids))
        self._ledgers_of_traces.clear()  # A trace that creates variables is made anew.

    def before_ledger_step(self, ledger: Ledger) -> None:
        def owe() -> None:
            self.attach(ledger)
            ledger.owes += 1

        self.attach(ledger)
        self.serve_later_subscribers(writes=True)
        before_each_call(owe)
        if (graph := outermost_graph()) is not None:
            self._ledgers_of_traces[graph] = ledger

    def trace_has_another(self, ledger: Ledger) -> bool:
        """Ledgers can change places only between calls."""
        graph = outermost_graph()
        return graph is not None and self._ledgers_of_traces.get(graph, ledger) is not ledger

    # Everyone else's accesses.

    def _listen(self) -> None:
        if not in_session():
            listen(self.variable, self._hear)

    def _hear(self, writes: bool, ids: tf.Tensor | None) -> None:
        if self._declared_writes and writes:
            return
        is_eager, variable = tf.executing_eagerly(), self.variable
        followers = self.followers if writes and not exporting() else []
        followers = [f for f in followers if _is_for_later() or f.is_listening(variable)]
        needs_rows = followers or self._ledger is not None
        rows = rows_of(ids, variable) if needs_rows else Rows()
        if self.is_looked_up:
            self._catch_up(rows)
        if rows.is_all and self._ledger is not None and not (is_eager or exporting()):
            before_each_call(lambda: self._settle_for_a_call(_WHOLE_READ), key=self)
        if self.is_looked_up and ids is None and not writes:
            self._share_the_buffer()
        if writes:
            self.serve_later_subscribers(writes=True)
        for follower in followers:
            with uninterrupted():
                follower.before_write(variable, rows)

    def _share_the_buffer(self) -> None:
        """Lets a step read all of it, as `keras.ops.take` does, without a copy."""
        if (
            on_server(self.variable)
            or exporting()
            or (tf.executing_eagerly() and not is_recorded())
        ):
            return
        end_sparse_access(local(self.variable))
        if (graph := outermost_graph()) is None:
            self._is_on_a_tape = True
        else:
            self._traces_that_read_all.add(graph)

    def _hear_of_slot(self, of: weakref.ref[Follower], writes: bool, ids: tf.Tensor | None) -> None:
        follower, variable = of(), self.variable
        if follower is None or variable is None or exporting():
            return
        is_listening = _is_for_later() or follower.is_listening(variable)
        if writes and is_listening:
            self._outside_a_step(follower.before_write, Rows())
        elif is_listening and key_of(variable) in follower.shown:
            self.refresh(follower, rows_of(ids, variable))
        if writes and not _is_for_later():
            follower.after_setting(variable)
            self.follow(follower, (), begins=True)

    def refresh(self, follower: Follower, rows: Rows) -> None:
        """Brings rows of a follower's slots up to date, on every replica."""
        self._outside_a_step(follower.catch_up, rows)

    def _outside_a_step(self, work: Callable[[Variable, Rows], None], rows: Rows) -> None:
        self.catch_up_everywhere(rows)
        with uninterrupted():
            on_each_replica(self.variable, functools.partial(work, self.variable, rows))

    # Subscribers that are newer than a trace.

    def serve_later_subscribers(self, writes: bool) -> None:
        if tf.executing_eagerly() or in_session():
            return
        known, ledger, journal = self._subscriptions, self._ledger, self.companions.journal
        followers = weakref.WeakSet(self.followers)

        def before_call() -> None:
            if self._subscriptions == known:
                return
            if self._ledger is not ledger:
                self._settle_for_a_call(_OLDER_TRACE)
            if (writes or ledger) and self.companions.journal is not journal:
                self.journal().lose_track()
            for follower in self.followers if writes else ():
                if follower not in followers and follower.is_listening(self.variable):
                    self._warn("An average or a wrapper", _OLDER_TRACE)
                    self._outside_a_step(follower.before_write, Rows())

        def in_caller() -> None:  # For steps that the caller itself takes.
            if self._ledger is not ledger and (newer := self.ledger_for_reading()):
                newer.settle_in_graph()

        before_each_call(before_call, in_caller, key=(self, known, writes))

    def _settle_for_a_call(self, cause: str) -> None:
        if self._ledger is None or not self._ledger.is_behind():
            return
        if self._sweeps_in_a_row < _SWEEPS_BEFORE_WARNING:
            self._sweeps_in_a_row = self._sweeps_in_a_row + 1 if self._ledger.owes == 1 else 0
            if self._sweeps_in_a_row == _SWEEPS_BEFORE_WARNING:
                self._warn("Exact mode", cause)
        self.settle()

    def _warn(self, who: str, cause: str) -> None:
        message = f"{who} sweeps '{self.name}' on every step, because a function {cause}"
        warnings.warn(message, stacklevel=3)
