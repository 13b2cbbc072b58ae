"""What the cells of a crossbar hold. custom_ops/crossbar/cells.h does the same for plain flaws.

Weights are `[groups, rows, columns]` codes.
"""

from typing import Any

import tensorflow as tf
from tensorflow import bitwise

from tf_sparse_optim._host.memory import require_memory
from tf_sparse_optim.puma._crossbar.format import Format
from tf_sparse_optim.puma._hardware.chip import AGAIN, NORMAL_UNIT, Chip, mix, normal_of
from tf_sparse_optim.puma._hardware.devices import Held, column_sums, drift_factor
from tf_sparse_optim.puma._hardware.flaws import verified
from tf_sparse_optim.puma._hardware.loops import by_columns
from tf_sparse_optim.puma._hardware.window import ceil_div, shape_of


def as_held(w: tf.Tensor, form: Format) -> tf.Tensor:
    return w * 2**form.weight_shift if form.weight_shift else w


def tiled(x: tf.Tensor, axis: int, form: Format) -> tf.Tensor:
    """With tiles and their rows in place of an axis."""
    shape = shape_of(x)
    rows = max(min(form.crossbar.rows, shape[axis]), 1)
    tiles = ceil_div(shape[axis], rows)
    if spare := tiles * rows - shape[axis]:
        x = tf.pad(x, [[0, spare * (it == axis)] for it in range(len(shape))])
    return tf.reshape(x, [*shape[:axis], tiles, rows, *shape[axis + 1 :]])


def _levels(held: tf.Tensor, plane: Any, form: Format) -> tf.Tensor:
    """What each cell of a plane is asked to hold."""
    magnitudes = tf.maximum(held * (1 - 2 * (plane % 2)), 0)
    shifted = bitwise.right_shift(magnitudes, plane // 2 * form.crossbar.cell_bits)
    return bitwise.bitwise_and(shifted, form.top_cell)


def conductances(
    held: tf.Tensor, plane: Any, top: Any, form: Format, left: Any = 0, stride: Any = None
) -> tuple[tf.Tensor, Any]:
    """The integers that a `Device`'s cells hold, from `(top, left)` on; and their writes."""
    cells, device, chip = _levels(held, plane, form), form.device, form.chip
    if form.ideal or device is None:
        return cells * 2**form.fraction_bits, 1.0
    groups, rows, columns = tf.unstack(tf.shape(held, tf.int64))
    row = (tf.range(rows) + tf.cast(top, tf.int64))[:, None]
    starts = tf.range(groups)[:, None, None] * (stride or columns) + tf.cast(left, tf.int64)
    # Counted from the far end, so that swapping row and column never gives the same key.
    column = mix(2**32 - 1 - starts - tf.range(columns))

    def keys(seed: Any) -> tf.Tensor:
        plane_key = mix(bitwise.bitwise_xor(mix(seed), tf.cast(plane, tf.int64)))
        found = mix(bitwise.bitwise_xor(mix(bitwise.bitwise_xor(plane_key, row)), column))
        found.set_shape(cells.shape)
        return found

    full, own = float(form.full_scale), keys(chip.seed)
    aim = target = tf.cast(cells, tf.float32) * 2**form.fraction_bits
    if device.cell_spread:
        deviation = chip.scaled(device.cell_spread * full / NORMAL_UNIT)
        aim += tf.math.rint(normal_of(mix(bitwise.bitwise_xor(mix(own), 1))) * deviation)

    def unless_stuck(g: tf.Tensor) -> tf.Tensor:
        return device._stuck(g, mix(own), 0, full) if form.stuck else g

    def written(z: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(aim + tf.math.rint(z * chip.scaled(form.program_noise)), 0, full)

    z, writes = verified(
        device.verify,
        normal_of(own if chip.rewrite is None else keys(chip.rewrite)),
        lambda i: normal_of(keys(bitwise.bitwise_xor(mix(chip.write_seed), AGAIN - i))),
        lambda z: (unless_stuck(written(z)) - target) / full,
    )
    now = unless_stuck(tf.minimum(tf.math.rint(written(z) * form.drift), full))
    return tf.cast(now, tf.int32), writes


def _planes(form: Format) -> tf.Tensor:
    return tf.range(form.planes)[:, None, None, None]


def _held(codes: tf.Tensor, first: Any, stride: int, form: Format, chip: Chip) -> Held:
    """In microsiemens, for every plane of the columns from `first` on."""
    if form.measured:
        targets = _targets(codes, form)
        return form.measured._held(targets, chip, chip.places(targets, first, stride))
    own = Format(form.crossbar, chip)
    cells, writes = conductances(as_held(codes, form), _planes(form), 0, own, first, stride)
    now = tf.cast(cells, tf.float32) * (form.g_step / 2**own.fraction_bits)
    return Held(now, now, writes)


def _targets(codes: tf.Tensor, form: Format) -> tf.Tensor:
    levels = _levels(as_held(codes, form), _planes(form), form)
    return form.g_min + form.g_step * tf.cast(levels, tf.float32)


def _at_the_adc(g: tf.Tensor, form: Format) -> tf.Tensor:
    """In levels. A graph would turn a division into this, and so round unlike eager code."""
    return (g - form.g_min * form.crossbar.cancel_off_current) * (1 / form.g_step)


def in_microsiemens(
    codes: tf.Tensor, form: Format, chip: Chip, target: bool = False
) -> list[tf.Tensor]:
    """The conductances and the gains of `Cells`."""
    cure = "Use fewer slices, or an AnalogTile"
    require_memory("Holding each cell", 12 * form.planes * codes.shape.num_elements(), cure)
    if chip.read_back and not target:
        return [chip.read_back.conductances, chip.read_back.gains]

    def work(block: tf.Tensor, first: Any) -> list[tf.Tensor]:
        held = (
            [_targets(block, form)] * 2 if target else _held(block, first, columns, form, chip)[:2]
        )
        return [held[1], *(column_sums(tiled(_at_the_adc(g, form), 2, form)) for g in held)]

    columns = codes.shape[-1]
    now, *sums = by_columns(work, codes, form.planes)
    return [now, drift_factor(sums[0], sums[1], form.crossbar.compensation)[:, :, :, 0]]


def program(codes: tf.Tensor, form: Format, chip: Chip) -> list[tf.Tensor]:
    """Whole numbers, `[planes, rows, filters]`; and any factors, with tiles for rows."""
    g, gains = in_microsiemens(codes, form, chip)
    cells = tf.math.rint(_at_the_adc(g, form) * 2**form.fraction_bits)
    parts = [tf.clip_by_value(cells, -(2**24), 2**24), gains][: 1 + form.is_compensated]
    return [
        tf.reshape(tf.transpose(it, [0, 2, 1, 3]), [form.planes, it.shape[2], -1]) for it in parts
    ]


def mean_writes(codes: tf.Tensor, form: Format) -> float:
    def work(block: tf.Tensor, first: Any) -> list[tf.Tensor]:
        held = _held(block, first, codes.shape[-1], form, form.chip)
        return [tf.reduce_mean(held.writes * tf.ones_like(held.now), [0, 1, 2])]

    return float(tf.reduce_mean(by_columns(work, codes, form.planes)[0]))
