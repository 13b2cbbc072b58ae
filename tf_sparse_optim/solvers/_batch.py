"""SDCA's input, checked and brought into one form."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_optim.ops._checks import exactly, require
from tf_sparse_optim.solvers._fitting import real
from tf_sparse_optim.solvers._losses import Loss


class Data(NamedTuple):
    """What the user gave, as tensors."""

    blocks: tuple
    labels: tf.Tensor
    ids: tf.Tensor
    weights: tf.Tensor


class Features(NamedTuple):
    """A matrix over its own distinct features only, the dense ones first."""

    ids: tf.Tensor  # [features]: where each lies in the model
    dense: tf.Tensor  # [examples, dense features]
    indices: tf.Tensor  # [entries, 2]: an example and a position in `ids`, ordered by example
    values: tf.Tensor  # [entries]
    # `indices` again, as the sweep reads them.
    splits: tf.Tensor  # [examples + 1]: where each example's entries begin
    columns: tf.Tensor  # [entries]

    def dot(self, weights: tf.Tensor) -> tf.Tensor:
        """The product with one weight for each of `ids`."""
        examples, width = tf.unstack(tf.shape(self.dense, tf.int64), 2)
        sparse = tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=self.indices,
            a_values=self.values,
            a_shape=tf.stack([examples, tf.size(weights, tf.int64)]),
            b=weights[:, None],
        )
        return tf.reshape(sparse + self.dense @ weights[:width, None], [-1])

    def squared_norms(self) -> tf.Tensor:
        squares = self._replace(dense=self.dense[:, :0], values=tf.square(self.values))
        dense = tf.reduce_sum(tf.square(self.dense), 1)
        return dense + squares.dot(tf.ones_like(self.ids, tf.float64))


def _is_matrix(value: Any) -> bool:
    return hasattr(value, "shape") and tf.TensorShape(value.shape).rank in (2, None)


def _block(value: Any) -> tf.Tensor | tf.SparseTensor:
    if hasattr(value, "tocoo"):
        if len(value.shape) != 2:
            raise ValueError(
                f"`x` must have shape [examples, features], got a sparse array of {value.shape}. "
                "For one example, use `x.reshape(1, -1)`."
            )
        matrix = value.tocoo()
        indices = np.stack([matrix.row, matrix.col], 1, dtype=np.int64)
        value = tf.SparseTensor(indices, matrix.data, matrix.shape)
    if isinstance(value, tf.RaggedTensor | tf.data.Dataset | dict):
        raise TypeError(f"`x` must be dense or sparse matrices, got a {type(value).__name__}.")
    if isinstance(value, tf.SparseTensor):
        block = value.with_values(real("x", value.values, tf.float64))
    else:
        block = real("x", value, tf.float64)
    if not _is_matrix(block):
        raise ValueError(f"`x` must have shape [examples, features], got {block.shape}.")
    return (
        block
        if block.shape.rank or isinstance(block, tf.SparseTensor)
        else tf.ensure_shape(block, [None, None])
    )


def to_blocks(x: Any) -> tuple:
    """The matrices that lie side by side in `x`."""
    several = isinstance(x, tuple | list) and len(x) > 0 and all(map(_is_matrix, x))
    return tuple(map(_block, x if several else [x]))


def to_data(x: Any, y: Any, ids: Any, sample_weight: Any) -> Data:
    """`ids` of None numbers the rows."""
    if y is None:
        raise ValueError("`y` is needed unless `x` is a `tf.data.Dataset`.")
    labels = tf.reshape(real("y", y, tf.float64), [-1])
    if ids is None:
        ids = tf.range(tf.size(labels, tf.int64))
    ids = tf.reshape(exactly(ids), [-1])
    if not (ids.dtype.is_integer or ids.dtype == tf.string):
        raise TypeError(f"Example ids must be integers or strings, got {ids.dtype.name}.")
    if sample_weight is None:
        sample_weight = tf.ones_like(labels)
    return Data(
        to_blocks(x),
        labels,
        tf.cast(ids, tf.int64) if ids.dtype.is_integer else ids,
        tf.reshape(real("sample_weight", sample_weight, tf.float64), [-1]),
    )


def from_element(element: Any) -> Data:
    """One batch of a dataset."""
    if not isinstance(element, tuple) or len(element) not in (3, 4):
        raise ValueError(
            "The dataset must yield batches of (x, y, ids) or (x, y, ids, sample_weight). "
            "`ids` names each example, the same in every epoch."
        )
    return to_data(*(*element, None)[:4])


def traced(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """`function(data, *constants)` as a graph that suits batches of every size."""

    @functools.cache
    def graph(specs: Data, *constants: Any) -> Callable[[Data], tf.Tensor]:
        bound = tf.function(lambda data: function(data, *constants), autograph=False)
        return bound.get_concrete_function(specs)

    def spec(value: tf.Tensor | tf.SparseTensor) -> tf.TypeSpec:
        if isinstance(value, tf.SparseTensor):
            return tf.SparseTensorSpec([None, None], value.dtype)
        return tf.TensorSpec([None] * value.shape.rank, value.dtype)

    return lambda data, *constants: graph(tf.nest.map_structure(spec, data), *constants)(data)


def _merge(
    indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Rows, columns and values in order. Hashed features collide, so equal places are summed."""
    indices, values = tf.raw_ops.SparseReorder(
        input_indices=indices, input_values=values, input_shape=shape
    )
    rows, columns = tf.unstack(indices, 2, axis=1)
    places = rows * shape[1] + columns
    is_first = tf.not_equal(places, tf.pad(places, [[1, 0]], constant_values=-1)[:-1])
    groups = tf.cumsum(tf.cast(is_first, tf.int64)) - 1
    firsts = tf.where(is_first)[:, 0]
    values = tf.math.unsorted_segment_sum(values, groups, tf.size(firsts))
    return tf.gather(rows, firsts), tf.gather(columns, firsts), values


def to_features(blocks: tuple, num_features: int, constant: float | None) -> Features:
    """Joins the blocks. A `constant` becomes one more feature, whose id is `num_features`."""
    shapes = [tf.unstack(tf.shape(block, tf.int64), 2) for block in blocks]
    examples = shapes[0][0]
    dense, dense_ids = [tf.zeros([examples, 0], tf.float64)], [tf.zeros([0], tf.int64)]
    indices, values = [tf.zeros([0, 2], tf.int64)], [tf.zeros([0], tf.float64)]
    checks, start = [], tf.constant(0, tf.int64)
    for block, (rows, width) in zip(blocks, shapes):
        checks.append(require(rows == examples, "The parts of `x` differ in their rows:", rows))
        if isinstance(block, tf.SparseTensor):
            inside = (block.indices >= 0) & (block.indices < block.dense_shape)
            message = "These rows or feature ids of a sparse matrix are out of range:"
            checks.append(require(inside, message, block.indices))
            indices.append(block.indices + tf.pad([start], [[1, 0]]))
            values.append(block.values)
            block = block.values
        else:
            dense.append(block)
            dense_ids.append(start + tf.range(width))
        checks.append(require(tf.math.is_finite(block), "The features must be finite, got:", block))
        start += width
    message = f"`x` must have num_features={num_features} columns in all, got:"
    checks.append(require(start == num_features, message, start))
    if constant is not None:
        dense.append(tf.fill([examples, 1], tf.constant(constant, tf.float64)))
        dense_ids.append(tf.constant([num_features], tf.int64))
    with tf.control_dependencies(checks):
        rows, columns, merged = _merge(
            tf.concat(indices, 0), tf.concat(values, 0), tf.stack([examples, start])
        )
        sparse_ids, positions = tf.unique(columns, tf.int64)
        positions += sum(tf.size(ids, tf.int64) for ids in dense_ids)
        return Features(
            tf.concat([*dense_ids, sparse_ids], 0),
            tf.concat(dense, 1),
            tf.stack([rows, positions], 1),
            merged,
            tf.searchsorted(rows, tf.range(examples + 1), out_type=tf.int64),
            tf.cast(positions, tf.int32),
        )


def check_examples(data: Data, loss: Loss, lowest_label: tf.Tensor) -> list:
    """Checks all but the features. `lowest_label` is the least so far, and 1 at first."""
    examples, y, weights = tf.shape(data.blocks[0])[0], data.labels, data.weights
    checks = [
        require(
            tf.size(value) == examples,
            f"`{name}` must have one value for each row of `x`. Their numbers are:",
            tf.stack([tf.size(value), examples]),
        )
        for name, value in (("y", y), ("ids", data.ids), ("sample_weight", weights))
    ]
    if loss.classifies:
        negative = tf.where(lowest_label < 1, lowest_label, tf.reduce_min(y))
        fits = (y == 1) | ((y == negative) & ((y == 0) | (y == -1)))
        rule = "all 0 or 1, all -1 or +1, or booleans"
    elif loss.name == "poisson":
        fits, rule = tf.math.is_finite(y) & (y >= 0), "finite and at least 0"
    else:
        fits, rule = tf.math.is_finite(y), "finite"
    distinct, _, counts = tf.unique_with_counts(data.ids)
    usable = tf.math.is_finite(weights) & (weights >= 0)
    return [
        *checks,
        require(fits, f"The labels of the {loss.name} loss must be {rule}, got:", y),
        require(usable, "`sample_weight` must be finite and at least 0, got:", weights),
        require(counts == 1, "These example ids are repeated within the batch:", distinct),
    ]
