"""The crossbar product on either path, and its straight-through gradient."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.native import _library
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.puma._crossbar import cells as _cells
from tf_sparse_optim.puma._crossbar import codes as _codes
from tf_sparse_optim.puma._crossbar import steps as _steps
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, as_crossbar, seeded, top_code
from tf_sparse_optim.puma._crossbar.window import Window, shape_of


def _native(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, form: Format, peaks: tf.Tensor | None = None
) -> tf.Tensor | None:
    """The result of the native op, or None where it cannot run."""
    ops = kernels(x, kernel)
    if ops is None:
        return None
    c = form.crossbar
    outputs = ops.tso_crossbar(
        x,
        kernel,
        ranges=np.array([c.input_range or 0.0, c.weight_range or 0.0]),
        normals=np.zeros(0, np.int16) if form.ideal else _cells.normals(),
        read_seed=tf.random.uniform([], 0, 2**62, tf.int64) if form.read_noise else 0,
        peaks=np.zeros(0) if peaks is None else peaks,
        window=[*window.strides, *window.dilation],
        groups=window.groups,
        rows=c.rows,
        weight_bits=c.weight_bits,
        weight_shift=form.weight_shift,
        input_bits=c.input_bits,
        cell_bits=c.cell_bits,
        dac_bits=c.dac_bits,
        adc_step=c.adc_step,
        adc_top=form.adc_top,
        fraction_bits=form.fraction_bits,
        program_noise=form.program_noise,
        read_noise=form.read_noise,
        drift=form.drift,
        stuck_off=form.stuck_off,
        stuck=form.stuck,
        chip_seed=form.chip_seed,
        threads=_library.threads(),
    )
    if not tf.executing_eagerly():
        shape = window.output_shape(x, kernel)
        outputs.set_shape([size if isinstance(size, int) else None for size in shape])
    return outputs


def ranges(
    x: tf.Tensor, kernel: tf.Tensor, crossbar: Crossbar, peaks: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The range of each example, and of the kernel."""
    x = x if peaks is None else peaks[:, None, None, None]
    x_range = _codes.range_of(x, crossbar.input_range, axis=[1, 2, 3])
    return x_range, _codes.range_of(kernel, crossbar.weight_range)


def forward(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, crossbar: Crossbar, peaks: tf.Tensor | None
) -> tf.Tensor:
    """Quantizes float32 or float64 images and a kernel, multiplies them, and scales the result.

    `peaks`, if given, stand in for the largest magnitude of each example.
    """
    form = Format(crossbar)
    outputs = _native(x, kernel, window, form, peaks)
    if outputs is not None:
        return outputs
    x_range, w_range = ranges(x, kernel, crossbar, peaks)
    totals = _steps.product(
        window.vectors(_codes.encode(x, x_range, crossbar.input_bits)),
        window.matrices(_codes.encode(kernel, w_range, crossbar.weight_bits)),
        form,
    )
    totals = tf.reshape(tf.transpose(totals, [1, 0, 2]), window.output_shape(x, kernel))
    unit = 1 / (float(top_code(crossbar.input_bits)) * top_code(crossbar.weight_bits))
    return tf.cast(tf.cast(totals, tf.float64) * (x_range * w_range * unit), x.dtype)


def _unless_clipped(gradient: tf.Tensor, value: tf.Tensor, limit: float | None) -> tf.Tensor:
    if limit is None:
        return gradient
    return tf.where(tf.abs(value) > limit, tf.zeros((), gradient.dtype), gradient)


def _snapped(value: tf.Tensor, extent: tf.Tensor, bits: int, limit: float | None) -> tf.Tensor:
    """Itself straight-through, for whoever differentiates a gradient."""
    zero = _unless_clipped(value - tf.stop_gradient(value), value, limit)
    return tf.stop_gradient(_codes.snap(value, extent, bits)) + zero


def _trainable(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, crossbar: Crossbar, peaks: tf.Tensor | None
) -> tf.Tensor:
    """`forward`, with the gradients of the float product of the quantized operands."""

    @tf.custom_gradient
    def product(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            x_range, w_range = ranges(x, kernel, crossbar, peaks)
            operands = [
                _snapped(x, x_range, crossbar.input_bits, crossbar.input_range),
                _snapped(kernel, w_range, crossbar.weight_bits, crossbar.weight_range),
            ]
            with tf.GradientTape() as tape:
                tape.watch(operands)
                outputs = window.float_product(*operands)
            to_x, to_kernel = tape.gradient(outputs, operands, tf.convert_to_tensor(upstream))
            return (
                _unless_clipped(to_x, x, crossbar.input_range),
                _unless_clipped(to_kernel, kernel, crossbar.weight_range),
            )

        operands = tf.stop_gradient(x), tf.stop_gradient(kernel)
        return forward(*operands, window, crossbar, peaks), backward

    return product(x, kernel)


def multiply(x: tf.Tensor, kernel: tf.Tensor, window: Window, crossbar: Crossbar) -> tf.Tensor:
    """`window.float_product(x, kernel)` as a crossbar makes it. Every kind of layer ends here."""
    channels_first = crossbar.row_order == "channels_first" and math.prod(window.size) > 1
    per_vector = crossbar.range_per == "vector" and crossbar.input_range is None
    if window.rank == 2 and not channels_first and not per_vector:
        return _trainable(x, kernel, window, crossbar, None)
    vectors = window.unrolled(x, channels_first)
    examples, count, _, rows = shape_of(vectors)
    if per_vector:
        vectors, peaks = tf.reshape(vectors, [examples * count, 1, 1, rows]), None
    else:  # The patches may miss the largest input.
        peaks = _codes.range_of(tf.stop_gradient(x), None, list(range(1, x.shape.rank)))
        peaks = tf.reshape(peaks, [examples])
    matrix = window.unrolled_kernel(kernel, channels_first)
    outputs = _trainable(vectors, matrix, Window(groups=window.groups), crossbar, peaks)
    return tf.reshape(outputs, window.output_shape(x, kernel))


def _matrix(name: str, codes: Any) -> tf.Tensor:
    codes = tf.convert_to_tensor(codes)
    if not codes.dtype.is_integer:
        raise TypeError(f"`{name}` must hold integers, got {codes.dtype.name}.")
    if codes.shape.rank != 2:
        raise ValueError(f"`{name}` must be a matrix, got shape {codes.shape}.")
    if codes.dtype == tf.uint64:
        codes = tf.minimum(codes, 2**63 - 1)  # The cast must not wrap a bad code into range.
    return tf.cast(codes, tf.int64)


def _within(name: str, codes: tf.Tensor, low: int, high: int) -> tf.Tensor:
    """Whether the codes are in range. Outside XLA, it raises unless they are."""
    least, most = tf.reduce_min(codes), tf.reduce_max(codes)
    valid = (least >= low) & (most <= high)
    if in_xla():
        return valid
    message = [f"`{name}` must be from {low} to {high}, got", tf.where(least < low, least, most)]
    with tf.control_dependencies([tf.debugging.Assert(valid, message)]):
        return tf.identity(valid)


@tf.autograph.experimental.do_not_convert
def integer_matmul(x_codes: Any, w_codes: Any, crossbar: Crossbar | None = None) -> tf.Tensor:
    """Multiplies integer matrices as the crossbar does, bit for bit.

    1. The `in` axis is cut into tiles of `rows`.
    2. Positive weights go to one array, the magnitudes of negative weights to another.
    3. Each magnitude is cut into `ceil((weight_bits - 1) / cell_bits)` slices.
    4. The inputs are streamed. With `dac_bits=1`: the bits of two's complement, the top one
       weighing negatively. With more: positive and negative inputs in two passes, `dac_bits` of
       the magnitude a cycle.
    5. Each tile, array, slice, cycle and column has a sum `s`, of which the ADC returns
       `clip(round_half_even(s / adc_step), 0, 2**adc_bits - 1) * adc_step`.
    6. These are shifted and added, and the negative array is subtracted.

    With a device, `adc_bits=None` and `adc_step=1`, step 5 does not round. With
    `fill_from="top"`, step 3 first shifts the magnitudes up to fill their slices, and the total is
    shifted back. Either way the total is then rounded once, half to even.

    A code out of range raises `tf.errors.InvalidArgumentError`. XLA cannot raise, so there it
    makes every result `-2**63`, which no product is.

    Args:
        x_codes: `[batch, in]` integers, of magnitude at most `2**(input_bits - 1) - 1`. With
            `dac_bits=1`, two's complement holds `-2**(input_bits - 1)` too.
        w_codes: `[in, out]` integers, of magnitude at most `2**(weight_bits - 1) - 1`.
        crossbar: The hardware; None is `Crossbar()`. Its ranges play no part. A device without a
            seed is a new chip on each call, or on each trace.

    Returns:
        `[batch, out]`, int64.

    Example:

    >>> x, w = [[1, 1, 1]], [[3], [3], [3]]
    >>> tso.puma.integer_matmul(x, w).numpy().tolist()
    [[9]]
    >>> tso.puma.integer_matmul(x, w, tso.puma.Crossbar(adc_bits=3)).numpy().tolist()
    [[7]]
    """
    crossbar = seeded(as_crossbar(crossbar))
    x, w = _matrix("x_codes", x_codes), _matrix("w_codes", w_codes)
    depths = {x.shape[1], w.shape[0]} - {None}
    if len(depths) != 1:
        raise ValueError(
            "`x_codes` and `w_codes` must be [batch, in] and [in, out] with `in` known, got "
            f"{x.shape} and {w.shape}."
        )
    depth = depths.pop()
    form = Format(crossbar)
    form.check_overflow(depth)
    x, w = tf.ensure_shape(x, [None, depth]), tf.ensure_shape(w, [depth, None])

    totals = _native(x[:, None, None], w[None, None], Window(), form)
    if totals is not None:
        return tf.reshape(totals, [shape_of(x)[0], shape_of(w)[1]])
    x_top, w_top = top_code(crossbar.input_bits), top_code(crossbar.weight_bits)
    x_bottom = -x_top - 1 if form.twos_complement else -x_top
    valid = _within("x_codes", x, x_bottom, x_top) & _within("w_codes", w, -w_top, w_top)
    totals = _steps.product(tf.cast(x, tf.int32)[None], tf.cast(w, tf.int32)[None], form)[0]
    return tf.where(valid, totals, tf.constant(tf.int64.min, tf.int64))
