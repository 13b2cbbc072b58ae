"""Retrieves a MovieLens user's next movie, with a sampled softmax and with the full, tied one.

python -m examples.retrieval
python -m examples.retrieval --keras_rs  # finds the best movies with keras-rs's BruteForceRetrieval
"""

from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_sparse_optim as tso
from examples import movielens_histories, reporting

keras = tf.keras
FLAGS = flags.FLAGS
MOVIES, TOP = 9067, 100


class Sampled(keras.Model):
    """One table pools the history and scores the candidates. The output is each example's loss."""

    def __init__(self) -> None:
        super().__init__()
        self.movies = tso.layers.EmbeddingBag(MOVIES, FLAGS.width, mask_zero=True, combiner="sqrtn")
        self.softmax = tso.layers.SampledSoftmax(self.movies, 512, "log_uniform", seed=0)

    def query(self, history: Any) -> Any:
        return self.movies(history)

    def call(self, inputs: Any) -> Any:
        return self.softmax(self.query(inputs["history"]), inputs["movie"])


class Full(keras.Model):
    """The same with stock layers."""

    def __init__(self) -> None:
        super().__init__()
        self.movies = keras.layers.Embedding(MOVIES, FLAGS.width)

    def query(self, history: Any) -> Any:
        is_real = tf.cast(history > 0, tf.float32)[..., None]
        total = tf.reduce_sum(self.movies(history) * is_real, axis=1)
        return total / tf.sqrt(tf.maximum(tf.reduce_sum(is_real, axis=1), 1))

    def call(self, inputs: Any) -> Any:
        logits = tf.matmul(self.query(inputs["history"]), self.movies.embeddings, transpose_b=True)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(inputs["movie"], logits)


def best(model: Any, history: np.ndarray) -> np.ndarray:
    queries, movies = model.query(tf.constant(history)), model.movies.get_weights()[0]
    if FLAGS.keras_rs:
        import keras_rs

        return np.array(keras_rs.layers.BruteForceRetrieval(movies, k=TOP)(queries)[1])
    return tf.math.top_k(queries @ movies.T, TOP).indices.numpy()


def main(_: list[str]) -> None:
    train, test = movielens_histories.load()
    popular = np.argsort(-np.bincount(train["movie"]))[:TOP]
    rows = [["the most rated movies", f"{np.isin(test['movie'], popular).mean():.3f}", ""]]
    for label, make, optimizer in (
        ("stock layers, full softmax", Full, keras.optimizers.Adam),
        ("SampledSoftmax, SparseAdam", Sampled, tso.optimizers.SparseAdam),
    ):
        keras.utils.set_random_seed(0)
        model, x = make(), {name: train[name] for name in ("history", "movie")}
        model.compile(optimizer(0.01), lambda _, losses: losses)
        milliseconds = movielens_histories.fit(model, x, train["stars"], FLAGS.epochs)
        recall = np.mean((best(model, test["history"]) == test["movie"][:, None]).any(axis=1))
        rows.append([label, f"{recall:.3f}", f"{milliseconds:.1f}"])
    reporting.table(FLAGS, "retrieval", ["", f"recall at {TOP}", "ms a step"], rows)


if __name__ == "__main__":
    flags.DEFINE_integer("width", 32, "Width of the table.", lower_bound=1)
    flags.DEFINE_integer("epochs", 3, "Passes over the ratings.", lower_bound=1)
    flags.DEFINE_bool("keras_rs", False, "Retrieves with keras-rs.")
    flags.DEFINE_bool("docs", False, "Rewrites the manual's results.")
    app.run(main)
