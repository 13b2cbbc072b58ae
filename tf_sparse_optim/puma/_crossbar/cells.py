"""What the cells hold. A chip's flaws are a hash of its seed and of each cell's place.

The hash and the table are part of the saved format: a change would turn every saved model into
another chip. custom_ops/crossbar/cells.h does the same arithmetic.
"""

import functools
import statistics
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import bitwise

from tf_sparse_optim.puma._crossbar.config import NORMAL_UNIT, Format


def _mix(x: Any) -> tf.Tensor:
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


def levels(codes: tf.Tensor, plane: Any, form: Format) -> tf.Tensor:
    """The level that each cell of a plane is asked to hold."""
    magnitudes = tf.maximum(codes * (1 - 2 * (plane % 2)), 0)
    shifted = bitwise.right_shift(magnitudes, plane // 2 * form.crossbar.cell_bits)
    return bitwise.bitwise_and(shifted, form.top_cell)


def conductances(codes: tf.Tensor, plane: Any, first_row: Any, form: Format) -> tf.Tensor:
    """What a plane's cells do hold, for the `[groups, rows, columns]` codes of a tile."""
    cells = levels(codes, plane, form)
    if form.ideal:
        return cells
    groups, rows, columns = tf.unstack(tf.shape(codes, tf.int64))
    row = (tf.range(rows) + tf.cast(first_row, tf.int64))[:, None]
    # Counted from the far end, so that swapping row and column never gives the same key.
    column = 2**32 - 1 - tf.reshape(tf.range(groups * columns), [groups, 1, columns])
    plane_key = _mix(bitwise.bitwise_xor(_mix(form.chip_seed), tf.cast(plane, tf.int64)))
    keys = _mix(bitwise.bitwise_xor(_mix(bitwise.bitwise_xor(plane_key, row)), _mix(column)))

    full = float(form.full_scale)
    held = tf.cast(cells, tf.float32) * 2**form.fraction_bits
    if form.program_noise:
        noise = tf.gather(tf.cast(normals(), tf.float32), bitwise.right_shift(keys, 16))
        held = tf.clip_by_value(held + tf.math.rint(noise * form.program_noise), 0, full)
    held = tf.minimum(tf.math.rint(held * form.drift), full)
    if form.stuck:
        draw = _mix(keys)
        held = tf.where(draw < form.stuck_off, 0.0, tf.where(draw < form.stuck, full, held))
    return tf.cast(held, tf.int32)
