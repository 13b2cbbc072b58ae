"""The first value of a row: a function of the seed and the key alone."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._table.keyed.hashing import mix

_CONSTANTS = {"Zeros": 0.0, "Ones": 1.0, "Constant": None}
_KINDS = ("RandomUniform", "RandomNormal", "TruncatedNormal", *_CONSTANTS)
_GOLDEN = 0x9E3779B97F4A7C15  # SplitMix64's increment.
_TAIL = math.erfc(math.sqrt(2)) / 2  # The share of a normal distribution below -2 deviations.


class FreshRows:
    def __init__(self, initializer: Any, width: int) -> None:
        cls = type(initializer)
        is_stock = cls.__module__.startswith(("keras.", "tf_keras."))
        if cls.__name__ not in _KINDS or not is_stock:
            name = getattr(initializer, "__name__", cls.__name__)
            raise ValueError(
                f"`embeddings_initializer` must be one of Keras's {', '.join(_KINDS)}, since a row "
                f"is drawn from its key alone, got {name}."
            )
        self._initializer, self._kind, self._width = initializer, cls.__name__, width
        if self._kind == "Constant" and np.shape(initializer.value) not in ((), (width,)):
            raise ValueError(
                "A Constant `embeddings_initializer` must be a number or one row, got the shape "
                f"{np.shape(initializer.value)}. Give keys their own rows with `assign`."
            )

    def __call__(self, seed: tf.Tensor, keys: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        given = self._initializer
        if self._kind in _CONSTANTS:
            value = np.asarray(getattr(given, "value", _CONSTANTS[self._kind]), np.float64)
            return tf.broadcast_to(tf.cast(value, dtype), [tf.size(keys), self._width])
        # Each hash gives two numbers. As int32 they are uniform around 0.
        steps = np.arange(1, (self._width + 1) // 2 + 1, dtype=np.uint64) * np.uint64(_GOLDEN)
        hashes = mix(mix(tf.bitwise.bitwise_xor(mix(keys), mix(seed)))[:, None] + steps)
        draws = tf.reshape(tf.bitcast(hashes, tf.int32), [-1, 2 * len(steps)])[:, : self._width]
        if self._kind == "RandomUniform":
            low, high = float(given.minval), float(given.maxval)
            return tf.cast(draws, dtype) * ((high - low) / 2**32) + (low + high) / 2
        # In float64: a vector's body and its tail round the logarithm differently.
        spread = 1 - 2 * _TAIL if self._kind == "TruncatedNormal" else 1
        normal = tf.math.ndtri(0.5 + (tf.cast(draws, tf.float64) + 0.5) * (spread / 2**32))
        return tf.cast(float(given.mean) + float(given.stddev) * normal, dtype)
