"""Keeps a float variable, its slices and their range in step."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._rows import Rows, assign, increase, read
from tf_sparse_optim.puma._training.saturation import Statistics
from tf_sparse_optim.puma._training.slice_format import LEAST_RANGE, MOST_RANGE, SliceFormat
from tf_sparse_optim.puma._training.slice_paths import Result, Slices

_FRACTION = 2**52 - 1  # The bits of a float64 below its exponent.


@dataclasses.dataclass(frozen=True)
class Bank:
    """One replica's variables.

    Attributes:
        weights: Holds the slices' value, unless someone else has set it since.
        range: A float64 scalar, 0 until the slices are first written.
        counters: See `SliceFormat.counters`.
    """

    format: SliceFormat
    name: str
    weights: Any
    slices: list[Any]
    range: Any
    counters: Any

    def unit(self) -> tf.Tensor:
        return read(self.range) * 2.0 ** (1 - self.format.precision)

    def held(self, rows: Rows) -> tf.Tensor:
        """The slices' value."""
        return self._slices(rows).read()

    def write(self) -> None:
        """Writes all slices from the weights, in the range that suits them."""
        old_unit = self.unit()
        assign(self.range, self.format.weight_range or self._range_needed())
        self._write_rows(Rows(), old_unit)

    def follow(self, rows: Rows) -> tf.Tensor:
        """Takes in whatever someone else has set in these rows, and returns their weights."""

        def take_in() -> tf.Tensor:
            if rows.is_all:
                self.write()
            else:
                needs_all = is_blank | self._has_outgrown(rows)
                tf.cond(needs_all, self.write, lambda: self._write_rows(rows, self.unit()))
            return rows.read(self.weights)

        # Slices that were restored from another fixed range count as blank.
        held, fixed, current = self.held(rows), self.format.weight_range, read(self.range)
        is_blank = tf.equal(current, 0) if fixed is None else tf.not_equal(current, fixed)
        differs = rows.zero_others(tf.not_equal(rows.read(self.weights), held))
        return tf.cond(is_blank | tf.reduce_any(differs), take_in, lambda: held)

    def add(self, rows: Rows, change: tf.Tensor, stream: tf.Tensor) -> None:
        self._keep(rows, self._slices(rows).add(change, stream))

    def resolve(self, rows: Rows) -> None:
        """A carry resolution step, in a larger range if the weights have grown."""

        def resolve_rows() -> None:
            if not rows.is_all:  # Someone may have set those that earlier steps touched.
                self._write_rows(rows, self.unit())
            self._keep(rows, self._slices(rows).resolve())

        if self.format.weight_range is None:
            tf.cond(self._has_outgrown(rows), self.write, resolve_rows)
        else:
            resolve_rows()

    def nan_updates(self) -> int:
        return int(read(self.counters).numpy()[-2])

    def statistics(self) -> Statistics:
        at_limit = []
        for variable, (low, high) in zip(self.slices, self.format.limits):
            values = read(variable).numpy()
            at_limit.append(int((values == low).sum() + (values == high).sum()))
        *clipped, updates, nans, overflows = read(self.counters).numpy().tolist()
        cells = math.prod(self.weights.shape)
        return Statistics(cells, tuple(at_limit), tuple(clipped), updates, nans, overflows)

    def _slices(self, rows: Rows) -> Slices:
        return Slices(self.format, self.slices, rows, self.unit(), self.weights.dtype, self.name)

    def _write_rows(self, rows: Rows, old_unit: tf.Tensor) -> None:
        self._keep(rows, self._slices(rows).write(rows.read(self.weights), old_unit))

    def _keep(self, rows: Rows, result: Result) -> None:
        Table.of(self.weights).write(rows, result[0])
        increase(self.counters, result[1])

    def _has_outgrown(self, rows: Rows) -> tf.Tensor:
        if self.format.weight_range is not None:
            return tf.constant(False)
        peak = tf.cast(largest_magnitude(rows, self.weights), tf.float64)
        return tf.minimum(2 * peak, MOST_RANGE) > read(self.range)

    def _range_needed(self) -> tf.Tensor:
        """The power of two at or above twice the largest finite weight, or 1 for zeros."""
        peak = tf.cast(largest_magnitude(Rows(), self.weights), tf.float64)
        bits = tf.bitcast(tf.clip_by_value(2 * peak, LEAST_RANGE, MOST_RANGE), tf.int64)
        power = tf.bitwise.bitwise_and(bits + _FRACTION, tf.constant(~_FRACTION, tf.int64))
        return tf.where(peak > 0, tf.bitcast(power, tf.float64), 1)


def largest_magnitude(rows: Rows, variable: Any) -> tf.Tensor:
    """Among the finite weights of these rows, or 0."""
    sizes = rows.zero_others(tf.abs(rows.read(variable)))
    zero = tf.zeros([], sizes.dtype)
    return tf.maximum(tf.reduce_max(tf.where(sizes < math.inf, sizes, zero)), zero)
