import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tf_sparse_optim._host.distribute import sharding

ROWS = 11
BLOCKS = np.split(np.arange(ROWS), [4, 4, 9])  # One is empty.
# Each layout: the ids that each shard holds, what wraps the shards, and the partition.
LAYOUTS = {
    "variable": ([np.arange(ROWS)], lambda shards: shards[0], "contiguous"),
    "sharded": (BLOCKS, lambda shards: sharding.join(shards, "table"), "contiguous"),
    "contiguous": (BLOCKS, list, "contiguous"),
    "modulo": ([np.arange(i, ROWS, 3) for i in range(3)], tuple, "modulo"),
    "function": (
        [np.arange(6, ROWS), np.arange(6)],
        list,
        lambda ids: (1 - ids // 6, ids % 6),
    ),
}
MODES = {
    "eager": lambda function: function,
    "graph": lambda function: tf.function(function, autograph=False),
    "xla": lambda function: tf.function(function, autograph=False, jit_compile=True),
}
WRITES = [tso.ops.scatter_add, tso.ops.scatter_update]


def expected(write, table, ids, updates):
    table = table.copy()
    for index in np.ndindex(ids.shape):
        kept = table[ids[index]] if write is tso.ops.scatter_add else 0
        table[ids[index]] = kept + updates[index]
    return table


@pytest.mark.medium(
    but=[
        "contiguous-eager-scatter_add",
        "function-eager-scatter_update",
        "sharded-eager-scatter_add",
        "variable-eager-scatter_update",
    ]
)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    ("layout", "mode"),
    [(layout, mode) for layout in LAYOUTS for mode in ("eager", "graph")]
    + [("sharded", "xla"), ("modulo", "xla")],
)
def test_writes_equal_a_loop_and_a_bad_id_writes_nothing(write, layout, mode):
    held, wrap, partition = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    start = rng.integers(9, size=(ROWS, 3)).astype(np.float32)
    shards = [tf.Variable(start[ids]) for ids in held]
    table = wrap(shards)
    call = MODES[mode](lambda ids, updates: write(table, ids, updates, partition=partition))
    ids = np.array([[10, 3, 4, 3], [0, 3, 10, 9]])
    updates = rng.integers(99, size=(2, 4, 3)).astype(np.float32)
    call(ids, updates)
    for bad in (-1, ROWS, 2**32):
        bad_ids = np.where(ids == 9, bad, ids)
        if mode == "xla":
            call(bad_ids, updates + 1)
        else:
            with pytest.raises(tf.errors.InvalidArgumentError, match=rf"no row.*\[{bad}\]"):
                call(bad_ids, updates + 1)
    for shard, rows in zip(shards, held):
        np.testing.assert_array_equal(shard.numpy(), expected(write, start, ids, updates)[rows])


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("ids", [[], 2, [1, 1]])
def test_a_keras_variable_takes_scalars_and_no_ids(write, ids):
    layer = tf.keras.layers.Embedding(4, 2, embeddings_initializer="ones")
    layer.build(None)
    write(layer.embeddings, ids, 5.0)
    write(layer.embeddings, [], [])
    ids = np.array(ids, int)
    wanted = expected(write, np.ones((4, 2)), ids, np.full(ids.shape, 5.0))
    np.testing.assert_array_equal(layer.get_weights()[0], wanted)


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_a_bfloat16_row_counts_past_256(mode):
    table = tf.Variable(tf.zeros([2, 1], tf.bfloat16))
    MODES[mode](lambda ids: tso.ops.scatter_add(table, ids, 1.0))(tf.constant([1] * 1024 + [0]))
    np.testing.assert_array_equal(tf.cast(table, tf.float32), [[1], [1024]])


def test_shapes_unknown_when_tracing_are_checked_when_running():
    table = tf.Variable(tf.zeros([4]))
    specs = [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None])]
    call = tf.function(lambda *a: tso.ops.scatter_add(table, *a), specs, autograph=False)
    call([[1, 1, 3]], [[1.0, 2.0, 4.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape of `ids`"):
        call([[1, 1, 3]], [[1.0], [2.0], [4.0]])
    np.testing.assert_array_equal(table.numpy(), [0, 3, 0, 4])


def test_bad_arguments_name_their_cause():
    table = tf.Variable(tf.zeros([4, 2]))
    for arguments, partition, error, message in [
        ((tf.zeros([4]), [0], 1.0), "contiguous", TypeError, "must be a variable"),
        (([], [0], 1.0), "contiguous", TypeError, "non-empty"),
        ((tf.Variable(0.0), [0], 1.0), "contiguous", ValueError, "with rows"),
        (([table, tf.Variable([0.0])], [0], 1.0), "contiguous", ValueError, "must agree"),
        ((table, np.array([0.5]), 1.0), "contiguous", TypeError, "`ids` must be integers"),
        ((table, [False, True], 1.0), "contiguous", TypeError, "integers, got bool"),
        ((table, tf.ragged.constant([[0]]), 1.0), "contiguous", TypeError, "`ids` must be dense"),
        ((table, [0], [1.0, 2.0]), "contiguous", ValueError, "shape of `ids`"),
        ((table, [0], tf.ones([1, 2], tf.int32)), "contiguous", TypeError, "table's dtype"),
        ((table, [0], 1.0), "div", ValueError, "`partition` must be one of"),
        ((table, [0], 1.0), lambda ids: ids, TypeError, r"\(shards, rows\)"),
        ((sharding.join([table], "t"), [0], 1.0), "modulo", ValueError, "is contiguous"),
    ]:
        with pytest.raises(error, match=message):
            tso.ops.scatter_add(*arguments, partition=partition)


def test_a_mirrored_table_is_written_outside_replicas_only(strategy):
    with strategy.scope():
        table = tf.Variable([0.0, 0.0])
    tso.ops.scatter_add(table, [1, 1], 2.0)
    with pytest.raises(ValueError, match="mirrored"):
        strategy.run(lambda: tso.ops.scatter_add(table, [1], 2.0))
    for copy in strategy.experimental_local_results(table):
        np.testing.assert_array_equal(copy.numpy(), [0, 4])


def test_threads_lose_no_update():
    shards = [tf.Variable(tf.zeros([2, 64])) for _ in range(2)]
    ids = tf.range(2000) % 4
    call = MODES["graph"](lambda: tso.ops.scatter_add(shards, ids, 1.0)).get_concrete_function()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: call(), range(100)))
    np.testing.assert_array_equal(tf.concat(shards, 0), np.full((4, 64), 50_000))


@pytest.mark.parametrize("mode", MODES)
def test_neither_a_write_nor_the_next_read_copies_the_table(mode):
    table = tf.Variable(tf.zeros([2**18, 64]))  # Too large for malloc to recycle.
    ids = tf.constant([5, 7, 5])
    call = MODES[mode](lambda ids: [write(table, ids, 1.0) for write in WRITES])

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(10):
            call(ids)
            tf.gather(table.value(), ids)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults()
    assert faults() < 300  # Ten copies take 320 faults even with huge pages.


def test_fractional_ids_are_refused_in_any_container():
    pd, table = pytest.importorskip("pandas"), tf.Variable([0.0, 0.0])
    for ids in (pd.DataFrame([1.7]), [pd.Series([1.7])], [np.array([1.7])], [1, np.float32(1.7)]):
        with pytest.raises(TypeError, match="`ids` must be integers"):
            tso.ops.scatter_add(table, ids, 1.0)
    tso.ops.scatter_add(table, pd.DataFrame([1]), 1.0)
    assert table.numpy().tolist() == [0, 1]
