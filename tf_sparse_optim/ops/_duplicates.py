"""Sums the rows of repeated ids."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras_api import Variable
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.ops._checks import valid_ids
from tf_sparse_optim.ops._rows import Rows


def first_occurrences(ids: tf.Tensor) -> tf.Tensor:
    """For each of a vector of ids, the position at which it first occurs. No shape is dynamic."""
    count = tf.size(ids)
    if in_xla():
        # There `tf.unique` is a loop over the ids.
        order = tf.argsort(ids, direction="DESCENDING", stable=True)
        ordered = tf.gather(ids, order)
        starts = tf.cast(tf.not_equal(ordered, tf.roll(ordered, 1, axis=0)), tf.int32)
        group = tf.math.unsorted_segment_sum(tf.cumsum(starts) - starts[:1], order, count)
    else:
        group = tf.unique(ids).idx
    return tf.gather(tf.math.unsorted_segment_min(tf.range(count), group, count), group)


def distinct(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The ids as `sum_duplicates` returns them, and the position among those of each given id."""
    if not in_xla():
        return tuple(tf.unique(ids))
    first = first_occurrences(ids)
    return tf.where(tf.equal(first, tf.range(tf.size(ids))), ids, -tf.ones_like(ids)), first


def rows_of(ids: tf.Tensor | None, variable: Variable) -> Rows:
    """The rows that ids of any shape name. None names all."""
    if ids is None:
        return Rows()
    return Rows(distinct(valid_ids(tf.reshape(ids, [-1]), variable.shape[0]))[0])


def sum_duplicates(ids: Any, values: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct ids, in order of first occurrence, and the sum of each one's values.

    Under XLA, where shapes must be static, both results keep the length of the input: a sum stands
    at its id's first occurrence, and the other places hold the id -1 and zeros. Scatters drop such
    rows there.

    Args:
        ids: int32 or int64, of any rank.
        values: One value or row for each id: the shape of `ids`, then the shape of a row.

    >>> ids, sums = tso.ops.sum_duplicates([7, 2, 7], [[1.0], [2.0], [4.0]])
    >>> ids.numpy().tolist(), sums.numpy().tolist()
    ([7, 2], [[5.0], [2.0]])
    """
    ids, values = tf.convert_to_tensor(ids, dtype_hint=_id_hint(ids)), tf.convert_to_tensor(values)
    if ids.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"`ids` must be int32 or int64, got {ids.dtype.name}.")
    rank = 1 if ids.shape.rank is None else ids.shape.rank
    if not values.shape[:rank].is_compatible_with(ids.shape):
        raise ValueError(
            f"The shape of `values` must start with that of `ids`, {ids.shape}, got {values.shape}."
        )
    if ids.shape.rank != 1:
        row = values.shape[rank:] if ids.shape.rank is not None else tf.TensorShape(None)
        shape = tf.concat([[tf.size(ids)], tf.shape(values)[tf.rank(ids) :]], axis=0)
        ids, values = tf.reshape(ids, [-1]), tf.reshape(values, shape)
        values.set_shape(ids.shape.concatenate(row))
    ids, positions = distinct(ids)
    return ids, sums_at(values, positions, tf.size(ids))


def sums_at(values: tf.Tensor, positions: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    # Added one at a time, ones would stop counting at 256 in bfloat16.
    wide = tf.cast(values, tf.float32) if values.dtype in (tf.float16, tf.bfloat16) else values
    # `tensor_scatter_nd_add` into zeros is a fifth to two thirds slower on a big batch.
    return tf.cast(tf.math.unsorted_segment_sum(wide, positions, count), values.dtype)


def _id_hint(ids: Any) -> tf.DType | None:
    """An empty list would be taken for floats."""
    return tf.int32 if isinstance(ids, list | tuple) and not ids else None
