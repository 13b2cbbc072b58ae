"""A map in front of its table: what a layer does with it, in a step and between steps."""

import functools
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.distribute.lock import locked
from tf_sparse_optim._host.distribute.variables import (
    local,
    on_each_replica,
    on_server,
    replicas,
)
from tf_sparse_optim._host.gathering import is_recorded
from tf_sparse_optim._host.keras_api import Variable, path_of, raw, substitute
from tf_sparse_optim._host.patches.calls import before_each_call, uninterrupted
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tapes import is_first_on_tape, unrecorded
from tf_sparse_optim._table.keyed.admission import Admission, Call, begun
from tf_sparse_optim._table.keyed.array import Array, chosen
from tf_sparse_optim._table.keyed.design import EVICTIONS, Design, stamp_of, use_of, uses_of
from tf_sparse_optim._table.keyed.fresh import FreshRows
from tf_sparse_optim._table.keyed.store import Store
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._rows import note_write

_FULL = (
    "is full, and with `evict=None` new keys now share its fallback row. Raise `capacity`, or set "
    "`evict` or `ttl`."
)
_ON_A_GPU = (
    "has its key map on a GPU, where each write to an integer array copies all of it. Mirror the "
    "table over CPUs, or use parameter servers."
)
UNTOLD = (
    "is called under a gradient tape without `training=True`, so it admits no key. Pass that; and "
    "give a model's own `call` a `training` argument, without which Keras 3's `fit` does not."
)
_STOCK = (
    "has given a used row to a new key, and a stock optimizer cannot reset that row's slots, so "
    "the key inherits them. Use an optimizer from tso.optimizers."
)


class KeyMap:
    def __init__(
        self, design: Design, table: Variable, arrays: Mapping[str, Variable], fresh: FreshRows
    ) -> None:
        self.design, self.table, self.store = design, Array(table), Store(design, arrays)
        self._fresh, self._unsaid = fresh, {_FULL, _STOCK, _ON_A_GPU, UNTOLD}

    @property
    def _first(self) -> Variable:
        return self.table.parts[0]

    # In a step.

    def _native(self) -> tuple[Any, dict[str, Any]]:
        """The native ops, if they can serve, and their arguments."""
        arrays, design = [array.variable for array in self.store.arrays], self.design
        is_whole = all(len(array.parts) == 1 for array in self.store.arrays)
        if not is_whole or any(substitute(array) is not None for array in arrays):
            return None, {}
        if len({local(array).device for array in arrays}) > 1:
            return None, {}
        return kernels(local(arrays[0])), {
            **{name: local(array).handle for name, array in zip(design.arrays(), arrays)},
            **{
                name: getattr(design, name) or 0 for name in ("min_count", "ttl", "grace", "stride")
            },
            "evict": EVICTIONS.index(design.evict),
            "threads": threads(),
        }

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        """The row of each of a vector of keys, or 0. It changes nothing."""
        ops, arguments = self._native()
        with unrecorded():
            rows = ops.tso_find_keys(keys=keys, **arguments) if ops else self.store.find(keys)
        rows.set_shape(keys.shape)
        return rows

    def admit(self, keys: tf.Tensor) -> tf.Tensor:
        """The same, in a training call. Every replica admits the keys of all."""
        begins_step, will_train = is_first_on_tape(local(self._first)), is_recorded()
        for part in self.table.parts:
            Table.of(part).companions.on_accumulating = weakref.WeakMethod(self._hold)
        with unrecorded():
            if replicas() == 1:
                return self._admit(keys, begins_step, will_train)
            self._admit(tf.distribute.get_replica_context().all_gather(keys, 0), begins_step, True)
        return self.find(keys)

    def _admit(self, keys: tf.Tensor, begins_step: tf.Tensor, will_train: bool) -> tf.Tensor:
        store, (ops, arguments) = self.store, self._native()
        if "GPU" in local(store.records.parts[0]).device:
            self.warn(_ON_A_GPU)
        for array in store.arrays:
            for part in array.parts:
                Table.of(part).serve_later_subscribers(writes=True)
        with locked(self._first, [keys]), uninterrupted():
            if ops:
                *lists, buckets, blocks, reused, refused = ops.tso_admit_keys(
                    keys=keys, begins_step=begins_step, **arguments
                )
                for vector in (*lists, buckets, blocks):
                    vector.set_shape([None])
                done = Admission(*lists, reused, refused)  # type: ignore[call-arg]
                written = {store.records: done.rows, store.buckets: buckets, store.waiting: blocks}
                for array, ids in {**written, store.arrays[-1]: None}.items():
                    note_write(local(array.variable), ids)
            else:
                now = begun(store.counters(), begins_step)
                done = (call := Call(store, now, self.design.expiry(now), False)).run(keys)
                store.set_counters(call.now)
            values = self._fresh(store.counters().seed, done.new_keys, working_dtype(self._first))
            self._renew(done.new_rows, values)
        if self.design.evict is None:
            self._warn_if(done.refused, _FULL)
        if will_train and not self._has_our_rule():
            self._warn_if(done.reused, _STOCK)
        done.rows.set_shape(keys.shape)
        return done.rows

    def _renew(self, rows: tf.Tensor, values: tf.Tensor) -> None:
        for part, some, own in self.table.shares(rows, values):
            Table.of(part).renew(some, own)

    def _hold(self, is_accumulating: tf.Tensor) -> None:
        now = self.store.counters()
        self.store.set_counters(now._replace(is_held=tf.cast(is_accumulating, tf.int64)))

    def _has_our_rule(self) -> bool:
        return Table.of(self._first).companions.has_our_rule

    def warn(self, cause: str) -> None:
        if cause in self._unsaid and not (cause is _STOCK and self._has_our_rule()):
            self._unsaid.discard(cause)
            warnings.warn(f"'{path_of(self.table.variable)}' {cause}", stacklevel=2)

    def _warn_if(self, count: tf.Tensor, cause: str) -> None:
        def warn() -> None:
            tf.numpy_function(functools.partial(self.warn, cause), [], [])

        def look() -> None:
            if cause in self._unsaid:
                now = self.store.counters()
                if now.evicted if cause is _STOCK else now.used - now.freed >= self.design.capacity:
                    self.warn(cause)

        if tf.executing_eagerly():
            if count:
                self.warn(cause)
        elif on_server(self._first):  # A worker cannot run the chief's Python.
            before_each_call(look)
        else:
            tf.cond(tf.reshape(count, []) > 0, warn, lambda: None)

    # Between steps.

    def records(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The rows that have a key, expired or not; their keys; and their uses."""
        rows = tf.range(1, self.store.counters().used + 1)
        keys, use = tf.unstack(self.store.records.read(rows), axis=1)
        return tuple(tf.gather(each, chosen(use > 0)) for each in (rows, keys, use))

    def is_live(self, use: tf.Tensor) -> tf.Tensor:
        return stamp_of(use) > self.design.expiry(self.store.counters())

    def expired(self) -> int:
        """How many rows have expired, and wait for another key."""
        return (
            int(tf.math.count_nonzero(~self.is_live(self.records()[2]))) if self.design.ttl else 0
        )

    def values(self, rows: tf.Tensor) -> tf.Tensor:
        """For sorted rows: caught up, and with the table left as it is."""
        found = []
        for part, some, _ in self.table.shares(rows, rows):
            ledger = Table.of(part).ledger_for_reading()
            found.append(ledger.peek(some.ids) if ledger else some.read(local(part)))
        return tf.concat(found, 0)

    def _require_room(self, keys: tf.Tensor) -> None:
        design, now = self.design, self.store.counters()
        held = self.store.index.locate(keys)[0].numpy()
        wanted, room = (held == 0).sum(), int(design.capacity - now.used + now.freed)
        if design.evict and not (now.is_held or design.grace):
            room = design.capacity - (held > 0).sum()
        elif wanted > room:
            rows, _, use = self.records()
            may_go = stamp_of(use) < begun(now, True).floor - design.grace
            may_go &= True if design.evict else ~self.is_live(use)
            room += len(np.setdiff1d(rows.numpy()[may_go.numpy()], held))
        if wanted > room:
            raise ValueError(
                f"'{path_of(self.table.variable)}' has room for {room} more keys, got {wanted}. "
                "Remove some, or raise its `capacity` with tso.tables.resize."
            )

    def assign(self, keys: tf.Tensor, values: tf.Tensor) -> None:
        """Distinct keys. It admits them as a call would, but no time passes."""
        store = self.store

        def assign() -> None:
            before = store.counters()
            call = Call(store, begun(before, True), self.design.expiry(before), is_forced=True)
            done = call.run(keys)
            use = use_of(before.clock, uses_of(store.records.read(done.rows)[:, 1]))
            store.records.write(done.rows, tf.stack([keys, use], 1))
            kept = ("clock", "floor", "is_held", "lookups")
            store.set_counters(call.now._replace(**{name: getattr(before, name) for name in kept}))
            is_new = np.isin(done.rows, done.new_rows)
            self._renew(done.rows[is_new], values[is_new])
            for part, rows, own in self.table.shares(done.rows[~is_new], values[~is_new]):
                if len(own):
                    Table.of(part).write(rows, own)

        with locked(self._first), uninterrupted():
            self._require_room(keys)
            on_each_replica(self._first, assign)

    def remove(self, keys: tf.Tensor) -> None:
        """Distinct keys. Nothing of them stays in the table or its slots."""
        store = self.store

        def remove() -> None:
            rows, now = store.index.locate(keys)[0], store.counters()
            store.index.erase(keys[rows > 0])
            count = tf.size(rows := rows[rows > 0], tf.int64)
            expired = tf.math.count_nonzero(~self.is_live(store.records.read(rows)[:, 1]))
            store.records.write(rows, tf.zeros([count, 2], tf.int64))
            store.free.write(now.freed + tf.range(count), rows)
            store.set_counters(now._replace(freed=now.freed + count, evicted=now.evicted + expired))
            self._renew(rows, tf.zeros([count, self._first.shape[1]], raw(self._first).dtype))

        with locked(self._first), uninterrupted():
            on_each_replica(self._first, remove)

    def take_over(self, other: "KeyMap") -> tf.Tensor:
        """Fills an empty map from one of another capacity. Returns the old row of each new one.

        With fewer rows, the keys of most worth stay. Those that wait for a row are forgotten.
        """
        now, (rows, keys, use) = other.store.counters(), other.records()
        worth = self.design.worth(use) * tf.cast(other.is_live(use), tf.int64)
        kept = tf.sort(tf.math.top_k(worth, min(len(rows), self.design.capacity)).indices)
        keys, use, count = tf.gather(keys, kept), tf.gather(use, kept), tf.size(kept, tf.int64)
        old_rows = tf.pad(tf.gather(rows, kept), [[1, 0]])  # The fallback comes first.
        values, zero = other.values(old_rows), now.clock * 0

        def fill() -> None:
            self.store.records.write(tf.range(1, count + 1), tf.stack([keys, use], 1))
            self.store.index.insert(keys, tf.range(1, count + 1))
            evicted = now.evicted + len(rows) - count
            self.store.set_counters(
                now._replace(used=count, freed=zero, hand=zero, waiting=zero, evicted=evicted)
            )
            self.table.write(tf.range(count + 1), values)

        on_each_replica(self._first, fill)
        return old_rows
