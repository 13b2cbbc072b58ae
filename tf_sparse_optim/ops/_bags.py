"""Ids in bags."""

import dataclasses
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_sparse_optim._host.export import portable_format
from tf_sparse_optim._host.tracing import in_xla

COMBINERS = ("sum", "mean", "sqrtn")  # In the order of custom_ops/optimizers/pool.h.


@dataclasses.dataclass(frozen=True)
class Bags:
    """One feature's ids.

    Attributes:
        ids: A matrix with a bag in each row, or a vector. Without `splits`, each id of a vector is
            a bag by itself.
        splits: Where in the vector each bag begins and the last one ends, as int64.
        weights: Of the shape of `ids`, in the working precision. None is all ones.
        skips_zero: Whether id 0 is padding.
    """

    ids: tf.Tensor
    splits: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    skips_zero: bool = False

    @property
    def flat_ids(self) -> tf.Tensor:
        return tf.reshape(self.ids, [-1])

    def _grid(self) -> tuple[tf.Tensor, tf.Tensor]:
        shape = tf.shape(self.ids, tf.int64)
        return shape[0], shape[1] if self.ids.shape.rank == 2 else tf.constant(1, tf.int64)

    def every_split(self) -> tf.Tensor:
        if self.splits is not None:
            return self.splits
        count, size = self._grid()
        return tf.range(count + 1) * size

    def bag_of_each_id(self) -> tf.Tensor:
        positions = tf.range(tf.size(self.ids, tf.int64))
        if self.splits is None:
            return positions // tf.maximum(self._grid()[1], 1)
        return tf.searchsorted(self.splits[1:], positions, side="right", out_type=tf.int64)

    def numbers(self) -> tf.Tensor:
        """The same as int32, and faster, but not under XLA."""
        numbers = tf.range(tf.size(self.every_split()) - 1)
        if self.splits is None:
            return tf.reshape(tf.broadcast_to(numbers[:, None], self._grid()), [-1])
        return tf.repeat(numbers, self.splits[1:] - self.splits[:-1])

    def without_padding(self) -> "Bags":
        return self._keeping(tf.not_equal(self.flat_ids, 0)) if self.skips_zero else self

    def only(self, is_real: tf.Tensor, dtype: tf.DType) -> "Bags":
        """With the ids for which this vector is true. Under XLA the others stay, and weigh 0."""
        if not in_xla():
            return self._keeping(is_real)
        weights = self._weight_column(dtype)[:, 0] * tf.cast(is_real, dtype)
        return dataclasses.replace(self, weights=tf.reshape(weights, tf.shape(self.ids)))

    def with_ids(self, flat_ids: tf.Tensor) -> "Bags":
        ids = flat_ids if self.ids.shape.rank == 1 else tf.reshape(flat_ids, tf.shape(self.ids))
        ids.set_shape(self.ids.shape)
        return dataclasses.replace(self, ids=ids)

    def _keeping(self, is_real: tf.Tensor) -> "Bags":
        kept = tf.where(is_real)[:, 0]
        weights = None if self.weights is None else tf.gather(tf.reshape(self.weights, [-1]), kept)
        splits = tf.searchsorted(kept, self.every_split(), out_type=tf.int64)
        return Bags(tf.gather(self.flat_ids, kept), splits, weights)

    def _add_up(self, values: tf.Tensor) -> tf.Tensor:
        """From a row for each id to a row for each bag."""
        if self.splits is None:
            return tf.reduce_sum(tf.reshape(values, [*self._grid(), values.shape[1]]), axis=1)
        return tf.math.unsorted_segment_sum(values, self.bag_of_each_id(), tf.size(self.splits) - 1)

    def _weight_column(self, dtype: tf.DType) -> tf.Tensor:
        weights = tf.ones_like(self.ids, dtype) if self.weights is None else self.weights
        if self.skips_zero:
            weights = tf.where(tf.equal(self.ids, 0), tf.zeros_like(weights), weights)
        return tf.reshape(weights, [-1, 1])

    def divided(self, per_bag: tf.Tensor, combiner: str) -> tf.Tensor:
        """By each bag's divisor. Where that is zero, so are the result and its gradient."""
        if combiner == "sum":
            return per_bag
        # In float64, where float32's squares neither overflow nor vanish.
        wide = per_bag.dtype if self.weights is None or portable_format() else tf.float64
        weights = tf.cast(self._weight_column(per_bag.dtype), wide)
        total = self._add_up(weights if combiner == "mean" else weights * weights)
        is_zero = tf.equal(total, 0)
        total = tf.where(is_zero, tf.ones_like(total), total)
        scale = 1 / (total if combiner == "mean" else tf.sqrt(total))
        return per_bag * tf.cast(tf.where(is_zero, tf.zeros_like(scale), scale), per_bag.dtype)

    def combine(self, rows: tf.Tensor, combiner: str) -> tf.Tensor:
        """Pools a row for each id."""
        if self.weights is not None or self.skips_zero:
            rows *= self._weight_column(rows.dtype)
        return self.divided(self._add_up(rows), combiner)

    def combine_from(
        self, table: tf.Tensor, ids: tf.Tensor, combiner: str, is_sparse: bool = True
    ) -> tf.Tensor:
        """The same from the table, without a row for each of the checked ids.

        `is_sparse` is about the table's gradient.
        """
        count = tf.size(self.every_split(), tf.int64) - 1
        vectors = [ids, self.numbers(), *([] if self.weights is None else [self.weights])]
        vectors = [tf.reshape(vector, [-1]) for vector in vectors]
        if self.skips_zero:
            is_padding = tf.cast(tf.equal(ids, 0), tf.int32)
            vectors = [tf.dynamic_partition(vector, is_padding, 2)[0] for vector in vectors]
        ids, bags, *weights = vectors
        ids = tf.cast(ids, tf.int64)
        if weights:
            shares = tf.SparseTensor(
                tf.stack([tf.cast(bags, tf.int64), ids], 1),
                weights[0],
                [count, tf.shape(table, tf.int64)[0]],
            )
            sums = tf.sparse.sparse_dense_matmul(shares, table)
        else:
            sums = tf.sparse.segment_sum(
                table, ids, bags, num_segments=count, sparse_gradient=is_sparse
            )
        return self.divided(tf.ensure_shape(sums, [None, table.shape[1]]), combiner)

    def spread(self, per_bag: tf.Tensor) -> tf.Tensor:
        """Gives each id that is no padding its bag's row, times its weight."""
        bags = self.without_padding()
        rows = tf.gather(per_bag, bags.bag_of_each_id())
        return rows if bags.weights is None else rows * tf.reshape(bags.weights, [-1, 1])

    def sums(self, per_bag: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`sum_duplicates` of the ids and of `spread`, without a row for each id."""
        bags = self.without_padding()
        ids, places = tf.unique(tf.cast(bags.flat_ids, tf.int64), tf.int64)
        shares = tf.SparseTensor(
            tf.stack([places, bags.bag_of_each_id()], 1),
            bags._weight_column(per_bag.dtype)[:, 0],
            [tf.size(ids, tf.int64), tf.shape(per_bag, tf.int64)[0]],
        )
        return ids, tf.ensure_shape(
            tf.sparse.sparse_dense_matmul(shares, per_bag), [None, per_bag.shape[1]]
        )

    def for_an_op(self, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        """The splits and the weights, as the native ops take them: empty where there are none."""
        splits = tf.zeros([0], tf.int64) if self.splits is None else self.splits
        return splits, tf.zeros([0], dtype) if self.weights is None else self.weights

    @staticmethod
    def joined(parts: Sequence["Bags"], dtype: tf.DType) -> "Bags":
        """The bags of several features of one table, one feature after the other."""
        if len(parts) == 1:
            return parts[0]
        if not all(part.skips_zero for part in parts):
            parts = [part.without_padding() for part in parts]
        ids = [tf.cast(part.flat_ids, tf.int64) for part in parts]
        starts = itertools.accumulate((tf.size(each, tf.int64) for each in ids), initial=0)
        ends = [part.every_split()[1:] + start for part, start in zip(parts, starts)]
        weights = None
        if any(part.weights is not None for part in parts):
            weights = tf.concat([part._weight_column(dtype)[:, 0] for part in parts], 0)
        splits = tf.concat([tf.zeros([1], tf.int64), *ends], 0)
        return Bags(tf.concat(ids, 0), splits, weights, parts[0].skips_zero)
