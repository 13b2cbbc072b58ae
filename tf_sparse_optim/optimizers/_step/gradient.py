"""A variable's gradient, and the checks that come before a step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import Pairs, key_of, local
from tf_sparse_optim._host.distribute.workers import split_of
from tf_sparse_optim._host.keras_api import Variable, path_of
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._bags import Bags
from tf_sparse_optim.ops._checks import check_ids, valid_ids
from tf_sparse_optim.ops._duplicates import rows_of, sum_duplicates
from tf_sparse_optim.ops._pooled import Pooled, PooledSlices, as_pooled
from tf_sparse_optim.ops._rows import Rows


@dataclasses.dataclass(frozen=True)
class Gradient:
    """`values` for `rows` of `variable`, in the working precision.

    The native ops take it as it is. Anyone else calls `summed`, `densified` or `for_keras` first.

    Attributes:
        is_summed: Until then the ids are a vector that may repeat, and of either integer type.
        was_dense: Whether it was accumulated from dense gradients, whatever its `rows`.
        pooled: If given, `values` is its `matrix`.
        accumulator: If given, the rows are in this variable, and `values` is empty.
        scale: Each row's sum has yet to be multiplied by this float64,
        bound: and then to be clipped to plus and minus this.
        skips: Whether an infinity must stay one all the same, to be skipped.
        is_real: For a variable that the last of a step's calls left out: whether another had it.
    """

    variable: Variable
    values: tf.Tensor
    rows: Rows = dataclasses.field(default_factory=Rows)
    is_summed: bool = True
    was_dense: bool = False
    pooled: Pooled | None = None
    accumulator: tf.Variable | None = None
    scale: tf.Tensor | None = None
    bound: tf.Tensor | float | None = None
    skips: bool = False
    is_real: tf.Tensor | None = None

    @staticmethod
    def empty(variable: Variable) -> "Gradient":
        return Gradient(variable, tf.zeros([0]), Rows(tf.zeros([0], tf.int64)))

    @property
    def name(self) -> str:
        return path_of(self.variable)

    @property
    def table(self) -> Table:
        return Table.of(self.variable)

    @property
    def weights(self) -> tf.Variable:
        return local(self.variable)

    @property
    def is_sparse(self) -> bool:
        return not (self.rows.is_all or self.was_dense)

    @property
    def place(self) -> tuple[bool, str, bool]:
        """What the gradients that one native op takes have in common."""
        return self.is_sparse, self.weights.device, split_of(self.variable) is None

    @property
    def is_plain(self) -> bool:
        """Whether it is dense or has only ids, as the native ops need."""
        return self.rows.keep is None and self.is_sparse == (self.rows.ids is not None)

    @property
    def has_static_shape(self) -> bool:
        ids = self.rows.ids
        return self.values.shape.is_fully_defined() and (
            ids is None or ids.shape.is_fully_defined()
        )

    def if_real(self, work: Callable[[], tf.Tensor]) -> tf.Tensor:
        if self.is_real is None:
            return work()
        return tf.cond(self.is_real, work, lambda: tf.constant(0, tf.int64))

    def with_values(self, values: tf.Tensor) -> "Gradient":
        return dataclasses.replace(self, values=values)

    def times(self, factor: tf.Tensor) -> "Gradient":
        factor = tf.convert_to_tensor(factor, tf.float64)
        return dataclasses.replace(
            self, scale=factor if self.scale is None else self.scale * factor
        )

    @property
    def given_ids(self) -> tf.Tensor | None:
        """In any shape, and with any padding."""
        return self.pooled.bags.ids if self.pooled else self.rows.ids

    def touched(self) -> Rows:
        return self.rows if self.is_summed else rows_of(self.rows.ids, self.variable)

    def summed(self) -> "Gradient":
        """With a row of `values` for each of its `rows`, and nothing left to do."""
        rows, values = self.rows, self.values
        if self.pooled and not in_xla():
            ids, values = self.pooled.bags.sums(self.pooled.per_bag)
            rows = Rows(ids)
        elif not self.is_summed:
            values = self.pooled.bags.spread(self.pooled.per_bag) if self.pooled else values
            ids, values = sum_duplicates(valid_ids(rows.ids, self.variable.shape[0]), values)
            values = (rows := Rows(ids)).zero_others(values)
        elif self.accumulator is not None:
            values = rows.read(self.accumulator)
        if self.scale is not None:
            # In two factors, as the one that brings a huge norm down would be flushed to zero.
            first = tf.maximum(self.scale, 2.0**-60)
            values = (
                values * tf.cast(first, values.dtype) * tf.cast(self.scale / first, values.dtype)
            )
        if self.bound is not None:
            bound = tf.cast(tf.convert_to_tensor(self.bound, tf.float64), values.dtype)
            clipped = tf.clip_by_value(values, -bound, bound)
            values = tf.where(tf.math.is_finite(values), clipped, values) if self.skips else clipped
        return Gradient(self.variable, values, rows, True, self.was_dense, is_real=self.is_real)

    def densified(self) -> "Gradient":
        values, ids = (summed := self.summed()).values, summed.rows.ids
        if ids is not None:
            values = tf.math.unsorted_segment_sum(
                values, ids, tf.cast(self.variable.shape[0], tf.int64)
            )
        return Gradient(self.variable, values, is_real=self.is_real)

    def for_keras(self) -> tf.Tensor | tf.IndexedSlices:
        shape = tf.constant(tuple(self.variable.shape), tf.int64)
        if self.pooled and self.bound is None:
            return PooledSlices(self.pooled, shape, self.weights.dtype, self.scale)
        is_ready = self.scale is None and self.bound is None and self.accumulator is None
        ready = self if is_ready else self.summed()
        values, ids = tf.cast(ready.values, self.weights.dtype), ready.rows.ids
        if ids is None:
            return values
        if ready.is_summed and in_xla():  # Padding becomes zeros for a row that is touched anyway.
            ids = tf.where(ids < 0, tf.reduce_max(ids), ids)
        return tf.IndexedSlices(values, ids, shape)

    def checks(self) -> list[Any]:
        """Ops that fail if the ids or the shape do not fit. Whatever writes must depend on them."""
        expected, ids = list(self.variable.shape), self.rows.ids
        if self.pooled and self.pooled.checked_for == expected[0]:
            return [self.given_ids]
        if ids is not None and in_xla():
            ids = tf.cast(ids, tf.int64)
            self.table.faults.note(self.variable, ids, (ids < -1) | (ids >= expected[0]), self.name)
        checks = [] if ids is None else [check_ids(ids, expected[0], self.name)]
        if not (self.has_static_shape or self.pooled or in_xla()):
            if ids is not None:
                expected[0] = tf.size(ids, tf.int64)
            shape, expected = tf.shape(self.values, tf.int64), tf.stack(expected)
            expected = tf.cast(expected, tf.int64)
            message = [f"The gradient of `{self.name}` must have shape", expected, "got", shape]
            fits = tf.reduce_all(tf.equal(shape, expected, name="fits"))
            checks.append(tf.raw_ops.Assert(condition=fits, data=message, summarize=8))
        return checks


def _of_bags(variable: Variable, pooled: Pooled) -> Gradient:
    pooled = dataclasses.replace(pooled, matrix=tf.cast(pooled.matrix, working_dtype(variable)))
    rows = Rows(pooled.bags.without_padding().flat_ids)
    return Gradient(variable, pooled.matrix, rows, is_summed=False, pooled=pooled)


def from_keras(gradient: Any, variable: Variable) -> Gradient:
    """Raises if what is known of the gradient while tracing does not fit the variable."""
    name, shape, dtype = path_of(variable), tf.TensorShape(variable.shape), working_dtype(variable)
    if not isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(tf.convert_to_tensor(gradient, dtype_hint=dtype), dtype)
        _require_shape(name, shape, values.shape)
        return Gradient(variable, tf.ensure_shape(values, shape) if not values.shape else values)
    if (slices := as_pooled(gradient)) and shape[1:] == [slices.pooled.width]:
        found = _of_bags(variable, slices.pooled)
        return found if slices.scale is None else found.times(tf.cast(slices.scale, tf.float64))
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


def _joined(gradients: list[Gradient]) -> Gradient:
    variable = gradients[0].variable
    if any(g.pooled for g in gradients):
        each = [
            g.pooled or Pooled(Bags(g.rows.ids), g.values, g.values.shape[1]) for g in gradients
        ]
        return _of_bags(variable, Pooled.joined(each))
    ids = tf.concat([tf.cast(g.rows.ids, tf.int64) for g in gradients], axis=0)
    return Gradient(variable, tf.concat([g.values for g in gradients], 0), Rows(ids), False)


def collect(pairs: Pairs) -> list[Gradient]:
    """One gradient for each variable. Those of a variable that is listed twice add up."""
    found: dict[str, Gradient] = {}
    for pair in pairs:
        new = from_keras(*pair)
        old = found.get(key_of(new.variable))
        if old is not None and old.is_sparse and new.is_sparse:
            new = _joined([g if g.scale is None else g.summed() for g in (old, new)])
        elif old is not None:
            with tf.control_dependencies(old.checks() + new.checks()):
                new = Gradient(new.variable, old.densified().values + new.densified().values)
        found[key_of(new.variable)] = new
    return list(found.values())


def stand_ins(gradients: list[Any]) -> tuple[list[Any], Callable[[list[Any]], list[Any]]]:
    """For Keras's loss scaling: a 1 in place of each pooled gradient, or a NaN if that is not
    finite. The function turns what becomes of those numbers into the gradients' scales.
    """
    pooled, ones = [as_pooled(gradient) for gradient in gradients], {}
    for slices in filter(None, pooled):
        for tensor in (slices.pooled.matrix, slices.pooled.bags.weights):
            if tensor is not None and id(tensor) not in ones:
                ones[id(tensor)] = tf.cast(1 + 0 * tf.reduce_sum(tensor), tf.float32)
    one = tf.reduce_prod(list(ones.values()))

    def scaled(slices: PooledSlices, scale: tf.Tensor) -> PooledSlices:
        scale = scale if slices.scale is None else scale * tf.cast(slices.scale, scale.dtype)
        return PooledSlices(slices.pooled, slices.dense_shape, slices.dtype, scale)

    def back(unscaled: list[Any]) -> list[Any]:
        return [scaled(own, new) if own else new for own, new in zip(pooled, unscaled)]

    return [one if own else gradient for own, gradient in zip(pooled, gradients)], back
