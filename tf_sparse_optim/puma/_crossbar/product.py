"""The crossbar product on either path, and its straight-through gradient."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.native import _library
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.puma._crossbar import codes as _codes
from tf_sparse_optim.puma._crossbar import measured as _measured
from tf_sparse_optim.puma._crossbar import steps as _steps
from tf_sparse_optim.puma._crossbar.chip import Backward, Chip, normals
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, as_crossbar, seeded, top_code
from tf_sparse_optim.puma._crossbar.window import Window, shape_of


def _native(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, form: Format, peaks: tf.Tensor | None = None
) -> tf.Tensor | None:
    """The result of the native op, or None where it cannot run."""
    ops = None if form.measured else kernels(x, kernel)
    if ops is None:
        return None
    c, chip = form.crossbar, form.chip
    fresh = [tf.cast(it, tf.float64) for it in (chip.seed, chip.strength) if chip.is_fresh]
    outputs = ops.tso_crossbar(
        x,
        kernel,
        ranges=np.array([c.input_range or 0.0, c.weight_range or 0.0]),
        normals=np.zeros(0, np.int16) if form.ideal else normals(),
        read_seed=tf.random.uniform([], 0, 2**62, tf.int64) if form.read_noise else 0,
        peaks=np.zeros(0) if peaks is None else peaks,
        fresh=[tf.stack(fresh)] if fresh else [],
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
        chip_seed=0 if fresh else chip.seed,
        threads=_library.threads(),
    )
    if not tf.executing_eagerly():
        shape = window.output_shape(x, kernel)
        outputs.set_shape([size if isinstance(size, int) else None for size in shape])
    return outputs


def input_range(x: tf.Tensor, fixed: float | None, peaks: tf.Tensor | None) -> tf.Tensor:
    """Of each example."""
    return _codes.range_of(x if peaks is None else peaks[:, None, None, None], fixed, [1, 2, 3])


def ranges(
    x: tf.Tensor, kernel: tf.Tensor, crossbar: Crossbar, peaks: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The range of each example, and of the kernel."""
    x_range = input_range(x, crossbar.input_range, peaks)
    return x_range, _codes.range_of(kernel, crossbar.weight_range)


def _weight_codes(kernel: tf.Tensor, window: Window, crossbar: Crossbar) -> tf.Tensor:
    w_range = _codes.range_of(kernel, crossbar.weight_range)
    return window.matrices(_codes.encode(kernel, w_range, crossbar.weight_bits))


def forward(
    x: tf.Tensor,
    kernel: tf.Tensor,
    window: Window,
    crossbar: Crossbar,
    peaks: tf.Tensor | None,
    chip: Chip | None = None,
) -> tf.Tensor:
    """Quantizes float32 or float64 images and a kernel, multiplies them, and scales the result.

    `peaks`, if given, stand in for the largest magnitude of each example.
    """
    form = Format(crossbar, chip)
    outputs = _native(x, kernel, window, form, peaks)
    if outputs is not None:
        return outputs

    def program(kernel: tf.Tensor, chip: Chip) -> Sequence[tf.Tensor]:
        codes = _weight_codes(kernel, window, crossbar)
        return _measured.program(codes, Format(crossbar, chip), kernel.dtype)

    x_range, w_range = ranges(x, kernel, crossbar, peaks)
    vectors = window.vectors(_codes.encode(x, x_range, crossbar.input_bits))
    if form.measured:
        totals = _measured.product(vectors, form.chip.programmed(kernel, program), form)
    else:
        totals = _steps.product(vectors, _weight_codes(kernel, window, crossbar), form)
    totals = tf.reshape(tf.transpose(totals, [1, 0, 2]), window.output_shape(x, kernel))
    unit = 1 / (float(top_code(crossbar.input_bits)) * top_code(crossbar.weight_bits))
    return tf.cast(tf.cast(totals, tf.float64) * (x_range * w_range * unit), x.dtype)


def _unless_clipped(gradient: tf.Tensor, value: tf.Tensor, limit: float | None) -> tf.Tensor:
    if limit is None:
        return gradient
    return tf.where(tf.abs(value) > limit, tf.zeros((), gradient.dtype), gradient)


def straight_through(
    x: tf.Tensor,
    kernel: tf.Tensor,
    window: Window,
    outputs: tf.Tensor,
    as_used: Callable[[], Sequence[tf.Tensor]],
    limits: Sequence[float | None],
    chip: Chip,
) -> tf.Tensor:
    """The outputs, with the gradients of the float product of the operands `as_used`."""

    @tf.custom_gradient
    def product(x: tf.Tensor, kernel: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, None]:
            # Themselves straight-through, for whoever differentiates a gradient.
            operands = [
                tf.stop_gradient(used) + _unless_clipped(it - tf.stop_gradient(it), it, limit)
                for used, it, limit in zip(as_used(), (x, kernel), limits)
            ]
            with tf.GradientTape() as tape:
                tape.watch(operands)
                in_float = window.float_product(*operands)
            error = tf.convert_to_tensor(upstream)
            gradients = tape.gradient(in_float, operands, error)
            to_x, to_kernel = map(_unless_clipped, gradients, (x, kernel), limits)
            if chip.listener:
                chip.listener(Backward(window, operands[0], error, to_kernel))
            return to_x, to_kernel, None

        return tf.identity(outputs), backward

    return product(x, kernel, tf.stop_gradient(outputs))


def trainable(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, crossbar: Crossbar, peaks: Any, chip: Chip
) -> tf.Tensor:
    """`forward`, with the gradients of the float product of the quantized operands."""
    operands = tf.stop_gradient(x), tf.stop_gradient(kernel)

    def as_used() -> Sequence[tf.Tensor]:
        bits = crossbar.input_bits, crossbar.weight_bits
        return list(map(_codes.snap, operands, ranges(*operands, crossbar, peaks), bits))

    outputs = forward(*operands, window, crossbar, peaks, chip)
    limits = crossbar.input_range, crossbar.weight_range
    return straight_through(x, kernel, window, outputs, as_used, limits, chip)


def _peaks(x: tf.Tensor, fixed: float | None = None) -> tf.Tensor:
    """The range of each entry of the first axis."""
    peaks = _codes.range_of(tf.stop_gradient(x), fixed, list(range(1, x.shape.rank)))
    return tf.reshape(peaks, shape_of(x)[:1])


def multiply(
    x: tf.Tensor,
    kernel: tf.Tensor,
    window: Window,
    design: Any,
    chip: Chip,
    product: Callable[..., tf.Tensor],
    learned: tf.Tensor | None = None,
) -> tf.Tensor:
    """`window.float_product(x, kernel)` on a design of either kind. Every layer ends here.

    `product` is that kind's `trainable`. A `learned` range above 0 replaces the design's.
    """
    channels_first = design.row_order == "channels_first" and math.prod(window.size) > 1
    per_vector = design.range_per == "vector" and design.input_range is None
    given, shape, peaks = x, window.output_shape(x, kernel), None
    is_unrolled = window.rank != 2 or channels_first or per_vector
    if is_unrolled:
        x = window.unrolled(x, channels_first)
        examples, count, _, rows = shape_of(x)
        if per_vector:
            x = given = tf.reshape(x, [examples * count, 1, 1, rows])
        else:  # The patches may miss the largest input.
            peaks = _peaks(given)
        kernel = window.unrolled_kernel(kernel, channels_first)
        window = Window(groups=window.groups)
    if learned is not None:
        own, learned = _peaks(given, design.input_range), tf.cast(learned, tf.float64)
        peaks = tf.where((learned > 0) & ~tf.math.is_nan(own), tf.stop_gradient(learned), own)
        design = dataclasses.replace(design, input_range=None)
    outputs = product(x, kernel, window, design, peaks, chip)
    return tf.reshape(outputs, shape) if is_unrolled else outputs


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
    x, w = tf.cast(x, tf.int32)[None], tf.cast(w, tf.int32)[None]
    if form.measured:
        totals = _measured.product(x, _measured.program(w, form, tf.float32), form)
    else:
        totals = _steps.product(x, w, form)
    return tf.where(valid, totals[0], tf.constant(tf.int64.min, tf.int64))
