"""Predicts MovieLens ratings from pooled histories and genres, with our layers and with stock ones.

python -m examples.ranking             # EmbeddingCollection beside stock layers
python -m examples.ranking --keras_rs  # also keras-rs's EmbedReduce, converted for exact mode
"""

from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_sparse_optim as tso
from examples import movielens_histories, reporting

keras = tf.keras
FLAGS = flags.FLAGS
SHAPES = {"user": (), "movie": (), "history": (movielens_histories.HISTORY,), "genres": (None,)}


def with_a_collection(ids: dict[str, Any], rows: int, width: int) -> Any:
    movies = tso.layers.Embedding(rows, width, mask_zero=True, name="movies")
    features = {
        "user": tso.layers.Embedding(1000, width, name="users"),
        "movie": movies,
        "history": tso.layers.Feature(movies, "mean"),
        "genres": tso.layers.EmbeddingBag(32, width, mask_zero=True, combiner="mean", name="kinds"),
    }
    return tso.layers.EmbeddingCollection(features, concatenate=True)(ids)


def with_stock_layers(ids: dict[str, Any], rows: int, width: int) -> Any:
    users, movies, genres = (keras.layers.Embedding(n, width) for n in (1000, rows, 32))
    parts = [users(ids["user"]), movies(ids["movie"])]
    for table, name in ((movies, "history"), (genres, "genres")):
        is_real = keras.ops.cast(ids[name] > 0, "float32")[..., None]
        total = keras.ops.sum(table(ids[name]) * is_real, axis=1)
        parts.append(keras.ops.divide_no_nan(total, keras.ops.sum(is_real, axis=1)))
    return keras.layers.Concatenate()(parts)


def with_keras_rs(ids: dict[str, Any], rows: int, width: int) -> Any:
    import keras_rs

    users, movies, genres = (keras_rs.layers.EmbedReduce(n, width) for n in (1000, rows, 32))
    parts = [users(ids["user"]), movies(ids["movie"])]
    for table, name in ((movies, "history"), (genres, "genres")):
        parts.append(table(ids[name], keras.ops.cast(ids[name] > 0, "float32")))
    return keras.layers.Concatenate()(parts)


def ranker(embed: Any, rows: int, width: int, mean: float) -> Any:
    ids = {name: keras.Input(shape, dtype="int64", name=name) for name, shape in SHAPES.items()}
    hidden = keras.layers.Dense(64, "relu")(embed(ids, rows, width))
    stars = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(mean))(hidden)
    return keras.Model(ids, stars)


def main(_: list[str]) -> None:
    train, test = movielens_histories.load()
    rate = keras.optimizers.schedules.CosineDecay(0.005, FLAGS.epochs * len(train["user"]) // 512)
    runs = {
        "stock layers, Adam": (with_stock_layers, keras.optimizers.Adam(rate)),
        "EmbeddingCollection, lazy": (with_a_collection, tso.optimizers.SparseAdam(rate)),
        "EmbeddingCollection, exact": (
            with_a_collection,
            tso.optimizers.SparseAdam(rate, exact=True),
        ),
    }
    if FLAGS.keras_rs:
        runs["keras-rs, converted, exact"] = (
            with_keras_rs,
            tso.optimizers.SparseAdam(rate, exact=True),
        )
    mean = float(train["stars"].mean())
    rows = [["predicting the mean", f"{np.sqrt(np.mean((test['stars'] - mean) ** 2)):.3f}", ""]]
    for label, (embed, optimizer) in runs.items():
        keras.utils.set_random_seed(0)
        model = ranker(embed, FLAGS.rows, FLAGS.width, mean)
        if embed is with_keras_rs:
            tso.tables.convert(model)
        model.compile(optimizer, "mse")
        x, x_test = ({name: part[name] for name in SHAPES} for part in (train, test))
        milliseconds = movielens_histories.fit(model, x, train["stars"], FLAGS.epochs)
        errors = model.predict_on_batch(x_test)[:, 0] - test["stars"]
        rows.append([label, f"{np.sqrt(np.mean(errors**2)):.3f}", f"{milliseconds:.1f}"])
    reporting.table(FLAGS, "ranking", ["", "test RMSE", "ms a step"], rows)


if __name__ == "__main__":
    flags.DEFINE_integer("rows", 100_000, "Room in the table of movies.", lower_bound=9067)
    flags.DEFINE_integer("width", 32, "Width of every table.", lower_bound=1)
    flags.DEFINE_integer("epochs", 2, "Passes over the ratings.", lower_bound=1)
    flags.DEFINE_bool("keras_rs", False, "Adds a run with keras-rs's layers.")
    flags.DEFINE_bool("docs", False, "Rewrites the manual's results.")
    app.run(main)
