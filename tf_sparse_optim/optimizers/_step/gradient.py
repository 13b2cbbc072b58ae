"""A variable's gradient, and the checks that come before a step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import Pairs, key_of, local
from tf_sparse_optim._host.keras_api import Variable, path_of
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._bags import Bags, PooledSlices
from tf_sparse_optim.ops._checks import check_ids, valid_ids
from tf_sparse_optim.ops._duplicates import rows_of, sum_duplicates
from tf_sparse_optim.ops._rows import Rows


@dataclasses.dataclass(frozen=True)
class Gradient:
    """`values` for `rows` of `variable`, in the working precision.

    Attributes:
        is_summed: Until then the ids are a vector that may repeat, and of either integer type.
        was_dense: Whether it was accumulated from dense gradients, whatever its `rows`.
        bags: If given, `values` has a row for each of these, which its ids share.
        is_real: For a variable that the last of a step's calls left out: whether another had it.
    """

    variable: Variable
    values: tf.Tensor
    rows: Rows = dataclasses.field(default_factory=Rows)
    is_summed: bool = True
    was_dense: bool = False
    bags: Bags | None = None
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

    def unpooled(self) -> "Gradient":
        if self.bags is None:
            return self
        return dataclasses.replace(self, values=self.bags.spread(self.values), bags=None)

    def touched(self) -> Rows:
        return self.rows if self.is_summed else rows_of(self.rows.ids, self.variable)

    def summed(self) -> "Gradient":
        if self.is_summed:
            return self
        ids = valid_ids(self.rows.ids, self.variable.shape[0])
        ids, sums = sum_duplicates(ids, self.unpooled().values)
        return Gradient(self.variable, Rows(ids).zero_others(sums), Rows(ids))

    def densified(self) -> "Gradient":
        values, ids = self.unpooled().values, self.rows.ids
        if ids is not None:
            values = tf.math.unsorted_segment_sum(
                values, ids, tf.cast(self.variable.shape[0], tf.int64)
            )
        return Gradient(self.variable, values, is_real=self.is_real)

    def for_keras(self) -> tf.Tensor | tf.IndexedSlices:
        values, ids = tf.cast(self.unpooled().values, self.weights.dtype), self.rows.ids
        if ids is None:
            return values
        if self.is_summed and in_xla():  # Padding becomes zeros for a row that is touched anyway.
            ids = tf.where(ids < 0, tf.reduce_max(ids), ids)
        return tf.IndexedSlices(values, ids, tf.constant(tuple(self.variable.shape), tf.int64))

    def checks(self) -> list[Any]:
        """Ops that fail if the ids or the shape do not fit. Whatever writes must depend on them."""
        expected, ids = list(self.variable.shape), self.rows.ids
        checks = [] if ids is None else [check_ids(ids, expected[0], self.name)]
        if not (self.has_static_shape or self.bags or in_xla()):
            if ids is not None:
                expected[0] = tf.size(ids, tf.int64)
            shape, expected = tf.shape(self.values, tf.int64), tf.stack(expected)
            expected = tf.cast(expected, tf.int64)
            message = [f"The gradient of `{self.name}` must have shape", expected, "got", shape]
            fits = tf.reduce_all(tf.equal(shape, expected, name="fits"))
            checks.append(tf.raw_ops.Assert(condition=fits, data=message, summarize=8))
        return checks


def from_keras(gradient: Any, variable: Variable) -> Gradient:
    """Raises if what is known of the gradient while tracing does not fit the variable."""
    name, shape, dtype = path_of(variable), tf.TensorShape(variable.shape), working_dtype(variable)
    if not isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(tf.convert_to_tensor(gradient, dtype_hint=dtype), dtype)
        _require_shape(name, shape, values.shape)
        return Gradient(variable, tf.ensure_shape(values, shape) if not values.shape else values)
    if isinstance(gradient, PooledSlices) and shape[1:] == gradient.per_bag.shape[1:]:
        rows, values = Rows(gradient.indices), tf.cast(gradient.per_bag, dtype)
        return Gradient(variable, values, rows, is_summed=False, bags=gradient.bags)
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
            new = Gradient(
                new.variable,
                tf.concat([g.unpooled().values for g in (old, new)], 0),
                Rows(ids),
                False,
            )
        elif old is not None:
            with tf.control_dependencies(old.checks() + new.checks()):
                new = Gradient(new.variable, old.densified().values + new.densified().values)
        found[key_of(new.variable)] = new
    return list(found.values())
