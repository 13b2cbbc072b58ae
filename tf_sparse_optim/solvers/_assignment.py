"""Gives each point to its nearest centre."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.ops._checks import require

NOT_FINITE = "The points must be finite, and small enough to square."
_TIE = 1e-3  # A share of a squared distance.
_BLOCK = 2**22  # Differences that are in memory at a time.


class Assignment(NamedTuple):
    labels: tf.Tensor  # [points]
    distances: tf.Tensor  # [points]
    used: tf.Tensor  # The centres that received points,
    received: tf.Tensor  # how many each,
    totals: tf.Tensor  # and each one's sum of (point - centre).


def unit(rows: tf.Tensor) -> tf.Tensor:
    """The rows scaled to length 1. A row of zeros stays, and one that overflows becomes NaN."""
    lengths = tf.norm(rows, axis=1, keepdims=True)
    lengths = tf.where(tf.math.is_inf(lengths), float("nan"), lengths)
    return rows / tf.where(lengths == 0, 1.0, lengths)


def require_width(points: tf.Tensor, centers: tf.Tensor) -> Any:
    widths = tf.stack([tf.shape(points)[1], tf.shape(centers)[1]])
    message = "The points must be as wide as the centres. Their widths are:"
    return require(widths[0] == widths[1], message, widths)


def require_squarable(points: tf.Tensor) -> Any:
    """Twice a point's length bounds its distance from any shorter point."""
    return require(tf.math.is_finite(4 * tf.reduce_sum(tf.square(points), 1)), NOT_FINITE)


def _scores(points: tf.Tensor, centers: tf.Tensor, cosine: bool) -> tf.Tensor:
    """[points, centres]: the higher, the nearer."""
    if cosine:
        return tf.matmul(points, unit(centers), transpose_b=True)
    # Measured from the centres' mean. From the origin, data far from it would lose every digit.
    mean = tf.reduce_mean(centers, 0)
    offsets = centers - mean
    thresholds = tf.reduce_sum(offsets * (offsets / 2 + mean), 1)
    return tf.matmul(points, offsets, transpose_b=True) - thresholds


def _slack(centers: tf.Tensor, cosine: bool, squares: tf.Tensor) -> tf.Tensor:
    """How wrong a point's scores may be, given its squared distance from some centre."""
    rounding = 8 * float(np.finfo(centers.dtype.as_numpy_dtype).eps)
    if cosine:
        return rounding * tf.ones_like(squares)
    offsets = centers - tf.reduce_mean(centers, 0)
    spread, reach = (tf.reduce_max(tf.norm(rows, axis=1)) for rows in (offsets, centers))
    return rounding * spread * (2 * reach + tf.sqrt(squares))


def _by_distance(points: tf.Tensor, centers: tf.Tensor) -> tf.Tensor:
    return tf.argmin(tf.reduce_sum(tf.square(points[:, None] - centers), 2), 1)


def _settled(
    points: tf.Tensor, centers: tf.Tensor, cosine: bool, scores: tf.Tensor, slack: tf.Tensor
) -> tf.Tensor:
    """The labels, with each close call decided by subtracting, which loses no digits."""
    labels, centers = tf.argmax(scores, 1), unit(centers) if cosine else centers
    if in_xla():
        return _by_distance(points, centers)
    rivals = tf.math.count_nonzero(scores >= (tf.reduce_max(scores, 1) - slack)[:, None], 1)
    close, block = tf.where(rivals > 1), tf.maximum(_BLOCK // tf.maximum(tf.size(centers), 1), 1)

    def decide(start: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        some = close[start : start + block]
        found = _by_distance(tf.gather_nd(points, some), centers)
        return [start + block, tf.tensor_scatter_nd_update(labels, some, found)]

    return tf.while_loop(
        lambda start, _: start < tf.size(close), decide, [0, labels], parallel_iterations=1
    )[1]


def nearest(points: tf.Tensor, centers: tf.Tensor, cosine: bool) -> tf.Tensor:
    """The labels alone. It uses no native op, so a graph with it can be served anywhere."""
    checks = [require_width(points, centers), require_squarable(points)]
    with tf.control_dependencies(checks):
        slack = _slack(centers, cosine, tf.reduce_sum(tf.square(points - centers[0]), 1))
        return _settled(points, centers, cosine, _scores(points, centers, cosine), slack)


def _sum_offsets(
    ops: Any, points: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each point's squared distance from its centre, and each centre's total of offsets."""
    if ops:
        distances, totals = ops.tso_sum_offsets(points, centers, labels)
        return tf.ensure_shape(distances, [None]), tf.ensure_shape(totals, [None, None])
    offsets = points - tf.gather(centers, labels)
    totals = tf.math.unsorted_segment_sum(offsets, labels, tf.shape(centers)[0])
    return tf.reduce_sum(tf.square(offsets), 1), totals


def assign(points: tf.Tensor, centers: tf.Tensor, cosine: bool) -> Assignment:
    """Every result waits for the checks of the points, which for the cosine have length 1."""
    return _graph(kernels(points), points.dtype, cosine)(points, centers)


@functools.cache
def _graph(ops: Any, dtype: tf.DType, cosine: bool) -> Callable[..., Assignment]:
    """All solvers share it: tracing takes as long as an epoch of a small fit."""
    function = tf.function(functools.partial(_assign, ops, cosine), autograph=False)
    with tf.init_scope():
        return function.get_concrete_function(*[tf.TensorSpec([None, None], dtype)] * 2)


def _assign(ops: Any, cosine: bool, points: tf.Tensor, centers: tf.Tensor) -> Assignment:
    with tf.control_dependencies([require_width(points, centers)]):
        scores = _scores(points, centers, cosine)

    def sum_up(labels: tf.Tensor) -> list[tf.Tensor]:
        used, groups, received = tf.unique_with_counts(labels, tf.int64)
        squares, totals = _sum_offsets(ops, points, tf.gather(centers, used), groups)
        return [labels, squares, used, received, totals]

    first = sum_up(tf.argmax(scores, 1))
    angles = tf.nn.relu(1 - tf.reduce_max(scores, 1)) if cosine else None
    slack = _slack(centers, cosine, first[1])
    # Usually a wrong label could only be a tie, for any purpose, and nothing need be checked.
    matters = tf.reduce_any(slack > _TIE * (first[1] if angles is None else angles))
    labels, squares, *others = tf.cond(
        matters, lambda: sum_up(_settled(points, centers, cosine, scores, slack)), lambda: first
    )
    with tf.control_dependencies([require(tf.math.is_finite(squares), NOT_FINITE)]):
        return Assignment(*tf.identity_n([labels, squares if angles is None else angles, *others]))
