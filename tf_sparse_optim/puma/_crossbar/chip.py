"""Which cells a product meets. A chip's flaws are a hash of its seed and of each cell's place.

The hash and the table are part of the saved format: a change would turn every saved model into
another chip.
"""

import dataclasses
import functools
import statistics
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import bitwise

from tf_sparse_optim.native import _library
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.puma._crossbar.window import Window

# One standard deviation, in the table of normal quantiles.
NORMAL_UNIT = 4096

Program = Callable[[tf.Tensor, "Chip"], Sequence[tf.Tensor]]


class Backward(NamedTuple):
    """What the backward pass of one product knows."""

    window: Window
    x: tf.Tensor  # As the DACs applied it.
    error: tf.Tensor  # The gradient at the outputs.
    gradient: tf.Tensor  # Of the kernel.


def mix(x: Any) -> tf.Tensor:
    """A 32-bit hash, in int64, which every device has. The constants are hash-prospector's."""
    x = tf.convert_to_tensor(x, tf.int64)
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x = bitwise.bitwise_xor(x, bitwise.right_shift(x, shift)) * factor
        x = bitwise.bitwise_and(x, 2**32 - 1)
    return bitwise.bitwise_xor(x, bitwise.right_shift(x, 15))


@functools.cache
def normals() -> np.ndarray:
    """65,536 quantiles of the normal distribution, as integers in a shuffled order."""
    count, quantile = 2**16, statistics.NormalDist().inv_cdf
    ordered = np.rint([NORMAL_UNIT * quantile((i + 0.5) / count) for i in range(count)])
    # NumPy promises never to change RandomState's stream.
    return np.random.RandomState(0).permutation(ordered).astype(np.int16)


def fixed_normals(seed: Any, streams: Sequence[Any], shape: Sequence[int]) -> tf.Tensor:
    """For each stream, float32 standard normals that are the same in every TensorFlow."""
    keys = mix(bitwise.bitwise_xor(mix(seed), tf.stack([tf.cast(s, tf.int64) for s in streams])))
    places = mix(tf.range(int(np.prod(shape)), dtype=tf.int64))
    drawn = bitwise.right_shift(mix(bitwise.bitwise_xor(keys[:, None], places)), 16)
    found = tf.gather(tf.cast(normals(), tf.float32) / NORMAL_UNIT, drawn)
    return tf.reshape(found, [len(streams), *shape])


@dataclasses.dataclass(frozen=True)
class Chip:
    """The cells of one kernel, as one call finds them. Numbers may be tensors.

    Attributes:
        seed: Which chip it is.
        time: Seconds since programming.
        moment: A hash of the time, for what is drawn anew at each.
        strength: Set for the fresh chip of a training step, whose deviations it scales.
        keep: Stands in for programming, if the result may have been kept.
        listener: Is told of the backward pass.
    """

    seed: Any = 0
    time: Any = 0.0
    moment: Any = 0
    strength: tf.Tensor | None = None
    keep: Callable[[tf.Tensor, Program], Sequence[tf.Tensor]] | None = None
    listener: Callable[[Backward], None] | None = None

    @classmethod
    def of(cls, device: Any) -> "Chip":
        time = getattr(device, "time", 0.0) + 0.0  # Which turns -0 into 0.
        moment = zlib.crc32(struct.pack("<d", time)) >> 1
        return cls(getattr(device, "seed", None) or 0, time, moment)

    @property
    def is_fresh(self) -> bool:
        return self.strength is not None

    def scaled(self, deviation: float, dtype: tf.DType = tf.float32) -> Any:
        return deviation if self.strength is None else deviation * tf.cast(self.strength, dtype)

    def programmed(self, kernel: tf.Tensor, program: Program) -> Sequence[tf.Tensor]:
        kernel = tf.stop_gradient(kernel)
        return program(kernel, self) if self.keep is None else self.keep(kernel, program)

    def draws(self, like: tf.Tensor, *purposes: str) -> list[tf.Tensor]:
        """Standard normals for each cell. A fresh chip has had no time to drift, and gets 0."""
        streams = {"program": 0, "drift": 1, "read": 2}
        if self.strength is None:
            streams["read"] += self.moment
            chosen = [tf.convert_to_tensor(streams[it], tf.int64) for it in purposes]
            return tf.unstack(tf.cast(fixed_normals(self.seed, chosen, like.shape), like.dtype))

        def fresh(purpose: str) -> tf.Tensor:
            seed, deviation = self.seed * len(streams) + streams[purpose], self.scaled(1.0)
            if (ops := kernels(like)) is None:
                z = deviation * tf.random.stateless_normal(like.shape, tf.stack([seed, 0]))
            else:
                count = like.shape.num_elements()
                z = ops.tso_normals(normals(), seed, deviation, count, _library.threads())
            return tf.cast(tf.reshape(z, like.shape), like.dtype)

        return [tf.zeros([], like.dtype) if it == "drift" else fresh(it) for it in purposes]
