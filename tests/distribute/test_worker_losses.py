"""Losses and metrics that are no plain mean over examples, on our strategy's workers."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.distribute.ranking import ROWS, on_all, strategy
from tests.support import KERAS_3, assert_close, keras

# In batches of 4: uneven padding, a worker with only padding, and a worker with no example.
LENGTHS = np.array([3, 3, 1, 1, 2, 3, 0, 0, 2])
X = (np.arange(27).reshape(9, 3) % (ROWS - 1) + 1) * (np.arange(3) < LENGTHS[:, None])
Y = np.random.default_rng(0).random((9, 3, 1), np.float32)
WEIGHTS = np.float32([9, 9, 1, 1, 2, 3, 4, 5, 6])[:, None] * np.ones(3, "f")


def root(y, guess):
    """Not a sum over examples, so no weighting of the workers' own values gives it."""
    return tf.sqrt(tf.reduce_mean(tf.square(y - guess)))


CASES = {
    "scalar": lambda: {
        "loss": root,
        "metrics": [root, "mae", *([keras.losses.Huber()] if KERAS_3 else [])],
    },
    "weighted_scalar": lambda: {"loss": root, "weights": WEIGHTS, "mask": True},
    "mask": lambda: {"loss": "mse", "metrics": ["mae"], "mask": True},
    "sum": lambda: {"loss": keras.losses.MeanSquaredError(reduction="sum")},
    "two_outputs": lambda: {"loss": [root, "mse"], "outputs": 2},
}
if KERAS_3:
    CASES["weights"] = lambda: {
        "loss": keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"),
        "weights": WEIGHTS,
        "mask": True,
    }
    CASES["outside"] = lambda: {"loss": "mse", "metrics": [keras.metrics.RootMeanSquaredError()]}


def trained(is_cluster, weights=None, mask=False, outputs=1, **options):
    draw = keras.initializers.RandomNormal(0, 0.5, seed=1)
    with strategy(is_cluster).scope():
        ids = keras.Input([3], dtype="int64")
        rows = tso.layers.Embedding(ROWS, 4, draw, mask_zero=mask)(ids)
        heads = [
            keras.layers.Dense(1, kernel_initializer=draw, name=name)(rows)
            for name in "ab"[:outputs]
        ]
        model = keras.Model(ids, heads if outputs > 1 else heads[0])
        model.compile(tso.optimizers.SparseSGD(0.02), **options)
    given = {"y": (Y,) * outputs if outputs > 1 else Y, "sample_weight": weights, "batch_size": 4}
    logs = model.fit(X, shuffle=False, verbose=0, **given).history
    tested = model.evaluate(X, verbose=0, **given)
    return [logs[name] for name in sorted(logs)], tested, model.predict(X, verbose=0)


def run(name, is_cluster):
    return trained(is_cluster, **CASES[name]())


@pytest.mark.medium
@pytest.mark.slow(but=["scalar", "mask", "outside"] if KERAS_3 else ["scalar", "mask"])
@pytest.mark.parametrize("name", CASES)
def test_it_is_as_in_one_process(two, name):
    for found in on_all(two, run, name, True):
        assert_close(found, run(name, False), 1e-5)
