"""A map in front of its table: what a layer does with it in a step."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.lock import closed, locked
from tf_sparse_optim._host.distribute.variables import (
    gather_over_replicas,
    local,
    on_server,
    replicas,
)
from tf_sparse_optim._host.distribute.workers import split_of
from tf_sparse_optim._host.export import exporting
from tf_sparse_optim._host.gathering import is_recorded
from tf_sparse_optim._host.keras_api import Variable, path_of, raw, substitute
from tf_sparse_optim._host.patches.calls import before_each_call, uninterrupted
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tapes import is_recorded_when_run, unrecorded
from tf_sparse_optim._host.tracing import in_function, in_xla
from tf_sparse_optim._table.array import Array, chosen
from tf_sparse_optim._table.faults import all_ids_fit
from tf_sparse_optim._table.keyed.admission import Admission, Call, begun
from tf_sparse_optim._table.keyed.design import EVICTIONS, Design, stamp_of, use_of, uses_of
from tf_sparse_optim._table.keyed.fresh import FreshRows
from tf_sparse_optim._table.keyed.store import Store
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._rows import writable

_FULL = (
    "is full, and with `evict=None` new keys now share its fallback row. Raise `capacity`, or set "
    "`evict` or `ttl`."
)
_ON_A_GPU = (
    "has its key map on a GPU, where each write to an integer array copies all of it. Mirror the "
    "table over CPUs, or use parameter servers."
)


def no_restore_between(
    maps: Sequence["KeyMap"], requests: Sequence[Any]
) -> contextlib.AbstractContextManager[None]:
    """Around finding keys and reading their rows, which a restore could give to others.

    `requests` are the tensors that the lookup waits for.
    """
    tables = [each.table.parts[0] for each in maps]
    is_alone = (
        not maps or is_recorded() or in_xla() or exporting() or in_session() or replicas() > 1
    )
    if is_alone or any(raw(t) is None or on_server(t) or substitute(t) is not None for t in tables):
        return contextlib.nullcontext()
    for each in maps:
        each._claim_table()
    # TensorFlow runs such an op after the earlier lookups of its graph.
    turns = [
        tf.raw_ops.VarIsInitializedOp(resource=local(t).handle) for t in tables if in_function()
    ]
    return closed([Table.of(table).gate or 0 for table in tables], [*turns, *requests])


class KeyMap:
    """A step begins with a lookup that a tape records, and ends when an optimizer has written the
    table. No row that such a lookup has read changes hands in between.
    """

    def __init__(
        self, design: Design, table: Variable, arrays: Mapping[str, Variable], fresh: FreshRows
    ) -> None:
        self.design, self.table, self.store = design, Array(table), Store(design, arrays)
        self._fresh, self._unsaid = fresh, {_FULL, _ON_A_GPU}
        if raw(table) is not None:  # Keras 3 may fill it some time after creating it.
            self._claim_table()

    def _claim_table(self) -> None:
        for part in self.table.parts:
            Table.of(part).hand_out_rows(self._end_step if part is self._first else None)

    @property
    def _first(self) -> Variable:
        return self.table.parts[0]

    @property
    def _is_mirrored(self) -> bool:
        return replicas() > 1 and split_of(self._first) is None

    def _of_all_replicas(self, keys: tf.Tensor) -> tf.Tensor:
        return gather_over_replicas([keys])[0] if self._is_mirrored else keys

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

    def read(self, keys: tf.Tensor) -> tf.Tensor:
        """The same, for a lookup that admits no key and may yet get a gradient."""
        if is_recorded():
            self._before_changing()
            self._hold(self._of_all_replicas(keys))
        elif not (tf.executing_eagerly() or replicas() > 1 or on_server(self._first)):
            self._claim_table()
            if tf.is_tensor(is_taped := is_recorded_when_run()):
                tf.cond(is_taped, lambda: self._hold(keys), lambda: None)
        return self.find(keys)

    def _hold(self, keys: tf.Tensor) -> None:
        store = self.store
        with unrecorded(), locked(self._first, [keys]), uninterrupted():
            rows, now = self.find(keys), begun(store.counters(), True)
            rows = rows if in_xla() else tf.gather(rows, chosen(rows > 0))
            held, use = tf.unstack(store.records.read(rows), 2, axis=1)
            use = use_of(tf.maximum(stamp_of(use), now.floor), uses_of(use))
            store.records.write(rows, tf.stack([held, use * tf.sign(rows)], 1))
            store.set_counters(now)

    def _end_step(self, has_ended: tf.Tensor | bool) -> None:
        with locked(self._first):
            now = self.store.counters()
            is_held = now.is_held * (1 - tf.cast(has_ended, tf.int64))
            self.store.set_counters(now._replace(is_held=is_held))

    def _before_changing(self) -> None:
        self._claim_table()
        for array in self.store.arrays:
            for part in array.parts:
                Table.of(part).before_raw_write()

    def admit(self, keys: tf.Tensor, others: Sequence[tuple[tf.Tensor, int]]) -> tf.Tensor:
        """The same, in a training call. Every replica admits the keys of all.

        None is admitted if the step is to fail on a bad id. `others` are as in `all_ids_fit`.
        """
        is_taped, count = is_recorded_when_run(), tf.size(keys)
        self._before_changing()
        with unrecorded():
            admitted = keys[: count * tf.cast(all_ids_fit(others), tf.int32)]
            rows = self._admit(self._of_all_replicas(admitted), is_taped)
        if self._is_mirrored:
            return self.find(keys)
        return tf.ensure_shape(tf.pad(rows, [[0, count - tf.size(rows)]]), keys.shape)

    def _admit(self, keys: tf.Tensor, is_taped: tf.Tensor | bool) -> tf.Tensor:
        store, (ops, arguments) = self.store, self._native()
        if "GPU" in local(store.records.parts[0]).device:
            self.warn(_ON_A_GPU)
        with locked(self._first, [keys]), uninterrupted():
            if ops:
                *lists, buckets, blocks, refused = ops.tso_admit_keys(
                    keys=keys, is_recorded=is_taped, **arguments
                )
                for vector in (*lists, buckets, blocks):
                    vector.set_shape([None])
                done = Admission(*lists, refused)  # type: ignore[call-arg]
                written = {store.records: done.rows, store.buckets: buckets, store.waiting: blocks}
                for array, ids in {**written, store.arrays[-1]: None}.items():
                    writable(local(array.variable), ids)  # Only the op can tell which it writes.
            else:
                now = begun(store.counters(), is_taped)
                done = (call := Call(store, now, self.design.expiry(now), False)).run(keys)
                store.set_counters(call.now)
            values = self._fresh(store.counters().seed, done.new_keys, working_dtype(self._first))
            self.renew(done.new_rows, values)
        if self.design.evict is None:
            self._warn_if_full(done.refused)
        done.rows.set_shape(keys.shape)
        return done.rows

    def renew(self, rows: tf.Tensor, values: tf.Tensor) -> None:
        for part, some, own in self.table.shares(rows, values):
            with tf.device("" if tf.distribute.has_strategy() else local(part).device):
                Table.of(part).renew(some, own)

    def warn(self, cause: str) -> None:
        if cause in self._unsaid:
            self._unsaid.discard(cause)
            warnings.warn(f"'{path_of(self.table.variable)}' {cause}", stacklevel=2)

    def _warn_if_full(self, refused: tf.Tensor) -> None:
        def warn() -> None:
            tf.numpy_function(functools.partial(self.warn, _FULL), [], [])

        def look() -> None:
            if _FULL in self._unsaid:
                now = self.store.counters()
                if now.used - now.freed >= self.design.capacity:
                    self.warn(_FULL)

        if tf.executing_eagerly():
            if refused:
                self.warn(_FULL)
        elif on_server(self._first):  # A worker cannot run the chief's Python.
            before_each_call(look)
        else:
            tf.cond(tf.reshape(refused, []) > 0, warn, lambda: None)
