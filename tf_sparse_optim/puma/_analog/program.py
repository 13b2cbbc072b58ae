"""From a kernel to the conductances of a tile, and back to the weights that they amount to.

Matrices come in as `[groups, rows, columns]`, and are held as `[groups, tiles, rows, columns]`.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._crossbar.chip import Chip
from tf_sparse_optim.puma._crossbar.codes import range_of
from tf_sparse_optim.puma._crossbar.config import ceil_div
from tf_sparse_optim.puma._crossbar.devices import PCM, drift_factor
from tf_sparse_optim.puma._crossbar.window import shape_of


class Tiling:
    """Near-equal tiles, the longer first.

    A shorter one gets a row of zeros at its start. That is the columns' open end, so it changes
    nothing in the wires either.
    """

    def __init__(self, depth: int, most: int) -> None:
        self.depth, self.tiles = depth, max(ceil_div(depth, most), 1)
        self.rows = ceil_div(depth, self.tiles)
        self.short = self.tiles * self.rows - depth
        self.long = self.tiles - self.short

    @property
    def is_used(self) -> np.ndarray:
        """`[tiles, rows]`."""
        used = np.ones((self.tiles, self.rows), bool)
        used[self.long :, :1] = False
        return used

    def cut(self, x: tf.Tensor, axis: int) -> tf.Tensor:
        """With tiles and their rows in place of an axis."""
        before, after = shape_of(x)[:axis], shape_of(x)[axis + 1 :]
        if not self.short:
            return tf.reshape(x, [*before, self.tiles, self.rows, *after])
        long, short = tf.split(x, [self.long * self.rows, self.short * (self.rows - 1)], axis)
        short = tf.reshape(short, [*before, self.short, self.rows - 1, *after])
        short = tf.pad(short, [[int(it == axis + 1), 0] for it in range(short.shape.rank)])
        return tf.concat([tf.reshape(long, [*before, self.long, self.rows, *after]), short], axis)

    def joined(self, tiles: tf.Tensor) -> tf.Tensor:
        """The inverse of `cut`, for the rows of matrices."""
        flat = tf.reshape(tiles, [*tiles.shape[:-3], self.tiles * self.rows, tiles.shape[-1]])
        return tf.gather(flat, np.flatnonzero(self.is_used), axis=-2) if self.short else flat


class Programmed(NamedTuple):
    weights: tf.Tensor  # As the ADC sees them, with any unit column last.
    factor: tf.Tensor  # Of each of those columns.
    scale: tf.Tensor  # Of each column of the kernel; NaN if a weight is not finite.


def limits(tile: AnalogTile) -> tuple[float, float]:
    """The lowest target, and the span up to the highest."""
    device = tile.device or PCM()
    return device.g_min, device.g_max - device.g_min


def _targets(matrices: tf.Tensor, tile: AnalogTile) -> tuple[tf.Tensor, tf.Tensor]:
    """With a first axis for the halves of a pair; and the scales."""
    k = Tiling(matrices.shape[1], tile.rows).cut(matrices, 1)
    scale = tf.cast(range_of(k, None, [2] if tile.column_scales else [2, 3]), k.dtype)
    scale = tf.where(scale <= 1e-30, tf.ones_like(scale), scale)
    k, (g_min, span) = k / scale, limits(tile)
    if tile.wires:  # The solver must not see NaN, which the scale carries anyway.
        k = tf.where(tf.math.is_nan(k), tf.zeros([], k.dtype), k)
    if tile.mapping == "differential":
        shares = tf.maximum(tf.stack([k, -k]), 0)
    else:
        unit = int(tile.mapping == "unit_column")
        shares = (1 + tf.pad(k, [[0, 0], [0, 0], [0, 0], [0, unit]])[None]) / 2
    return g_min + span * shares, tf.broadcast_to(scale, [*k.shape[:2], 1, k.shape[3]])


def _held(targets: tf.Tensor, tile: AnalogTile, chip: Chip) -> tuple[tf.Tensor, tf.Tensor]:
    return (targets, targets) if tile.device is None else tile.device._held(targets, chip)


def _through_wires(g: tf.Tensor, tile: AnalogTile, chip: Chip) -> tf.Tensor:
    if tile.wires is None:
        return g
    wires = dataclasses.replace(tile.wires, exact=False) if chip.is_fresh else tile.wires
    *leading, columns = g.shape
    width = min(tile.cols, columns)
    arrays = ceil_div(columns, width)
    # Empty columns go at the rows' open end, where they change nothing.
    g = tf.pad(g, [[0, 0]] * len(leading) + [[0, arrays * width - columns]])
    swapped = [0, 1, 2, 4, 3, 5]
    solved = wires.effective(tf.transpose(tf.reshape(g, [*leading, arrays, width]), swapped))
    return tf.cast(tf.reshape(tf.transpose(solved, swapped), g.shape)[..., :columns], g.dtype)


def program(matrices: tf.Tensor, chip: Chip, tile: AnalogTile) -> Programmed:
    targets, scale = _targets(matrices, tile)
    tiling = Tiling(matrices.shape[1], tile.rows)

    def seen(g: tf.Tensor) -> tf.Tensor:
        g = g * tiling.is_used[:, :, None].astype(g.dtype.name) if tiling.short else g
        g = _through_wires(g, tile, chip)
        return (g[0] - g[1] if tile.mapping == "differential" else g[0]) / limits(tile)[1]

    then, now = _held(targets, tile, chip)
    weights = seen(now)
    compensation = None if then is now else tile.compensation
    factor = drift_factor(seen(then) if compensation else weights, weights, compensation)
    return Programmed(weights, factor, scale)


def decoded(sums: tf.Tensor, total: tf.Tensor | float, tile: AnalogTile) -> tf.Tensor:
    """Takes the mapping's offset out of sums whose inputs add up to `total`."""
    if tile.mapping == "unit_column":
        return 2 * (sums[..., :-1] - sums[..., -1:])
    g_min, span = limits(tile)
    return sums if tile.mapping == "differential" else 2 * sums - total * (2 * g_min / span + 1)


def effective_matrices(held: Programmed, depth: int, tile: AnalogTile) -> tf.Tensor:
    weights = decoded(held.weights * held.factor, 1.0, tile) * held.scale
    return Tiling(depth, tile.rows).joined(weights)


def conductances(matrices: tf.Tensor, chip: Chip, tile: AnalogTile, target: bool) -> tf.Tensor:
    """`[1 or 2, groups, rows, columns]`."""
    targets, _ = _targets(matrices, tile)
    cells = targets if target else _held(targets, tile, chip)[1]
    return Tiling(matrices.shape[1], tile.rows).joined(cells)
