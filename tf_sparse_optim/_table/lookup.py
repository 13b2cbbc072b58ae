"""Reads rows of a table: never a copy of all of it, and never a stale row."""

import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import is_sharded, parts
from tf_sparse_optim._host.distribute.variables import local, replicas
from tf_sparse_optim._host.keras_api import Variable, raw, substitute
from tf_sparse_optim._host.patches.access import unannounced
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._rows import end_sparse_access


def look_up(variable: Variable, ids: tf.Tensor) -> tf.Tensor:
    """Catches up a vector of ids in place, which leaves the optimizer's step nothing to make up."""
    if (given := substitute(variable)) is not None:
        return tf.gather(given, ids)
    if raw(variable) is None:  # Keras 3 has yet to fill it, and only infers shapes.
        return tf.gather(variable, ids)
    start, caught_up = 0, None
    for part in parts(variable):
        Table.expect_lookups(part)
        ledger = Table.of(part).ledger_for_reading()
        if ledger and replicas() > 1:
            # Replicas look up different rows, and must not write them, or their tables would part
            # by rounding. A new trace may be for another optimizer, so it starts without debts.
            if not tf.executing_eagerly():
                ledger.settle()
            caught_up = tf.stop_gradient(ledger.peek(ids))
        elif ledger and is_sharded(variable):
            ledger.catch_up(ids[(ids >= start) & (ids < start + part.shape[0])] - start)
        elif ledger:
            if (rows := ledger.look_up(ids)) is not None:
                return rows
            ledger.catch_up(ids)
        start += part.shape[0]
    with unannounced():
        if is_shared := not is_sharded(variable) and Table.of(variable).is_read_whole:
            end_sparse_access(local(variable))
        rows = tf.nn.embedding_lookup(
            tf.identity(raw(variable)) if is_shared else raw(variable), ids
        )
    return rows if caught_up is None else rows - tf.stop_gradient(rows) + caught_up
