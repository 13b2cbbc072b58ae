"""The product on an analog tile that has been programmed."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim.native import _library
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._analog.program import (
    Programmed,
    Tiling,
    decoded,
    effective_matrices,
    program,
)
from tf_sparse_optim.puma._crossbar import product as _product
from tf_sparse_optim.puma._crossbar.chip import Chip, normals
from tf_sparse_optim.puma._crossbar.config import top_code
from tf_sparse_optim.puma._crossbar.window import Window, shape_of


def programmed(kernel: tf.Tensor, window: Window, tile: AnalogTile, chip: Chip) -> Programmed:
    def anew(kernel: tf.Tensor, chip: Chip) -> Programmed:
        return program(window.matrices(kernel), chip, tile)

    return Programmed(*chip.programmed(kernel, anew))


def _converted(values: tf.Tensor, bound: float | None, bits: int | None) -> tf.Tensor:
    if bound is None:
        return values
    values = tf.clip_by_value(values, -bound, bound)
    if bits is None:
        return values
    return tf.math.rint(values * (top_code(bits) / bound)) * (bound / top_code(bits))


def _applied(x: tf.Tensor, tile: AnalogTile, peaks: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
    """What the DACs apply, and each example's range. That is 0 for zeros, which so give zeros."""
    extent = tf.cast(_product.input_range(x, tile.input_range, peaks), x.dtype)
    return _converted(x / tf.maximum(extent, 1e-30), 1.0, tile.input_bits), extent


def _drop(tile: AnalogTile) -> float:
    return 0.0 if tile.wires else tile.ir_drop


def _sums(u: tf.Tensor, w: tf.Tensor, tiling: Tiling, tile: AnalogTile, seed: Any) -> tf.Tensor:
    """What reaches the ADCs, for `[groups, tiles, vectors, rows]` inputs."""
    sums, magnitudes = tf.matmul(u, w), tf.abs(w)
    if _drop(tile):
        used = tiling.is_used[:, None, :]
        n = used.sum(-1, keepdims=True)
        reach = (1 - (1 - (used.cumsum(-1) - 1) / n) ** 2).astype(u.dtype.name)
        h = tf.matmul(tf.abs(u), magnitudes) * (_drop(tile) * n).astype(u.dtype.name)
        sums -= h * (0.5 + h * (0.05 * h - 0.2)) * tf.matmul(u * reach, w)
    if not (tile.output_noise or tile.weight_noise):
        return sums
    deviation = tile.output_noise
    if tile.weight_noise:
        deviation = tf.sqrt(deviation**2 + tile.weight_noise**2 * tf.matmul(u * u, magnitudes))
    if seed is None:
        return sums + deviation * tf.random.normal(tf.shape(sums), dtype=u.dtype)
    return sums + deviation * tf.random.stateless_normal(tf.shape(sums), [seed, 0], dtype=u.dtype)


def _readings(u: tf.Tensor, w: tf.Tensor, tiling: Tiling, tile: AnalogTile, seed: Any) -> tf.Tensor:
    """`_sums`, after the ADCs. custom_ops/analog/tile.cc does the same in one pass."""
    ops = kernels(u, w) if u.dtype == tf.float32 else None
    if ops is None:
        return _converted(_sums(u, w, tiling, tile, seed), tile.output_bound, tile.adc_bits)
    readings = ops.tso_analog_tile(
        u,
        w,
        normals=normals(),
        seed=tf.random.uniform([], 0, 2**62, tf.int64) if seed is None else seed,
        short_tiles=tiling.short,
        ir_drop=_drop(tile),
        output_noise=tile.output_noise,
        weight_noise=tile.weight_noise,
        bound=tile.output_bound or 0.0,
        top=top_code(tile.adc_bits) if tile.adc_bits else 0,
        threads=_library.threads(),
    )
    if not tf.executing_eagerly():
        readings.set_shape([*u.shape[:-1], w.shape[-1]])
    return readings


def _tiled(u: tf.Tensor, window: Window, tile: AnalogTile) -> tuple[tf.Tensor, Tiling]:
    vectors = window.vectors(u)
    tiling = Tiling(vectors.shape[2], tile.rows)
    return tf.transpose(tiling.cut(vectors, 2), [0, 2, 1, 3]), tiling


def _outputs(
    u: tf.Tensor, held: Programmed, window: Window, tile: AnalogTile, seed: int | None = None
) -> tf.Tensor:
    """In units of the input range."""
    vectors, tiling = _tiled(u, window, tile)
    readings = _readings(vectors, held.weights, tiling, tile, seed)
    if tile.mapping == "differential":
        parts = readings * (held.factor * held.scale)
    else:
        total = tf.reduce_sum(vectors, -1, keepdims=True)
        parts = decoded(readings * held.factor, total, tile) * held.scale
    shape = [shape_of(u)[0], *window.positions(u), window.groups * held.scale.shape[-1]]
    return tf.reshape(tf.transpose(tf.reduce_sum(parts, 1), [1, 0, 2]), shape)


def forward(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, tile: AnalogTile, peaks: tf.Tensor | None
) -> tf.Tensor:
    """With the same noise on every call, so that designs can be compared."""
    u, extent = _applied(x, tile, peaks)
    held = programmed(kernel, window, tile, Chip.of(tile.device))
    return _outputs(u, held, window, tile, seed=0) * extent


def unclipped_sums(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, tile: AnalogTile, peaks: Any, chip: Chip
) -> tf.Tensor:
    """What reaches the ADCs."""
    vectors, tiling = _tiled(_applied(x, tile, peaks)[0], window, tile)
    return _sums(vectors, programmed(kernel, window, tile, chip).weights, tiling, tile, seed=0)


def trainable(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, tile: AnalogTile, peaks: Any, chip: Chip
) -> tf.Tensor:
    """The product, with the gradients of the rounded inputs times what the cells amount to."""
    held = Programmed(*map(tf.stop_gradient, programmed(kernel, window, tile, chip)))
    u, extent = _applied(tf.stop_gradient(x), tile, peaks)

    def as_used() -> tuple[tf.Tensor, tf.Tensor]:
        matrices = effective_matrices(held, int(np.prod(kernel.shape[:-1])), tile)
        return u * extent, tf.reshape(tf.transpose(matrices, [1, 0, 2]), kernel.shape)

    outputs = _outputs(u, held, window, tile) * extent
    limits = tile.input_range, None
    return _product.straight_through(x, kernel, window, outputs, as_used, limits, chip)
