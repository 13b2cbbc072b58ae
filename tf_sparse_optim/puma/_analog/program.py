"""From a kernel to the conductances of a tile, and back to the weights that they amount to.

Matrices come in as `[groups, rows, columns]`, and are held as `[groups, tiles, rows, columns]`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_optim.puma._analog.fields import Fields
from tf_sparse_optim.puma._hardware.chip import Chip
from tf_sparse_optim.puma._hardware.codes import range_of
from tf_sparse_optim.puma._hardware.devices import Held, column_sums, drift_factor, limits
from tf_sparse_optim.puma._hardware.loops import by_columns
from tf_sparse_optim.puma._hardware.window import ceil_div, shape_of


class Tiling:
    """Near-equal tiles, the longer first.

    A shorter one gets a row of zeros at its start. That is the columns' open end, so it changes
    nothing in the wires either.
    """

    def __init__(self, depth: int, most: int) -> None:
        self.depth = depth = int(depth)  # TensorFlow 1 gives a `Dimension`.
        self.tiles = max(ceil_div(depth, most), 1)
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
    scale: tf.Tensor  # Of each column of the kernel; 0 for zeros, NaN if a weight is not finite.


def _through_wires(g: tf.Tensor, tile: Fields, chip: Chip) -> tf.Tensor:
    if tile.wires is None:
        return g
    wires = dataclasses.replace(tile.wires, exact=False) if chip.is_fresh else tile.wires
    *leading, columns = g.shape.as_list()
    width = min(tile.cols, columns)
    arrays = ceil_div(columns, width)
    # Empty columns go at the rows' open end, where they change nothing.
    g = tf.pad(g, [[0, 0]] * len(leading) + [[0, arrays * width - columns]])
    swapped = [0, 1, 2, 4, 3, 5]
    solved = wires.effective(tf.transpose(tf.reshape(g, [*leading, arrays, width]), swapped))
    return tf.cast(tf.reshape(tf.transpose(solved, swapped), g.shape)[..., :columns], g.dtype)


def _blockwise(
    matrices: tf.Tensor,
    chip: Chip,
    tile: Fields,
    finish: Callable[[tf.Tensor, Held], Sequence[tf.Tensor]],
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """`finish(targets, held)`, with a first axis for the halves of a pair; and the scales."""
    tiling, (g_min, span) = Tiling(matrices.shape[1], tile.rows), limits(tile.device)

    def peaks_of(block: tf.Tensor, _: Any) -> list[tf.Tensor]:
        return [tf.cast(range_of(tiling.cut(block, 1), None, [2]), block.dtype)]

    (peaks,) = by_columns(peaks_of, matrices, 1)
    scale = peaks if tile.column_scales else tf.cast(range_of(peaks, None, [3]), peaks.dtype)
    scale = tf.where(peaks <= 1e-30, tf.zeros_like(peaks), scale)
    divisors = tf.where(scale <= 1e-30, tf.ones_like(scale), scale)
    if tile.mapping == "unit_column":
        matrices = tf.pad(matrices, [[0, 0], [0, 0], [0, 1]])
        divisors = tf.concat([divisors, tf.ones_like(divisors[..., :1])], -1)

    def work(block: tf.Tensor, first: Any) -> Sequence[tf.Tensor]:
        def part(whole: tf.Tensor) -> tf.Tensor:
            return tf.slice(whole, [0, 0, 0, first], [*whole.shape[:-1], block.shape[-1]])

        k = tiling.cut(block, 1) / part(divisors)
        if tile.wires:  # The solver must not see NaN, which the scale carries anyway.
            k = tf.where(tf.math.is_nan(k), tf.zeros([], k.dtype), k)
        is_paired = tile.mapping == "differential"
        targets = g_min + span * (
            tf.maximum(tf.stack([k, -k]), 0) if is_paired else (1 + k[None]) / 2
        )
        if chip.read_back:
            given = tf.cast(tiling.cut(part(chip.read_back.conductances), 2), k.dtype)
            return finish(targets, Held(given, given))
        if tile.device is None:
            return finish(targets, Held(targets, targets))
        places = chip.places(targets, first, int(matrices.shape[-1]))
        return finish(targets, tile.device._held(targets, chip, places))

    return by_columns(work, matrices, 2, tile.cols if tile.wires else 1), scale


def _program(matrices: tf.Tensor, chip: Chip, tile: Fields) -> Programmed:
    tiling = Tiling(matrices.shape[1], tile.rows)

    def seen(g: tf.Tensor) -> tf.Tensor:
        g = g * tiling.is_used[:, :, None].astype(g.dtype.name) if tiling.short else g
        g = _through_wires(g, tile, chip)
        return (g[0] - g[1] if tile.mapping == "differential" else g[0]) / limits(tile.device)[1]

    def finish(_: tf.Tensor, held: Held) -> list[tf.Tensor]:
        now = seen(held.now)
        then = seen(held.then) if tile.compensation and held.then is not held.now else now
        return [now, column_sums(then), column_sums(now)]

    (weights, then, now), scale = _blockwise(matrices, chip, tile, finish)
    if chip.read_back:
        return Programmed(weights, tf.cast(chip.read_back.gains[0, :, :, None], now.dtype), scale)
    return Programmed(weights, drift_factor(then, now, tile.compensation), scale)


def programmed(matrices: tf.Tensor, tile: Fields, chip: Chip) -> Programmed:
    held = chip.programmed(matrices, lambda matrices, chip: _program(matrices, chip, tile))
    return Programmed(*map(tf.stop_gradient, held))


def decoded(sums: tf.Tensor, total: tf.Tensor | float, tile: Fields) -> tf.Tensor:
    """Takes the mapping's offset out of sums whose inputs add up to `total`."""
    if tile.mapping == "unit_column":
        return 2 * (sums[..., :-1] - sums[..., -1:])
    return sums if tile.mapping == "differential" else 2 * sums - total * (2 * tile._off_share + 1)


def effective_matrices(held: Programmed, depth: int, tile: Fields) -> tf.Tensor:
    weights = decoded(held.weights * held.factor, 1.0, tile) * held.scale
    return Tiling(depth, tile.rows).joined(weights)


def cells(matrices: tf.Tensor, chip: Chip, tile: Fields, target: bool) -> list[tf.Tensor]:
    """The parts of `Cells`."""
    (g,), scale = _blockwise(matrices, chip, tile, lambda aim, held: [aim if target else held.now])
    scale = tf.pad(scale[:, :, 0], [[0, 0], [0, 0], [0, g.shape[-1] - scale.shape[-1]]])
    scales = tf.stack([scale, -scale] if g.shape[0] == 2 else [2 * scale]) / limits(tile.device)[1]
    gains = tf.ones_like(scales) * (1 if target else _program(matrices, chip, tile).factor[:, :, 0])
    return [Tiling(matrices.shape[1], tile.rows).joined(g), gains, scales]


def mean_writes(matrices: tf.Tensor, chip: Chip, tile: Fields) -> float:
    def finish(targets: tf.Tensor, held: Held) -> list[tf.Tensor]:
        writes = Tiling(matrices.shape[1], tile.rows).joined(held.writes * tf.ones_like(targets))
        return [tf.reduce_mean(writes, [0, 1, 2])]

    return float(tf.reduce_mean(_blockwise(matrices, chip, tile, finish)[0][0]))
