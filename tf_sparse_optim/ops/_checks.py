"""Checks of tensors' values, for eager code and graphs alike."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.tracing import in_xla


def require(holds: tf.Tensor, message: Any, culprits: Any = None) -> Any:
    """An op that fails unless all of `holds` is true. Whatever writes must depend on it.

    The error is `message`, then the first few of `culprits` for which the condition is false.
    XLA cannot raise, so there the op does nothing.
    """
    if in_xla():
        return tf.no_op()
    passed = tf.reduce_all(holds)
    if tf.executing_eagerly() and passed:
        return None
    data = [message]
    if culprits is not None:
        data.append(tf.gather_nd(culprits, tf.where(~holds)) if holds.shape.rank else culprits)
    return tf.raw_ops.Assert(condition=passed, data=data, summarize=5)


def exactly(value: Any) -> tf.Tensor:
    """A tensor of an array's own dtype, which a hint would override. Python integers get int64."""
    leaves = tf.nest.flatten(value)
    if not hasattr(value, "dtype") and not any(map(tf.is_tensor, leaves)):
        has_arrays = any(hasattr(leaf, "__array__") for leaf in leaves)  # A DataFrame, or NumPy's.
        value = np.asarray(value) if has_arrays else value
    is_typed = hasattr(value, "dtype") or any(isinstance(first, bool) for first in leaves[:1])
    return tf.convert_to_tensor(value, dtype_hint=None if is_typed else tf.int64)


def dense(name: str, value: Any) -> Any:
    """`value`, unless it is of a kind that TensorFlow would refuse in unclear words."""
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"`{name}` must be dense, got a {type(value).__name__}. Pass its values.")
    return value


def integers(name: str, value: Any) -> tf.Tensor:
    """`value` as int64. Floats are refused, since rounding has already merged large ones."""
    tensor = exactly(dense(name, value))
    if not tensor.dtype.is_integer and tensor.shape.num_elements() != 0:
        raise TypeError(f"`{name}` must be integers, got {tensor.dtype.name}.")
    return tf.cast(tensor, tf.int64)


def check_ids(ids: tf.Tensor, rows: int, name: str) -> Any:
    """An op that fails unless all ids are rows of the variable. XLA drops it."""
    if in_xla():
        return tf.no_op()
    ids, flip = tf.cast(ids, tf.int64), tf.bitwise.invert
    low, high = flip(tf.reduce_max(flip(ids))), tf.reduce_max(ids)  # A GPU has no int64 minimum.
    data = [f"Ids of `{name}` must be in [0, {rows}), got", tf.where(low < 0, low, high)]
    return tf.raw_ops.Assert(condition=(low >= 0) & (high < rows), data=data)


def checked_ids(ids: tf.Tensor, rows: int, name: str) -> tf.Tensor:
    """`valid_ids`, which outside XLA exist only if all are rows of the variable."""
    with tf.control_dependencies([check_ids(ids, rows, name)]):
        return valid_ids(tf.identity(ids), rows)


def valid_ids(ids: tf.Tensor, rows: int) -> tf.Tensor:
    """int64 ids. Under XLA, where nothing can raise, those out of range become padding."""
    ids = tf.cast(ids, tf.int64)
    return tf.where((ids >= 0) & (ids < rows), ids, -tf.ones_like(ids)) if in_xla() else ids
