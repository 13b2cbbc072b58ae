"""Reads rows of a table, whole or sharded: never a copy of all of it, and never a stale row."""

import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import is_sharded, parts
from tf_sparse_optim._host.distribute.workers import rows_in_all, split_of
from tf_sparse_optim._host.export import portable_format, refuse_portable
from tf_sparse_optim._host.gathering import is_recorded
from tf_sparse_optim._host.keras_api import Variable, current, raw, substitute
from tf_sparse_optim._host.patches.access import unannounced
from tf_sparse_optim._host.patches.fit import models_in_training
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.array import Array
from tf_sparse_optim._table.codec import codec_of, decoded
from tf_sparse_optim._table.faults import BAD
from tf_sparse_optim._table.routing import sums_from_owners
from tf_sparse_optim._table.split import checked_by_all, workers_checking
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._bags import Bags
from tf_sparse_optim.ops._checks import checked_ids
from tf_sparse_optim.ops._rows import Rows, across_row


def expect_lookups(variable: Variable) -> None:
    for part in parts(variable):
        Table.expect_lookups(part)


def plain_table(variable: Variable) -> Table | None:
    """None if it is sharded, if `stateless_call` has another, or if Keras 3 has yet to fill it."""
    if is_sharded(variable) or substitute(variable) is not None or raw(variable) is None:
        return None
    Table.expect_lookups(variable)
    return Table.of(variable)


def checked(variable: Variable, ids: tf.Tensor, name: str) -> tf.Tensor:
    """A vector of ids as int64. One that is no row is an error, which under XLA comes later."""
    rows = rows_in_all(variable)
    if workers := workers_checking(variable):
        return tf.cast(checked_by_all(workers, [(name, ids, rows)])[0], tf.int64)
    if portable_format():  # They drop assertions, and ONNX would count a negative id from the end.
        if codec_of(variable) and portable_format() == "ONNX":
            refuse_portable(f"the quantized rows of `{name}`")
        ids = tf.cast(ids, tf.int64)
        return tf.where(ids < 0, tf.constant(rows, tf.int64), ids)
    if not in_xla():
        return checked_ids(ids, rows, name)
    ids = tf.cast(ids, tf.int64)
    is_bad = (ids < 0) | (ids >= rows)
    if substitute(variable) is None and raw(variable) is not None:
        Table.of(parts(variable)[0]).faults.note(parts(variable)[0], ids, is_bad, name)
    return tf.where(is_bad, tf.constant(BAD, tf.int64), ids)


def marked(rows: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Under XLA, with zeros for padding and NaN for bad ids.

    In a step of `fit`, which is about to raise, NaN would ruin what a stock optimizer trains.
    """
    if not (in_xla() and rows.dtype.is_floating):
        return rows
    if is_recorded() and models_in_training():
        return Rows(ids).zero_others(rows)
    is_bad = across_row(tf.equal(ids, BAD), rows.shape.rank)
    return tf.where(is_bad, tf.constant(float("nan"), rows.dtype), Rows(ids).zero_others(rows))


def look_up(variable: Variable, ids: tf.Tensor) -> tf.Tensor:
    """The rows for a vector of checked ids, with their gradient."""
    if split_of(variable):
        [rows] = sums_from_owners(
            [(variable, Bags(ids))], lambda asked: [own_rows(variable, asked[0][1].ids)]
        )
        return tf.cast(rows, raw(variable).dtype)
    return own_rows(variable, ids)


def own_rows(variable: Variable, ids: tf.Tensor) -> tf.Tensor:
    """The same, from what this worker holds."""
    if (table := plain_table(variable)) is not None:
        return decoded(variable, table.look_up(ids))
    if not is_sharded(variable):
        source = variable if raw(variable) is None else current(variable)
        return decoded(variable, tf.gather(source, ids))
    expect_lookups(variable)
    for part, rows in Array(variable).rows_in_each(ids):
        Table.of(part).catch_up(rows)
    with unannounced():
        return decoded(variable, tf.nn.embedding_lookup(raw(variable), ids))
