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
    is_typed = hasattr(value, "dtype") or any(
        isinstance(first, bool | np.bool_) for first in tf.nest.flatten(value)[:1]
    )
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
