"""Counts the bytes that a step on a large table sends."""

import statistics
from pathlib import Path

import pytest
import tensorflow as tf

import tf_sparse_optim as tso

ROWS, WIDTH, IDS = 2**16, 64, 1024
ROW_BYTES, ID_BYTES = WIDTH * 4, 8
_COUNTERS = Path("/proc/net/dev")

needs_counters = pytest.mark.skipif(not _COUNTERS.exists(), reason="Needs Linux.")


def _sent():
    return int(_COUNTERS.read_text().split(" lo:")[1].split()[0])


def bytes_per_step(strategy, coordinator=None, new_keys=None, bag=None, **options):
    """All that crosses loopback, when each replica looks up `IDS` rows.

    `new_keys` is how many of them evict others, in a full keyed table. With `bag`, they are so
    many bags of that size.
    """
    with strategy.scope():
        kind = tso.layers.Embedding if new_keys is None else tso.layers.KeyedEmbedding
        table = (tso.layers.EmbeddingBag if bag else kind)(ROWS, WIDTH, "zeros")
        table.build()
        optimizer = tso.optimizers.SparseAdam(**options)
        optimizer.build(table.trainable_weights)
    if new_keys is not None:
        table.assign(tf.range(ROWS), tf.zeros([ROWS, WIDTH]))
        table.assign(tf.range(ROWS // 4), tf.zeros([ROWS // 4, WIDTH]))  # These will stay.

    @tf.autograph.experimental.do_not_convert
    def replica_step():
        with tf.GradientTape() as tape:
            old = tf.random.uniform([IDS - (new_keys or 0)], 0, ROWS // 4, tf.int64)
            new = tf.random.uniform([new_keys or 0], ROWS, 2**62, tf.int64)
            bags = bag and tf.random.uniform([IDS, bag], 0, ROWS, tf.int64)
            rows = table(bags) if bag else table(tf.concat([old, new], 0), training=True)
            loss = tf.reduce_sum((rows - 1) ** 2)
        variables = table.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    step = tf.function(lambda: strategy.run(replica_step), autograph=False)

    def take():
        before = _sent()
        if coordinator:
            coordinator.schedule(step)
            coordinator.join()
        else:
            step()
        return _sent() - before

    # The median leaves out the first step, and whatever else may use loopback now and then.
    return statistics.median(take() for _ in range(15))


def assert_as_documented(measured):
    """Two copies of each id and its row: there and back to a server, or one from each worker."""
    print(f"{measured:,.0f} bytes a step")
    assert 0.9 < measured / (2 * IDS * (ROW_BYTES + ID_BYTES)) < 1.2
