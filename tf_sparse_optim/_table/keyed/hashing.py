"""Hashes of int64 keys, in stock ops. Saved maps depend on them."""

import tensorflow as tf


def unsigned(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint64)


def mix(x: tf.Tensor) -> tf.Tensor:
    """The finalizer of SplitMix64 (Steele, Lea and Flood, 2014), with David Stafford's constants.

    Every bit of the uint64 result depends on every bit of `x`, so regular keys spread evenly.
    """
    x = x if x.dtype == tf.uint64 else tf.bitcast(x, tf.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, unsigned(shift))) * unsigned(factor)
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, unsigned(31)))


def bits(x: tf.Tensor, first: tf.Tensor | int, count: int) -> tf.Tensor:
    """`count` bits of 64, from the `first` upward, as int64."""
    x = x if x.dtype == tf.int64 else tf.bitcast(x, tf.int64)
    shifted = tf.bitwise.right_shift(x, tf.cast(first, tf.int64))
    return tf.bitwise.bitwise_and(shifted, tf.constant(2**count - 1, tf.int64))


def place(hashes: tf.Tensor, count: int) -> tf.Tensor:
    """One of `count` places, by the high half of each hash."""
    return bits(bits(hashes, 32, 32) * count, 32, 31)
