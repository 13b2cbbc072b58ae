"""The arithmetic of slices, with TensorFlow's ops or with custom_ops/slices/slices.cc."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._rounding import _scramble
from tf_sparse_optim.ops._rows import Rows
from tf_sparse_optim.puma._training.slice_format import SliceFormat

Result = tuple[tf.Tensor, tf.Tensor]  # The rows' new weights, and what to add to the counters.


@dataclasses.dataclass(frozen=True)
class Slices:
    """Some rows of a variable's slices, whose float64 `unit` gives weights of type `dtype`."""

    format: SliceFormat
    variables: list[Any]
    rows: Rows
    unit: tf.Tensor
    dtype: tf.DType
    name: str

    def read(self) -> tf.Tensor:
        if self._ops():
            return self._natively("read")[0]
        return self._weights(self._value(self._read()))

    def add(self, change: tf.Tensor, stream: tf.Tensor) -> Result:
        """Adds a change's digits to their slices. An int64 `stream` picks the random bits."""
        if self._ops():
            return self._natively("add", change, stream=stream)
        change = self.rows.zero_others(tf.cast(change, tf.float64))
        is_nan = tf.math.is_nan(change)
        units = tf.abs(tf.where(is_nan, tf.zeros_like(change), change)) * (1 / self.unit)
        units = tf.minimum(units, 2.0**self.format.precision - 1)
        if self.format.rounding == "stochastic":
            units += self._dither(stream)
        magnitude = tf.cast(tf.round(units), self.format.sum_dtype)
        sign = 1 - 2 * tf.cast(change < 0, magnitude.dtype)
        new, clipped = [], []
        for old, shift, limits in zip(self._read(), self.format.shifts, self.format.limits):
            total = old + sign * self._digit(magnitude, shift)
            new.append(_clip(total, *limits))
            clipped.append(tf.not_equal(new[-1], total))
        self._store(new)
        counts = self._counts(clipped, updates=magnitude > 0, nans=is_nan)
        return self._weights(self._value(new)), counts

    def resolve(self) -> Result:
        """Writes each cell's value back as centred digits."""
        if self._ops():
            return self._natively("resolve")
        *lower, top = self._centred(self._value(self._read()))
        new = [*lower, _clip(top, *self.format.limits[-1])]
        self._store(new)
        return self._weights(self._value(new)), self._counts(overflows=tf.not_equal(new[-1], top))

    def write(self, weights: tf.Tensor, old_unit: tf.Tensor) -> Result:
        """Makes `weights` the value of slices that were written in `old_unit`.

        A cell that holds its weight already, or is given NaN, keeps its value, which may be finer
        than `dtype`. Unless the unit changes it keeps its digits too.
        """
        if self._ops():
            return self._natively("write", weights, old_unit=old_unit)
        old = self._read()
        exact = tf.cast(self._value(old), tf.float64) * old_unit
        is_nan = tf.math.is_nan(weights)
        is_held = is_nan | tf.equal(weights, self._narrowed(exact))
        units = tf.round(tf.where(is_held, exact, tf.cast(weights, tf.float64)) * (1 / self.unit))
        reach = 2 ** (self.format.slice_bits[-1] - 1 + self.format.shifts[-1])
        low, high = -reach - self.format.offset, reach - 1 - self.format.offset
        held = _clip(units, max(low, -(2**52)), min(high, 2**52))
        skips = is_held & tf.equal(old_unit, self.unit)
        digits = self._centred(tf.cast(held, self.format.sum_dtype))
        new = [tf.where(skips, *pair) for pair in zip(old, digits)]
        self._store(new)
        counts = self._counts(nans=is_nan, overflows=~skips & tf.not_equal(held, units))
        return self._weights(self._value(new)), counts

    def _ops(self) -> Any:
        is_plain = self.rows.keep is None and self.dtype in (tf.float32, tf.float64)
        return kernels(*self.variables) if is_plain else None

    def _natively(
        self, action: str, given: Any = None, old_unit: Any = None, stream: Any = 0
    ) -> Result:
        ids, shape = self.rows.ids, self.variables[0].shape
        weights, counts = self._ops().tso_slices(
            [variable.handle for variable in self.variables],
            tf.zeros([], self.dtype) if given is None else given,
            self.unit,
            self.unit if old_unit is None else old_unit,
            stream,
            [] if ids is None else [ids],
            action=action,
            digit_bits=self.format.digit_bits,
            slice_bits=self.format.slice_bits,
            stochastic=self.format.rounding == "stochastic",
            variable=self.name,
            threads=threads(),
        )
        weights.set_shape(shape if ids is None else ids.shape.concatenate(shape[1:]))
        counts.set_shape([self.format.counters])
        return weights, counts

    def _read(self) -> list[tf.Tensor]:
        return [self.rows.read(variable, self.format.sum_dtype) for variable in self.variables]

    def _store(self, slices: list[tf.Tensor]) -> None:
        for variable, values in zip(self.variables, slices):
            self.rows.write(variable, values)

    def _value(self, slices: list[tf.Tensor]) -> tf.Tensor:
        return tf.add_n([each * 2**shift for each, shift in zip(slices, self.format.shifts)])

    def _weights(self, value: tf.Tensor) -> tf.Tensor:
        return self._narrowed(tf.cast(value, tf.float64) * self.unit)

    def _narrowed(self, exact: tf.Tensor) -> tf.Tensor:
        # Devices disagree on whether float64 becomes a half in one rounding or in two.
        return exact if self.dtype == tf.float64 else tf.cast(tf.cast(exact, "float32"), self.dtype)

    def _digit(self, value: tf.Tensor, shift: int) -> tf.Tensor:
        mask = tf.constant(2**self.format.digit_bits - 1, value.dtype)
        return tf.bitwise.bitwise_and(tf.bitwise.right_shift(value, shift), mask)

    def _centred(self, value: tf.Tensor) -> list[tf.Tensor]:
        *lower, top = self.format.shifts
        value, half = value + self.format.offset, 2 ** (self.format.digit_bits - 1)
        return [*(self._digit(value, s) - half for s in lower), tf.bitwise.right_shift(value, top)]

    def _dither(self, stream: tf.Tensor) -> tf.Tensor:
        """Uniform in (-1/2, 1/2), and coarse enough to add exactly to any 32-bit integer."""
        places = tf.cast(self.rows._places(self.variables[0]), tf.uint32)
        bits = tf.bitwise.right_shift(_scramble(places + _scramble(tf.cast(stream, tf.uint32))), 12)
        return tf.cast(bits, tf.float64) * 2.0**-20 + (2.0**-21 - 0.5)

    def _counts(
        self, clipped: Any = None, updates: Any = None, nans: Any = None, overflows: Any = None
    ) -> tf.Tensor:
        def count(flags: tf.Tensor | None) -> tf.Tensor:
            if flags is None:
                return tf.constant(0, tf.int64)
            return tf.reduce_sum(self.rows.zero_others(tf.cast(flags, tf.int64)))

        clipped = clipped or [None] * len(self.variables)
        return tf.stack([count(flags) for flags in (*clipped, updates, nans, overflows)])


def _clip(x: tf.Tensor, low: int, high: int) -> tf.Tensor:
    return tf.minimum(tf.maximum(x, tf.constant(low, x.dtype)), tf.constant(high, x.dtype))
