"""One tensor of weights in bit slices."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._host.patches.widening import held_as
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim.ops._rows import Rows, assign, increase, read
from tf_sparse_optim.optimizers._step.gradient import from_keras
from tf_sparse_optim.puma._training.saturation import Statistics, warn_of_nans
from tf_sparse_optim.puma._training.slice_bank import Bank
from tf_sparse_optim.puma._training.slice_format import SliceFormat, checked_seed, first_stream


class SlicedWeights(tf.Module):
    """Weights held as integer slices, and updated without carries.

    There are `precision / digit_bits` slices, and a weight is

        unit * sum(slices[k] * 2**(digit_bits * k)),    unit = weight_range / 2**(precision - 1).

    A slice of `b` bits holds `-2**(b-1) .. 2**(b-1) - 1`. Its bits above `digit_bits` absorb
    carries until `resolve_carries` passes them on. It lives on one device, `tf.train.Checkpoint`
    saves it, and all methods but `statistics` work in a `tf.function`, also under XLA.

    Args:
        weights: The initial values. They are read back as float32, or as float64 if given so.
        slice_bits: The width of all slices, or of each, least significant first.
        precision: Bits of a weight, with its sign. At most 32.
        digit_bits: Bits of an update that go to each slice.
        weight_range: Sets the unit. None is the power of two at or above twice the largest weight
            (1 for zeros), which `resolve_carries` raises as the weights grow.
        rounding: How a change becomes whole units: "stochastic", or "nearest" with ties to even.
        seed: For stochastic rounding. None draws one.
        name: The module's name.

    Example:

    >>> w = tso.puma.SlicedWeights([0.0], slice_bits=3, precision=4, weight_range=8)
    >>> for _ in range(2):
    ...     w.update([3.0])
    >>> [int(s[0]) for s in w.slices], w.statistics().clipped  # The second 3 did not fit.
    ([3, 0], (1, 0))
    >>> w.resolve_carries()
    >>> [int(s[0]) for s in w.slices], float(w.read()[0])
    ([-1, 1], 3.0)

    Paper: Ankit et al., "PANTHER", 2019, arXiv:1912.11516.
    """

    def __init__(
        self,
        weights: Any,
        slice_bits: int | Sequence[int] = 6,
        precision: int = 16,
        digit_bits: int = 2,
        weight_range: float | None = None,
        rounding: str = "stochastic",
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        refuse_sessions("SlicedWeights")
        super().__init__(name)
        self._format = SliceFormat.checked(
            slice_bits, precision, digit_bits, weight_range, rounding
        )
        stream = first_stream(checked_seed(seed))
        weights = tf.convert_to_tensor(raw(weights))

        def variable(role: str, shape: Any, dtype: tf.DType) -> tf.Variable:
            with held_as(dtype) as held:
                zeros = tf.zeros(shape, held)
                return tf.Variable(zeros, trainable=False, name=f"{self.name}/{role}")

        dtype = tf.float64 if weights.dtype == tf.float64 else tf.float32
        self._weights = variable("weights", weights.shape, dtype)
        self._slices = [
            variable(f"slice_{k}", weights.shape, each)
            for k, each in enumerate(self._format.dtypes)
        ]
        self._range = variable("range", [], tf.float64)
        self._counters = variable("counters", [self._format.counters], tf.int64)
        self._stream = variable("stream", [], tf.int64)
        assign(self._stream, stream)
        self.write(weights)

    @classmethod
    def _copy_of(cls, bank: Bank, seed: int | None) -> "SlicedWeights":
        blank = tf.zeros(bank.weights.shape, bank.weights.dtype)
        copy = cls(blank, **dataclasses.asdict(bank.format), seed=seed)
        # In the variable's own type, which tells whether someone else has set it.
        weights = tf.Variable(read(bank.weights))
        own = dataclasses.replace(copy._bank(), weights=weights)
        for target, source in zip(
            [*own.slices, own.range, own.counters], [*bank.slices, bank.range, bank.counters]
        ):
            assign(target, read(source))
        own.follow(Rows())
        assign(copy._weights, copy._bank().held(Rows()))
        return copy

    def _bank(self) -> Bank:
        state = self._weights, list(self._slices), self._range, self._counters
        return Bank(self._format, self.name, *state)

    @property
    def slices(self) -> list[tf.Tensor]:
        """Least significant first, each in the smallest integer type that holds it."""
        return [tf.cast(read(v), dtype) for v, dtype in zip(self._slices, self._format.dtypes)]

    @property
    def weight_range(self) -> tf.Tensor:
        """The range in use, as float64."""
        return read(self._range)

    @property
    def unit(self) -> tf.Tensor:
        """What 1 in the least significant slice is worth, as float64."""
        return self._bank().unit()

    def read(self) -> tf.Tensor:
        """The slices' value."""
        return read(self._weights)

    @tf.autograph.experimental.do_not_convert
    def write(self, weights: Any) -> None:
        """Replaces the weights, rounded to nearest. What the slices cannot hold saturates."""
        weights = self._tensor("weights", weights, self._weights.shape)
        if tf.executing_eagerly() and not tf.reduce_all(tf.math.is_finite(weights)):
            raise ValueError("`weights` must be finite.")
        assign(self._weights, tf.where(tf.math.is_nan(weights), self.read(), weights))
        assign(self._range, 0)
        self._bank().write()

    @tf.autograph.experimental.do_not_convert
    def update(self, change: Any) -> None:
        """Clips a change, rounds it to units, and adds each digit to its slice, which saturates.

        Args:
            change: A tensor of the weights' shape, or `tf.IndexedSlices`, whose repeated rows are
                summed. It is clipped to `2**precision - 1` units. Where it is NaN the slices stay
                as they were; that is counted, and outside a `tf.function` also warned of.
        """
        if not isinstance(change, tf.IndexedSlices):
            change = self._tensor("change", change, self._weights.shape)
        given = from_keras(change, self._weights)
        with self._reporting_nans(), tf.control_dependencies(given.checks()):
            given = given.summed()
            self._add(given.rows, given.values)

    @tf.autograph.experimental.do_not_convert
    def add_outer(self, x: Any, error: Any, learning_rate: Any) -> None:
        """For each example in turn, `update(-learning_rate * outer(x[i], error[i]))`.

        This is the hardware's own update: each product is sliced, and saturates, by itself.

        Args:
            x: A layer's inputs, `[batch, in]`, for weights of shape `[in, out]`.
            error: The gradient of the loss at the layer's outputs, `[batch, out]`.
            learning_rate: A number or a scalar tensor.
        """
        shape = self._weights.shape
        if shape.rank != 2:
            raise ValueError(f"`add_outer` needs a matrix, and the weights have shape {shape}.")
        x = self._tensor("x", x, tf.TensorShape([None, shape[0]]))
        error = self._tensor("error", error, tf.TensorShape([x.shape[0], shape[1]]))
        error = tf.reshape(error, [tf.shape(x)[0], shape[1]])  # Fails before the first write.
        scaled = -self._tensor("learning_rate", learning_rate, tf.TensorShape([])) * error

        def add(i: tf.Tensor) -> list[tf.Tensor]:
            self._add(Rows(), x[i][:, None] * scaled[i])
            return [i + 1]

        with self._reporting_nans():
            tf.while_loop(lambda i: i < tf.shape(x)[0], add, [tf.constant(0)])

    @tf.autograph.experimental.do_not_convert
    def resolve_carries(self) -> None:
        """Writes each weight back as digits centred on zero, the top slice taking what remains.

        The value is kept, unless the top slice saturates, which counts as an overflow, or the range
        is raised, which rounds to the new unit.
        """
        self._bank().resolve(Rows())

    def statistics(self) -> Statistics:
        """The counts `cells`, `at_limit`, `clipped`, `updates`, `nan_updates` and `overflows`, and
        the shares `saturation`, `clipping`, `mean_saturation` and `mean_clipping`.
        """
        return self._bank().statistics()

    def _add(self, rows: Rows, change: tf.Tensor) -> None:
        self._bank().add(rows, change, read(self._stream))
        increase(self._stream, 1)

    def _tensor(self, name: str, value: Any, shape: tf.TensorShape) -> tf.Tensor:
        dtype = self._weights.dtype
        tensor = tf.cast(tf.convert_to_tensor(raw(value), dtype_hint=dtype), dtype)
        if not tensor.shape.is_compatible_with(shape):
            raise ValueError(f"`{name}` must have shape {shape}, got {tensor.shape}.")
        return tf.ensure_shape(tensor, shape)

    @contextlib.contextmanager
    def _reporting_nans(self) -> Iterator[None]:
        before = self._bank().nan_updates() if tf.executing_eagerly() else None
        yield
        if before is not None:
            warn_of_nans(self.name, self._bank().nan_updates() - before)
