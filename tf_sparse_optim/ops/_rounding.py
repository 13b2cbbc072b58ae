"""Stochastic rounding to bfloat16, with the random bits of custom_ops/optimizers/narrow.h.

The bits are a hash of the step and the element's place, so they need no state: a resumed run, each
replica and any number of threads all round alike.
"""

import tensorflow as tf

# The writes of one step. The rule has 0 for the weights, and counts its slots from 1.
AVERAGE_OVERWRITE, SYNCHRONIZATION = 4, 5


def stream_of(step: tf.Tensor, write: int) -> tf.Tensor:
    """The `stream` of `to_bfloat16` for one write of a step."""
    return tf.cast(step, tf.int64) * 8 + write


def _scramble(x: tf.Tensor) -> tf.Tensor:
    """Chris Wellons's "lowbias32" hash."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift))
        x *= tf.constant(factor, tf.uint32)
    return x


def to_bfloat16(values: tf.Tensor, places: tf.Tensor, stream: tf.Tensor) -> tf.Tensor:
    """Rounds float32 values up with a probability equal to the share that is cut off.

    Args:
        values: What to round.
        places: Each value's int64 index in its variable.
        stream: An int64 scalar that differs between steps and between a variable's slots.
    """
    random = _scramble(tf.cast(places, tf.uint32) + _scramble(tf.cast(stream, tf.uint32)))
    bits = tf.bitcast(values, tf.uint32) + tf.bitwise.right_shift(random, 16)
    cut = tf.bitcast(tf.bitwise.bitwise_and(bits, tf.constant(0xFFFF0000, tf.uint32)), tf.float32)
    return tf.cast(tf.where(tf.math.is_nan(values), values, cut), tf.bfloat16)
