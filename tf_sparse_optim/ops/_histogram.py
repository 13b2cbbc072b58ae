"""A histogram with bins of equal width."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.memory import require_memory
from tf_sparse_optim.ops._checks import dense, require


def _split(value: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Two float64 whose sum is exact, as one is not for a large integer."""
    if not any(map(tf.is_tensor, tf.nest.flatten(value))) and np.asarray(value).dtype.kind in "iu":
        value = tf.constant(np.asarray(value))
    if not tf.is_tensor(value) or value.dtype not in (tf.int64, tf.uint64):
        value = tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)
        return value, tf.constant(0, tf.float64)
    is_large = tf.cast(tf.abs(tf.cast(value, tf.float64)) > 2**52, value.dtype)
    rest = tf.bitwise.bitwise_and(value, tf.constant(2047, value.dtype)) * is_large
    return tf.cast(tf.bitwise.bitwise_xor(value, rest), tf.float64), tf.cast(rest, tf.float64)


def histogram(values: Any, value_range: Any, nbins: int = 100, *, weights: Any = None) -> tf.Tensor:
    """Counts values, or sums their weights, in bins of equal width.

    A value goes to bin `floor(nbins * (value - low) / (high - low))`. Values outside the range go
    to the first or last bin, as in `tf.histogram_fixed_width`, which has no weights.

    Args:
        values: Real numbers of any shape.
        value_range: `(low, high)`, finite, with `low < high`.
        nbins: The number of bins.
        weights: A weight for each value, or a shape that broadcasts to the values'.

    Returns:
        `nbins` totals: int64 for counts and integer weights, otherwise of the weights' dtype.
        Float weights are summed in float64, and have a gradient.

    Raises:
        tf.errors.InvalidArgumentError: If a value is NaN or the range is bad. XLA cannot raise:
            there NaNs are left out, and a bad range gives zeros.

    >>> print(tso.ops.histogram([0.5, 2.5, 2.7, 9.0], (0, 4), 4).numpy())
    [1 0 2 1]
    >>> print(tso.ops.histogram([0.5, 2.5, 2.7], (0, 4), 4, weights=[1.0, 0.5, 0.25]).numpy())
    [1.   0.   0.75 0.  ]
    """
    nbins = arguments.integer("nbins", nbins, at_least=1)
    require_memory(f"A histogram of {nbins:,} bins", 16 * nbins, "Lower `nbins`")
    if not isinstance(value_range, tuple | list):
        value_range = tf.unstack(tf.reshape(value_range, [-1]))
    if len(value_range) != 2:
        raise ValueError(f"`value_range` must be (low, high), got {len(value_range)} numbers.")
    (low, low_rest), (high, high_rest) = map(_split, value_range)
    values, rest = _split(dense("values", values))
    offsets, span = (values - low) + (rest - low_rest), (high - low) + (high_rest - low_rest)

    weights = tf.convert_to_tensor(1 if weights is None else dense("weights", weights))
    dtype = weights.dtype if weights.dtype.is_floating else tf.int64
    weights = tf.cast(weights, tf.float64 if dtype.is_floating else tf.int64)
    weights = tf.broadcast_to(weights, tf.shape(values))

    ordered = (span > 0) & tf.math.is_finite(span)
    known = ~tf.math.is_nan(values)
    checks = [
        require(ordered, "`value_range` must be finite, with low < high, got", [low, high]),
        require(known, "`values` must not hold NaN."),
    ]
    with tf.control_dependencies(checks):
        bins = tf.clip_by_value(nbins * offsets / span, 0, nbins - 1)
        bins = tf.cast(tf.where(known & ordered, bins, nbins), tf.int64)
        totals = tf.tensor_scatter_nd_add(
            tf.zeros([nbins + 1], weights.dtype),
            tf.reshape(bins, [-1, 1]),
            tf.reshape(weights, [-1]),
        )
    return tf.cast(totals[:nbins], dtype)
