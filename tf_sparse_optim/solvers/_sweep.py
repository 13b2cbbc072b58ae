"""The mathematics of SDCA on one batch, as pure functions.

The state is each example's `dual`, its weight times its alpha, and each feature's
`sum = sum_i dual_i * x_i`. A weight is `shrink(sum, l1) / l2`.
"""

import dataclasses
import math
from typing import NamedTuple

import tensorflow as tf

from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.solvers._batch import Features
from tf_sparse_optim.solvers._fitting import shuffle
from tf_sparse_optim.solvers._losses import Loss


class Batch(NamedTuple):
    features: Features
    labels: tf.Tensor
    weights: tf.Tensor
    squared_norms: tf.Tensor


class Measures(NamedTuple):
    """Each example's share of three totals."""

    losses: tf.Tensor
    gaps: tf.Tensor
    bounds: tf.Tensor  # Their total is at most the dual objective, and so at most the optimum.

    def totals(self) -> tuple[float, float]:
        return float(tf.reduce_sum(self.gaps)), float(tf.reduce_sum(self.bounds))


def relative_gap(gap: float, bound: float) -> float:
    """A bound on `(objective - optimum) / optimum`."""
    return 0.0 if gap <= 0 else gap / bound if bound > 0 else math.inf


def _shrink(sums: tf.Tensor, l1: tf.Tensor | float) -> tf.Tensor:
    return sums - tf.clip_by_value(sums, -l1, l1)


@dataclasses.dataclass(frozen=True)
class Objective:
    loss: Loss
    l1: float
    l2: float

    def weights(self, sums: tf.Tensor) -> tf.Tensor:
        return _shrink(sums, tf.constant(self.l1, tf.float64)) / self.l2

    def measure(self, batch: Batch, sums: tf.Tensor, duals: tf.Tensor) -> Measures:
        """Needs no sweep of the weights, as `sum_i dual_i * margin_i = l1 |w|_1 + l2 |w|^2`."""
        margins = batch.features.dot(self.weights(sums))
        y, weights, products = batch.labels, batch.weights, duals * margins
        losses = tf.math.multiply_no_nan(self.loss.value(y, margins), weights)
        values = weights * self.loss.dual(y, tf.math.divide_no_nan(duals, weights))
        values = tf.where((weights > 0) | (duals == 0), values, -math.inf)
        return Measures(losses, tf.nn.relu(losses - values + products), values - products / 2)

    def sweep(
        self, batch: Batch, sums: tf.Tensor, duals: tf.Tensor, order: tf.Tensor, stretch: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Updates the examples in `order`, moving the sums `stretch` times too far (CoCoA+)."""
        features = batch.features
        inputs = {
            "sums": sums,
            "duals": duals,
            "order": order,
            "dense": features.dense,
            "splits": features.splits,
            "columns": features.columns,
            "values": features.values,
            "labels": batch.labels,
            "weights": batch.weights,
            "curvatures": batch.squared_norms * (stretch / self.l2),
        }
        scalars = tf.constant([self.l1, self.l2, stretch], tf.float64)
        # There is only a CPU kernel, and it is wanted on GPU hosts too: the pass is sequential.
        with tf.device("CPU"):
            if ops := kernels():
                results = ops.tso_sdca_sweep(**inputs, scalars=scalars, loss=self.loss.name)
            else:
                padded = {name: _pad(value) for name, value in inputs.items()}
                lengths = features.splits[1:] - features.splits[:-1]
                window = _pad(tf.zeros([tf.reduce_max(tf.pad(lengths, [[1, 0]]))]))
                results = _compiled_sweep(self.loss, tf.size(order), window, scalars, **padded)
        new_sums, new_duals = (tf.reshape(result, [-1]) for result in results)
        return new_sums[: tf.size(sums)], new_duals[: tf.size(duals)]


def choose_order(batch: Batch, gaps: tf.Tensor | None, l2: float, seed: tf.Tensor) -> tf.Tensor:
    """Each example once or, given their gaps, as many draws with the worst examples favoured."""
    examples = tf.size(batch.labels)
    if gaps is None:
        return shuffle(tf.range(examples), seed)
    # The root of a gap stands in for the dual residue of Csiba, Qu and Richtarik (2015).
    scores = tf.sqrt(gaps * (1 + batch.weights * batch.squared_norms / l2))
    total = tf.reduce_sum(scores)
    usable = tf.math.is_finite(total) & (total > 0)
    edges = tf.cumsum(tf.where(usable, scores, tf.ones_like(scores)))
    # Evenly spaced draws: an example's visits are within one of their expected number.
    count = tf.cast(examples, tf.float64)
    draws = tf.range(count) + tf.random.stateless_uniform([], seed, dtype=tf.float64)
    order = tf.searchsorted(edges, draws * (edges[-1:] / count), side="right")
    return shuffle(tf.minimum(order, examples - 1), seed)


def _pad(tensor: tf.Tensor) -> tf.Tensor:
    """Pads the first axis to a power of two, since XLA compiles anew for every shape."""
    rows = tf.shape(tensor)[0]
    size = 2 ** tf.cast(tf.math.log(tf.cast(rows + 8, tf.float64)) / math.log(2) + 1, tf.int32)
    return tf.pad(tensor, [[0, size - rows]] + [[0, 0]] * (tensor.shape.rank - 1))


def _sweep(
    loss: Loss, visits: tf.Tensor, window: tf.Tensor, scalars: tf.Tensor, **inputs: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """custom_ops/solvers/sdca.cc in TensorFlow ops. No example has more entries than `window`."""
    l1, l2, stretch = tf.unstack(scalars, 3)
    offsets = tf.range(tf.size(window, tf.int64))
    dense_columns = tf.range(tf.shape(inputs["dense"])[1])

    def update(
        visit: tf.Tensor, sums: tf.Tensor, duals: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        i = tf.gather(inputs["order"], visit)
        dense, begin, y, weight, curvature = (
            tf.gather(inputs[name], i)
            for name in ("dense", "splits", "labels", "weights", "curvatures")
        )
        # Entries past the example's end read the padding, whose value is 0.
        padding = tf.size(inputs["values"], tf.int64) - 1
        entries = begin + offsets
        entries = tf.where(entries < tf.gather(inputs["splits"], i + 1), entries, padding)
        columns = tf.concat([dense_columns, tf.gather(inputs["columns"], entries)], 0)
        x = tf.concat([dense, tf.gather(inputs["values"], entries)], 0)
        margin = tf.reduce_sum(x * _shrink(tf.gather(sums, columns), l1)) / l2
        old = tf.gather(duals, i)
        alpha = loss.best(y, margin, tf.math.divide_no_nan(old, weight), weight * curvature)
        dual = tf.math.multiply_no_nan(alpha, weight)
        sums = tf.tensor_scatter_nd_add(sums, columns[:, None], stretch * (dual - old) * x)
        return visit + 1, sums, tf.tensor_scatter_nd_update(duals, [[i]], [dual])

    start = (0, inputs["sums"], inputs["duals"])
    return tf.while_loop(lambda visit, *_: visit < visits, update, start)[1:]


# Outside XLA each example would pay for a hundred dispatches.
_compiled_sweep = tf.function(_sweep, jit_compile=True, autograph=False, reduce_retracing=True)
