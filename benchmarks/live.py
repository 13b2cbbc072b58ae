"""Keyed tables beside plain ones, and through a long stream of new keys."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_sparse_optim as tso
from benchmarks import timing

ROWS, WIDTH, KEYS = 2_000_000, 64, 16_384
STREAM_ROWS, STREAM_KEYS = 1_000_000, 50_000_000
SPEC = [tf.TensorSpec([KEYS], tf.int64)]
rng = np.random.default_rng(0)


def key_of(numbers: np.ndarray) -> np.ndarray:
    """Distinct keys, all over the range of int64."""
    return numbers * -7046029254386353131


def adam_for(layer: Any) -> Any:
    (optimizer := tso.optimizers.SparseAdam()).build(layer.trainable_weights)
    return optimizer


def stepper(layer: Any, optimizer: Any, look_up: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Lookup, gradient and a step of the optimizer."""
    table = layer.trainable_weights
    upstream = tf.random.normal([KEYS, WIDTH])

    @tf.function(input_signature=SPEC)
    def step(keys: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            rows = look_up(keys)
            loss = tf.reduce_sum(rows * upstream)
        optimizer.apply_gradients(zip(tape.gradient(loss, table), table))
        return loss

    return step


def filled(rows: int, **options: Any) -> Any:
    """Key `key_of(i)` has row `i + 1`."""
    layer = tso.layers.KeyedEmbedding(rows, WIDTH, **options)
    for numbers in np.array_split(np.arange(rows), 40):
        layer(key_of(numbers).repeat(layer.min_count), training=True)
    return layer


def steps() -> str:
    batches = [rng.integers(0, ROWS, KEYS) for _ in range(64)]
    ids, keys = (itertools.cycle([tf.constant(f(b)) for b in batches]) for f in (np.array, key_of))

    (plain := tso.layers.Embedding(ROWS, WIDTH)).build()
    hashed = tf.lookup.experimental.DenseHashTable(
        tf.int64, tf.int64, 0, empty_key=1, deleted_key=2, initial_num_buckets=2**22
    )
    hashed.insert(key_of(np.arange(ROWS)), np.arange(ROWS))
    known = filled(ROWS)
    # One optimizer a table, since its slots take a gigabyte.
    on_plain, on_known = (partial(stepper, x, adam_for(x)) for x in (plain, known))
    by_id, by_hash = on_plain(plain), on_plain(lambda x: plain(hashed.lookup(x)))
    by_key = on_known(partial(known, training=True))
    with mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE="0"):
        slow_id = on_plain(plain).get_concrete_function()
        slow_key = on_known(partial(known, training=True)).get_concrete_function()

    # Nine tenths come from keys that are used too often to be evicted.
    churning, new = filled(ROWS), itertools.count(ROWS, KEYS // 10)
    by_new_key = stepper(churning, adam_for(churning), partial(churning, training=True))
    old = [batch[KEYS // 10 :] for batch in batches]
    for batch in old:
        churning(key_of(batch), training=True)
    mixed = [
        tf.constant(key_of(rng.permutation([*batch, *range(start, start + KEYS // 10)])))
        for batch, start in zip(itertools.islice(itertools.cycle(old), 1500), new)
    ][::-1]
    times = timing.medians(
        {
            "`Embedding`, given the rows": lambda: by_id(next(ids)),
            "**`KeyedEmbedding`**": lambda: by_key(next(keys)),
            "**the same, when a tenth of the keys evict others**": lambda: by_new_key(mixed.pop()),
            "`DenseHashTable` before `Embedding`, lookups only": lambda: by_hash(next(keys)),
            "`Embedding`, TensorFlow path": lambda: slow_id(next(ids)),
            "`KeyedEmbedding`, TensorFlow path": lambda: slow_key(next(keys)),
        },
        seconds=2.5,
        rounds=10,
    )
    evicted = churning.statistics().evicted / ((1500 - len(mixed)) * KEYS)
    assert 0.099 < evicted < 0.11, evicted
    unit = next(iter(times.values()))
    return timing.table(["", "ms a step", "x"], [[n, ms, ms / unit] for n, ms in times.items()])


def stream() -> str:
    layer, lines, times = filled(STREAM_ROWS), [], []
    step = stepper(layer, adam_for(layer), partial(layer, training=True))
    size = sum(weight.numpy().nbytes for weight in layer.non_trainable_weights) / STREAM_ROWS
    marks = [3_000_000, 10_000_000, 25_000_000, STREAM_KEYS]
    for start in range(STREAM_ROWS, STREAM_KEYS, KEYS):
        keys, began = tf.constant(key_of(np.arange(start, start + KEYS))), time.perf_counter()
        step(keys)
        times.append(1e3 * (time.perf_counter() - began))
        if start + KEYS >= marks[0]:
            recent = statistics.median(times[-100:])
            lines.append([f"{marks.pop(0):,}", recent, timing.resident_bytes("VmRSS") / 1e6, size])
    assert layer.statistics().admitted >= STREAM_KEYS and layer.size() == STREAM_ROWS
    return timing.table(["keys so far", "ms a step", "process, MB", "map, bytes a row"], lines)


def run() -> dict[str, str]:
    return {"key_stream": stream(), "keyed_steps": steps()}
