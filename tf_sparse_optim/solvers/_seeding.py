"""The choice of points to start k-means centres from."""

import math

import tensorflow as tf


def draw(weights: tf.Tensor, count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """`count` distinct positions, each drawn in proportion to its weight."""
    uniform = tf.random.stateless_uniform(tf.shape(weights), seed, 1e-12, 1, weights.dtype)
    return tf.math.top_k(weights / -tf.math.log(uniform), count).indices


@tf.function(autograph=False, reduce_retracing=True)
def kmeans_plus_plus(points: tf.Tensor, count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """The positions of `count` spread-out points (Arthur and Vassilvitskii, 2007).

    Each is the best of a few candidates, drawn by their squared distance from those before.
    """
    points -= tf.reduce_mean(points, 0)
    norms = tf.reduce_sum(tf.square(points), 1)
    trials = tf.minimum(2 + tf.cast(tf.math.log(tf.cast(count, tf.float32)), tf.int32), count)
    seeds = tf.random.experimental.stateless_split(seed, count)

    def add(
        i: tf.Tensor, distances: tf.Tensor, chosen: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        candidates = draw(tf.where(i > 0, distances, tf.ones_like(norms)), trials, seeds[i])
        # With the candidates on the left, the product takes five times as long.
        products = tf.transpose(tf.matmul(points, tf.gather(points, candidates), transpose_b=True))
        squares = tf.nn.relu(tf.gather(norms, candidates)[:, None] + norms - 2 * products)
        options = tf.minimum(distances, squares)
        best = tf.argmin(tf.reduce_sum(options, 1))
        chosen = tf.tensor_scatter_nd_update(chosen, [[i]], [tf.gather(candidates, best)])
        return i + 1, tf.reshape(tf.gather(options, best), tf.shape(norms)), chosen

    start = (0, norms + math.inf, tf.zeros([count], tf.int32))
    return tf.while_loop(lambda i, *_: i < count, add, start)[2]
