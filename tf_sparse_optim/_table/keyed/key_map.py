"""A map in front of its table: what a layer does with it in a step."""

import functools
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.lock import locked
from tf_sparse_optim._host.distribute.variables import (
    local,
    on_server,
    replicas,
)
from tf_sparse_optim._host.gathering import is_recorded
from tf_sparse_optim._host.keras_api import Variable, path_of, substitute
from tf_sparse_optim._host.patches.calls import before_each_call, uninterrupted
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tapes import is_first_on_tape, unrecorded
from tf_sparse_optim._table.keyed.admission import Admission, Call, begun
from tf_sparse_optim._table.keyed.array import Array
from tf_sparse_optim._table.keyed.design import EVICTIONS, Design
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
            self.renew(done.new_rows, values)
        if self.design.evict is None:
            self._warn_if(done.refused, _FULL)
        if will_train and not self._has_our_rule():
            self._warn_if(done.reused, _STOCK)
        done.rows.set_shape(keys.shape)
        return done.rows

    def renew(self, rows: tf.Tensor, values: tf.Tensor) -> None:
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
