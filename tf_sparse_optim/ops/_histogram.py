"""A histogram with bins of equal width."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim.ops._checks import dense, require


def _float64(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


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
    if not isinstance(value_range, tuple | list):
        value_range = tf.unstack(tf.reshape(value_range, [-1]))
    if len(value_range) != 2:
        raise ValueError(f"`value_range` must be (low, high), got {len(value_range)} numbers.")
    low, high = map(_float64, value_range)
    values = _float64(dense("values", values))

    weights = tf.convert_to_tensor(1 if weights is None else dense("weights", weights))
    dtype = weights.dtype if weights.dtype.is_floating else tf.int64
    weights = tf.cast(weights, tf.float64 if dtype.is_floating else tf.int64)
    weights = tf.broadcast_to(weights, tf.shape(values))

    ordered = (low < high) & tf.math.is_finite(high - low)
    known = ~tf.math.is_nan(values)
    checks = [
        require(ordered, "`value_range` must be finite, with low < high, got", [low, high]),
        require(known, "`values` must not hold NaN."),
    ]
    with tf.control_dependencies(checks):
        bins = tf.clip_by_value(nbins * (values - low) / (high - low), 0, nbins - 1)
        bins = tf.cast(tf.where(known & ordered, bins, nbins), tf.int64)
        totals = tf.tensor_scatter_nd_add(
            tf.zeros([nbins + 1], weights.dtype),
            tf.reshape(bins, [-1, 1]),
            tf.reshape(weights, [-1]),
        )
    return tf.cast(totals[:nbins], dtype)
