"""What the cells of a `Device` hold. custom_ops/crossbar/cells.h does the same arithmetic."""

from typing import Any

import tensorflow as tf
from tensorflow import bitwise

from tf_sparse_optim.puma._crossbar.chip import mix, normals
from tf_sparse_optim.puma._crossbar.config import Format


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
    plane_key = mix(bitwise.bitwise_xor(mix(form.chip.seed), tf.cast(plane, tf.int64)))
    keys = mix(bitwise.bitwise_xor(mix(bitwise.bitwise_xor(plane_key, row)), mix(column)))

    full = float(form.full_scale)
    held = tf.cast(cells, tf.float32) * 2**form.fraction_bits
    if form.program_noise:
        noise = tf.gather(tf.cast(normals(), tf.float32), bitwise.right_shift(keys, 16))
        deviation = form.chip.scaled(form.program_noise)
        held = tf.clip_by_value(held + tf.math.rint(noise * deviation), 0, full)
    held = tf.minimum(tf.math.rint(held * form.drift), full)
    if form.stuck:
        draw = mix(keys)
        held = tf.where(draw < form.stuck_off, 0.0, tf.where(draw < form.stuck, full, held))
    return tf.cast(held, tf.int32)
