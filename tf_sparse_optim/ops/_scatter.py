"""In-place writes to some rows of a table, whole or sharded."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.sessions import one_op_in_sessions
from tf_sparse_optim.ops._checks import dense, integers, require
from tf_sparse_optim.ops._duplicates import first_occurrences, sums_at
from tf_sparse_optim.ops._shards import Partition, Shards


def _flatten(shards: Shards, ids: Any, updates: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """A vector of ids, and one row of updates for each."""
    ids = integers("ids", ids)
    if tf.is_tensor(updates) and updates.dtype != shards.dtype:
        raise TypeError(
            f"`updates` must have the table's dtype, {shards.dtype.name}, got {updates.dtype.name}."
        )
    updates = tf.convert_to_tensor(dense("updates", updates), shards.dtype)
    row = tf.constant(shards.row_shape.as_list(), tf.int32)
    flat_shape = tf.concat([[tf.size(ids)], row], 0)
    if updates.shape.rank == 0:
        return tf.reshape(ids, [-1]), tf.fill(flat_shape, updates)
    if ids.shape == updates.shape == [0]:  # An empty list cannot show the shape of its rows.
        return ids, tf.reshape(updates, flat_shape)
    rule = f"`updates` must be a scalar or have the shape of `ids` followed by {shards.row_shape}"
    if not updates.shape.is_compatible_with(ids.shape.concatenate(shards.row_shape)):
        raise ValueError(f"{rule}, got ids {ids.shape} and updates {updates.shape}.")
    fits = tf.reduce_all(tf.equal(tf.shape(updates), tf.concat([tf.shape(ids), row], 0)))
    with tf.control_dependencies([require(fits, f"{rule}, got", tf.shape(updates))]):
        return tf.reshape(ids, [-1]), tf.reshape(updates, flat_shape)


@one_op_in_sessions
def scatter_add(table: Any, ids: Any, updates: Any, *, partition: Partition = "contiguous") -> None:
    """Adds to rows of a table in place: `table[ids[i]] += updates[i]`.

    A repeated id receives all its updates. The cost does not depend on the table's size. Each
    shard is locked while it is written, so concurrent callers lose nothing.

    Args:
        table: A `tf.Variable`, a Keras variable, a `ShardedVariable`, or a list of variables
            that are the shards of one table.
        ids: Integers of any shape.
        updates: A tensor of shape `ids.shape + table.shape[1:]`, or a scalar.
        partition: Where a list of shards keeps each id. `"contiguous"`: the first shard has
            the first rows, and so on. `"modulo"`: row `id // len(table)` of shard
            `id % len(table)`. Or a function from a vector of ids to `(shards, rows)`.

    Raises:
        tf.errors.InvalidArgumentError: If an id has no row. Nothing is written. XLA cannot
            raise, so there such a call only writes nothing.

    >>> even, odd = tf.Variable([0.0, 0.0]), tf.Variable([0.0, 0.0])
    >>> tso.ops.scatter_add([even, odd], [3, 0, 3], [1.0, 2.0, 4.0], partition="modulo")
    >>> print(even.numpy(), odd.numpy())
    [2. 0.] [0. 5.]
    """
    shards = Shards(table, partition)
    ids, updates = _flatten(shards, ids, updates)
    if shards.dtype in (tf.float16, tf.bfloat16):
        updates = sums_at(updates, first_occurrences(ids), tf.size(ids))
    shards.scatter(tf.raw_ops.ResourceScatterNdAdd, ids, updates)


@one_op_in_sessions
def scatter_update(
    table: Any, ids: Any, updates: Any, *, partition: Partition = "contiguous"
) -> None:
    """Overwrites rows of a table in place: `table[ids[i]] = updates[i]`.

    A repeated id keeps its last update, on every device. The rest is as for `scatter_add`.

    Args:
        table: A variable, a `ShardedVariable`, or a list of shards.
        ids: Integers of any shape.
        updates: A tensor of shape `ids.shape + table.shape[1:]`, or a scalar.
        partition: `"contiguous"`, `"modulo"`, or a function from ids to `(shards, rows)`.

    >>> table = tf.Variable([0, 0, 0])
    >>> tso.ops.scatter_update(table, [2, 0, 2], [7, 8, 9])
    >>> print(table.numpy())
    [8 0 9]
    """
    shards = Shards(table, partition)
    ids, updates = _flatten(shards, ids, updates)
    # TensorFlow promises no order of writes, so all the writes to a row carry the same value.
    last = tf.size(ids) - 1 - first_occurrences(ids[::-1])[::-1]
    shards.scatter(tf.raw_ops.ResourceScatterNdUpdate, ids, tf.gather(updates, last))
