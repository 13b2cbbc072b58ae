"""A variable's gradient, and the checks that come before a step."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute import Pairs, key_of, local
from tf_sparse_optim._host.keras_api import path_of
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.ops._duplicates import distinct, sum_duplicates
from tf_sparse_optim.ops._rows import Rows


@dataclasses.dataclass(frozen=True)
class Gradient:
    """`values` for `rows` of `variable`, in the working precision.

    Until `is_summed`, the ids are a vector that may repeat, and of either integer type.
    """

    variable: Any
    values: tf.Tensor
    rows: Rows = dataclasses.field(default_factory=Rows)
    is_summed: bool = True

    @property
    def name(self) -> str:
        return path_of(self.variable)

    @property
    def weights(self) -> Any:
        return local(self.variable)

    @property
    def is_sparse(self) -> bool:
        return not self.rows.is_all

    def with_values(self, values: tf.Tensor) -> "Gradient":
        return dataclasses.replace(self, values=values)

    def touched(self) -> Rows:
        if self.is_summed:
            return self.rows
        return Rows(distinct(valid_ids(self.rows.ids, self.variable.shape[0]))[0])

    def summed(self) -> "Gradient":
        if self.is_summed:
            return self
        ids, sums = sum_duplicates(valid_ids(self.rows.ids, self.variable.shape[0]), self.values)
        return Gradient(self.variable, Rows(ids).zero_others(sums), Rows(ids))

    def densified(self) -> "Gradient":
        if self.rows.ids is None:
            return Gradient(self.variable, self.values)
        rows = tf.constant(self.variable.shape[0], tf.int64)
        return Gradient(
            self.variable, tf.math.unsorted_segment_sum(self.values, self.rows.ids, rows)
        )

    def for_keras(self) -> tf.Tensor | tf.IndexedSlices:
        values, ids = tf.cast(self.values, self.weights.dtype), self.rows.ids
        if ids is None:
            return values
        if self.is_summed and in_xla():  # Padding becomes zeros for a row that is touched anyway.
            ids = tf.where(ids < 0, tf.reduce_max(ids), ids)
        return tf.IndexedSlices(values, ids, tf.constant(tuple(self.variable.shape), tf.int64))

    def checks(self) -> list[Any]:
        """Ops that fail if the ids or the shape do not fit. Whatever writes must depend on them."""
        expected, ids = list(self.variable.shape), self.rows.ids
        checks = [] if ids is None else [check_ids(ids, expected[0], self.name)]
        is_static = self.values.shape.is_fully_defined() and (
            ids is None or ids.shape[0] is not None
        )
        if not is_static and not in_xla():
            if ids is not None:
                expected[0] = tf.size(ids, tf.int64)
            shape, expected = tf.shape(self.values, tf.int64), tf.stack(expected)
            expected = tf.cast(expected, tf.int64)
            message = [f"The gradient of `{self.name}` must have shape", expected, "got", shape]
            fits = tf.reduce_all(tf.equal(shape, expected, name="fits"))
            checks.append(tf.raw_ops.Assert(condition=fits, data=message, summarize=8))
        return checks


def check_ids(ids: tf.Tensor, rows: int, name: str) -> Any:
    """An op that fails unless all ids are rows of the variable. XLA drops it."""
    if in_xla():
        return tf.no_op()
    ids, flip = tf.cast(ids, tf.int64), tf.bitwise.invert
    low, high = flip(tf.reduce_max(flip(ids))), tf.reduce_max(ids)  # A GPU has no int64 minimum.
    data = [f"Ids of `{name}` must be in [0, {rows}), got", tf.where(low < 0, low, high)]
    return tf.raw_ops.Assert(condition=(low >= 0) & (high < rows), data=data)


def valid_ids(ids: tf.Tensor, rows: int) -> tf.Tensor:
    """int64 ids. Under XLA, where nothing can raise, those out of range become padding."""
    ids = tf.cast(ids, tf.int64)
    return tf.where((ids >= 0) & (ids < rows), ids, -tf.ones_like(ids)) if in_xla() else ids


def from_keras(gradient: Any, variable: Any) -> Gradient:
    """Raises if what is known of the gradient while tracing does not fit the variable."""
    name, shape, dtype = path_of(variable), tf.TensorShape(variable.shape), working_dtype(variable)
    if not isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(tf.convert_to_tensor(gradient, dtype_hint=dtype), dtype)
        _require_shape(name, shape, values.shape)
        return Gradient(variable, tf.ensure_shape(values, shape) if not values.shape else values)
    ids = tf.convert_to_tensor(gradient.indices)
    values = tf.cast(tf.convert_to_tensor(gradient.values, dtype_hint=dtype), dtype)
    if ids.dtype not in (tf.int32, tf.int64):
        raise TypeError(f"Ids of `{name}` must be int32 or int64, got {ids.dtype.name}.")
    if shape.rank == 0:
        raise ValueError(f"'{name}' is a scalar, so its gradient cannot be sparse.")
    _require_shape(name, ids.shape.concatenate(shape[1:]), values.shape)
    if ids.shape.rank != 1 or values.shape.rank is None:
        ids = tf.reshape(ids, [-1])
        values = tf.reshape(values, [tf.size(ids), *shape[1:]])
    return Gradient(variable, values, Rows(ids), is_summed=False)


def _require_shape(name: str, expected: tf.TensorShape, got: tf.TensorShape) -> None:
    if not got.is_compatible_with(expected):
        raise ValueError(f"The gradient of `{name}` must have shape {expected}, got {got}.")


def collect(pairs: Pairs) -> list[Gradient]:
    """One gradient for each variable. Those of a variable that is listed twice add up."""
    found: dict[str, Gradient] = {}
    for pair in pairs:
        new = from_keras(*pair)
        old = found.get(key_of(new.variable))
        if old is not None and old.is_sparse and new.is_sparse:
            ids = tf.concat([tf.cast(g.rows.ids, tf.int64) for g in (old, new)], axis=0)
            new = Gradient(new.variable, tf.concat([old.values, new.values], 0), Rows(ids), False)
        elif old is not None:
            with tf.control_dependencies(old.checks() + new.checks()):
                new = Gradient(new.variable, old.densified().values + new.densified().values)
        found[key_of(new.variable)] = new
    return list(found.values())
