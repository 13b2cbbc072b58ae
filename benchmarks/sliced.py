"""Training in bit slices: a `fit` step beside stock Adam's, and a step on tables of two sizes."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks import timing
from benchmarks.tensorflow_steps import untuned
from tf_sparse_optim import native
from tf_sparse_optim.optimizers import SparseAdam
from tf_sparse_optim.puma import SlicedTraining, WriteModel

keras = tf.keras

BATCH, STEPS = 128, 64  # The steps of one timed `fit`, a multiple of 16.
TABLE_ROWS, TABLE_WIDTH, IDS = (100_000, 1_000_000), 64, 4096


def _fit(optimizer: Any, use_native: bool = True, steps: int = STEPS) -> Callable[[], Any]:
    dense, rng = keras.layers.Dense, np.random.default_rng(0)
    model = keras.Sequential(
        [keras.Input([784]), dense(512, "relu"), dense(512, "relu"), dense(10)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=False)
    examples = rng.random((16, BATCH, 784), np.float32), rng.integers(0, 10, (16, BATCH))
    data = untuned(tf.data.Dataset.from_tensor_slices(examples).repeat(steps // 16))
    switch = mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE="0")
    with contextlib.nullcontext() if use_native else switch:
        model.fit(data.take(1), verbose=0, shuffle=False)
    return lambda: model.fit(data, verbose=0, shuffle=False)


def _network() -> str:
    slow, few = "`SlicedTraining(SparseAdam())`, TensorFlow path", STEPS // 4
    write = WriteModel(0.01, 1)
    calls = {
        "stock Adam": _fit(keras.optimizers.Adam()),
        "`SparseAdam()`": _fit(SparseAdam()),
        "`SlicedTraining(SparseAdam())`": _fit(SlicedTraining(SparseAdam())),
        "the same, `crs_every=1`": _fit(SlicedTraining(SparseAdam(), crs_every=1)),
        "the same, `write=WriteModel(0.01, 1)`": _fit(SlicedTraining(SparseAdam(), write=write)),
        "`SlicedTraining.panther(SparseAdam())`": _fit(SlicedTraining.panther(SparseAdam())),
        slow: _fit(SlicedTraining(SparseAdam()), use_native=False, steps=few),
    }
    times = {
        name: total / (few if name == slow else STEPS)
        for name, total in timing.medians(calls).items()
    }
    rows = [[name, t, t / times["stock Adam"]] for name, t in times.items()]
    return timing.table(["", "ms a step", "x stock Adam"], rows)


def _table_steps(optimizer: Any, rows: int) -> Callable[[], None]:
    """Four steps, so that one of them resolves carries."""
    table = tf.Variable(tf.random.uniform([rows, TABLE_WIDTH], -0.05, 0.05))
    values = tf.random.normal([IDS, TABLE_WIDTH])
    batches = itertools.cycle(tf.unstack(tf.random.uniform([256, IDS], 0, rows, tf.int64)))

    @tf.function
    def step(ids: tf.Tensor) -> None:
        optimizer.apply_gradients([(tf.IndexedSlices(values, ids), table)])

    def four() -> None:
        for ids in itertools.islice(batches, 4):
            step(ids)

    return four


def _tables() -> str:
    makers = {
        "`SparseAdam()`": SparseAdam,
        "`SlicedTraining(SparseAdam())`": lambda: SlicedTraining(SparseAdam()),
    }
    rows = []
    for name, make in makers.items():
        times = timing.medians({str(n): _table_steps(make(), n) for n in TABLE_ROWS})
        rows.append([name, *(t / 4 for t in times.values())])
    return timing.table(["", *(f"{n:,} rows, ms" for n in TABLE_ROWS)], rows)


def run() -> dict[str, str]:
    if not native.available():
        raise RuntimeError(f"The benchmark needs the native library, which is {native.status()}.")
    keras.utils.set_random_seed(0)
    return {"sliced_fit": _network(), "sliced_table": _tables()}
