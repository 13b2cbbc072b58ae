"""The bit-sliced product on measured devices, whose cells hold any real number. No native path."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_sparse_optim.puma._crossbar import cells as _cells
from tf_sparse_optim.puma._crossbar import steps as _steps
from tf_sparse_optim.puma._crossbar.config import Format, ceil_div
from tf_sparse_optim.puma._crossbar.devices import drift_factor
from tf_sparse_optim.puma._crossbar.window import shape_of


def _tiled(x: tf.Tensor, axis: int, form: Format) -> tf.Tensor:
    """With tiles and their rows in place of an axis."""
    shape = shape_of(x)
    rows = max(min(form.crossbar.rows, shape[axis]), 1)
    tiles = ceil_div(shape[axis], rows)
    pads = [[0, tiles * rows - shape[axis] if it == axis else 0] for it in range(len(shape))]
    return tf.reshape(tf.pad(x, pads), [*shape[:axis], tiles, rows, *shape[axis + 1 :]])


def program(codes: tf.Tensor, form: Format, dtype: tf.DType) -> Sequence[tf.Tensor]:
    """The cells in levels, `[planes, groups, tiles, rows, columns]`, and each array's factors."""
    device = form.measured
    assert device is not None
    planes = tf.range(form.planes)[:, None, None, None]
    levels = tf.cast(_cells.levels(_steps.as_held(codes, form), planes, form), dtype)
    step = (device.g_max - device.g_min) / form.top_cell
    held = device._held(device.g_min + step * levels, form.chip)
    then, now = (_tiled((g - device.g_min) / step, 2, form) for g in held)
    return now, drift_factor(then, now, form.crossbar.compensation)


def _levels(x: tf.Tensor, cycle: tf.Tensor, cells: tf.Tensor, form: Format) -> Sequence[tf.Tensor]:
    """The ADC's levels before it clips them at the top, and what the cycle weighs."""
    digits, worth = _steps.digits_of(x, cycle, form)
    sums = tf.maximum(tf.matmul(tf.cast(digits, tf.float64), cells), 0)
    levels = sums if form.is_unrounded else tf.math.rint(sums / form.crossbar.adc_step)
    return levels, tf.cast(worth, tf.float64)


def _inputs(x: tf.Tensor, form: Format) -> tf.Tensor:
    return tf.transpose(_tiled(x, 2, form), [0, 2, 1, 3])


def product(x: tf.Tensor, held: Sequence[tf.Tensor], form: Format) -> tf.Tensor:
    """As `steps.product`, for what `program` returned."""
    x, (cells, factors), c = _inputs(x, form), held, form.crossbar
    zeros = tf.zeros([*shape_of(x)[:3], cells.shape[-1]], tf.float64)

    def add_plane(plane: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        own, factor = (tf.cast(tf.gather(it, plane), tf.float64) for it in (cells, factors))

        def add_cycle(cycle: tf.Tensor, so_far: tf.Tensor) -> tf.Tensor:
            levels, worth = _levels(x, cycle, own, form)
            return so_far + tf.minimum(levels, tf.constant(form.adc_top, tf.float64)) * worth

        weight = tf.cast(_steps.plane_weight(plane, form), tf.float64)
        return total + _steps.fold(form.cycles, add_cycle, zeros) * (factor * weight)

    total = tf.reduce_sum(_steps.fold(form.planes, add_plane, zeros), 1)
    return tf.cast(tf.math.rint(total * (c.adc_step / 2**form.weight_shift)), tf.int64)


def unclipped_levels(x: tf.Tensor, held: Sequence[tf.Tensor], form: Format) -> Iterator[tf.Tensor]:
    """Every conversion's level before clipping, a plane at a time. For small samples."""
    x = _inputs(x, form)
    for cells in tf.cast(held[0], tf.float64):
        yield tf.stack([_levels(x, cycle, cells, form)[0] for cycle in tf.range(form.cycles)])
