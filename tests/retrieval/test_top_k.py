"""`TopK` on every kind of table, and wherever a layer runs."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.retrieval.searching import assert_best, keyed_of, table_of
from tests.support import KERAS_3, assert_same, keras, keras_3_only
from tf_sparse_optim._table import search
from tf_sparse_optim.layers import TopK

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_optim")
RNG = np.random.default_rng(0)
ROWS, QUERIES = (RNG.normal(size=(count, 6)).astype("f") for count in (600, 5))
KEYS = RNG.integers(-(2**63), 2**63, 600)
BEST = np.argsort(-QUERIES @ ROWS.T)[:, :3]
LISTS = [own[:count].tolist() for own, count in zip(BEST, [2, 0, 3, 1, 0])]
PADDED = tf.ragged.constant(LISTS, tf.int64).to_tensor(-1).numpy()
MODES = {
    "eager": lambda f: f,
    "function": tf.function,
    "xla": lambda f: tf.function(f, jit_compile=True),
}


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(search, "_ELEMENTS", 6 * 256)
    monkeypatch.setattr(search, "_KEYS", 256)


def step(table, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(table(tf.constant(ids))))
    optimizer.apply_gradients(
        zip(tape.gradient(loss, table.trainable_weights), table.trainable_weights)
    )


@pytest.mark.slow(but=["*-float32-function", "*-bfloat16-eager", "tensorflow-float64-xla"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "mixed_float16"])
def test_types_and_padding(path, dtype, mode):
    rows = np.concatenate([9 * QUERIES[:1], ROWS[1:]])
    table = table_of(rows, tso.layers.EmbeddingBag, dtype=dtype, mask_zero=True)
    (layer := TopK(table, 7)).build()
    found = MODES[mode](lambda q, e: layer(q, exclude=e))(QUERIES, PADDED)
    assert found[0].dtype == (tf.float64 if dtype == "float64" else tf.float32)
    stored = table.get_weights()[0].astype("d")[1:]
    assert_best(found, QUERIES, stored, 7, range(1, 600), excluded=LISTS)


@pytest.mark.medium(but=["native-eager"])
@pytest.mark.parametrize("mode", MODES)
def test_a_keyed_table_returns_its_live_keys(path, mode):
    table = keyed_of(KEYS, ROWS, 700, ttl=2)
    table.remove(KEYS[:100])
    for _ in range(4):
        table(tf.constant(KEYS[200:]), training=True)
    table.embeddings.assign(table.get_weights()[0] + 99 * (np.arange(701) == 0)[:, None])
    (layer := TopK(table, 410)).build()
    found = MODES[mode](lambda q, e: layer(q, exclude=e))(QUERIES, KEYS[BEST])
    assert_best(found, QUERIES, ROWS[200:], 410, KEYS[200:], excluded=KEYS[BEST])


def test_strings_the_key_minus_one_and_no_keys(path):
    table, query = tso.layers.KeyedEmbedding(9, 1), tf.ones([1, 1])
    assert_same(TopK(table, 2)(query), [[[-np.inf] * 2], [[-1, -1]]])
    table.assign(["tea", "milk"], [[2], [1]])
    for exclude in ([["tea"]], tf.constant([["tea", ""]]), tf.ragged.constant([["tea"]])):
        assert TopK(table, 1)(query, exclude=exclude)[0] == 1
    table.assign([-1], [[3]])
    assert TopK(table, 1)(query, exclude=tf.constant([[-1]]))[0] == 3
    assert TopK(table, 1)(query, exclude=tf.ragged.constant([[-1]]))[0] == 2


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_exact_mode_is_caught_up_even_in_an_older_trace(path, mode):
    ours, dense = table_of(ROWS), table_of(ROWS)
    (layer := TopK(ours, 600)).build()
    (find := MODES[mode](lambda: layer(tf.constant(QUERIES))))()
    optimizers = tso.optimizers.SparseSGD(0.3, 0.9, exact=True), support.stock.SGD(0.3, 0.9)
    for ids in (BEST[:, 0], [1], [2], [3]):
        step(ours, optimizers[0], ids)
        gradient = np.zeros_like(ROWS)
        np.add.at(gradient, ids, np.cos(dense.get_weights()[0][ids]))
        optimizers[1].apply_gradients([(tf.constant(gradient), dense.embeddings)])
    expected = -np.sort(-QUERIES @ dense.get_weights()[0].T)
    for found in (MODES[mode](lambda: layer(tf.constant(QUERIES)))(), find()):
        np.testing.assert_allclose(found[0], expected, atol=1e-4)


@keras_3_only
def test_lora_kerass_int8_and_stateless_call(path):
    (table := table_of(ROWS)).enable_lora(2)
    table.lora_embeddings_b.assign(np.ones((2, 6), "f"))
    assert_best(TopK(table)(QUERIES), QUERIES, table(np.arange(600)), 10)
    (table := table_of(ROWS)).quantize("int8")
    assert_best(TopK(table)(QUERIES), QUERIES, table(np.arange(600)), 10)
    (layer := TopK(table_of(ROWS))).build()
    assert_best(layer.stateless_call([-ROWS], [], QUERIES)[0], QUERIES, -ROWS, 10)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "int4", "bfloat16"])
def test_quantized_rows(path, dtype, keyed):
    ids = KEYS if keyed else np.arange(600)
    table = keyed_of(KEYS, ROWS) if keyed else table_of(ROWS)
    model = tso.tables.quantize(searcher(table), dtype)
    rows = table(tf.constant(ids)).numpy()
    assert 0 < np.abs(rows - ROWS).max() < 0.5
    assert_best(model([QUERIES, ids[BEST]]), QUERIES, rows, 4, ids, "cosine", ids[BEST])


def test_replicas(path, strategy):
    with strategy.scope():
        (layer := TopK(table_of(ROWS))).build()
    found = tf.function(lambda: strategy.run(lambda: layer(tf.constant(QUERIES))))()
    for each in strategy.experimental_local_results(found):
        assert_best(each, QUERIES, ROWS, 10)


@pytest.mark.skipif(KERAS_3, reason="Keras 3 has no sharded variables.")
def test_shards(path):
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    table = table_of(ROWS)
    table.embeddings = ShardedVariable([tf.Variable(ROWS[:333]), tf.Variable(ROWS[333:])])
    assert_best(tf.function(TopK(table))(QUERIES), QUERIES, ROWS, 10)


def test_every_form_of_exclude_and_of_queries(path):
    layer, ragged = TopK(table_of(ROWS), 4), tf.ragged.constant(LISTS, row_splits_dtype=tf.int32)
    for form in (LISTS, PADDED, ragged, ragged.to_sparse()):
        assert_best(layer(QUERIES, exclude=form), QUERIES, ROWS, 4, excluded=LISTS)
    assert_best(layer(QUERIES, exclude=BEST[:, 0]), QUERIES, ROWS, 4, excluded=BEST[:, :1])
    for nothing in ([[]] * 5, np.zeros((5, 0)), np.full((5, 2), 10**12)):
        assert_best(layer(QUERIES, 2, nothing), QUERIES, ROWS, 2)
    expected = layer(QUERIES, exclude=PADDED)
    assert_same(layer(QUERIES[None], exclude=PADDED[None]), [x[None] for x in expected])
    support.assert_close(layer(QUERIES[2], exclude=PADDED[2]), [x[2] for x in expected])
    assert layer(QUERIES[:0], exclude=PADDED[:0])[1].shape == (0, 4)


def test_exclude_from_pandas():
    pd, layer = pytest.importorskip("pandas"), TopK(table_of(ROWS), 4)
    for form in (pd.Series(LISTS), pd.DataFrame(PADDED)):
        assert_best(layer(QUERIES, exclude=form), QUERIES, ROWS, 4, excluded=LISTS)


def test_a_search_under_a_tape_leaves_the_gradient_sparse(path):
    table = table_of(ROWS)
    (layer := TopK(table, 2)).build()

    @tf.function
    def mine():
        with tf.GradientTape() as tape:
            scores, ids = layer(table(tf.constant([3])))
            loss = tf.reduce_sum(table(ids)) + tf.reduce_sum(scores)
        return ids, tape.gradient(loss, table.trainable_weights)[0]

    ids, gradient = mine()
    assert_same([gradient.indices], [ids[0]])


def searcher(table):
    queries, seen = keras.Input([6]), keras.Input([None], dtype="int64")
    return keras.Model([queries, seen], list(TopK(table, 4, score="cosine")(queries, exclude=seen)))


@pytest.mark.medium(but=["False"])
@pytest.mark.parametrize("keyed", [False, True])
def test_predicts_saves_and_resizes(tmp_path, keyed):
    ids = KEYS if keyed else np.arange(600)
    model = searcher(keyed_of(KEYS, ROWS, name="t") if keyed else table_of(ROWS, name="t"))
    model.save(file := tmp_path / ("m.keras" if KERAS_3 else "m.h5"))
    grown = [tso.tables.resize(model, {"t": 601})] if keyed else []
    for each in (model, keras.models.load_model(file), *grown):
        found = each.predict([QUERIES, ids[BEST]], batch_size=2, verbose=0)
        assert_best(found, QUERIES, ROWS, 4, ids, "cosine", ids[BEST])
    with pytest.raises(ValueError, match="cannot express"):
        tso.tables.to_stock(model)


@pytest.mark.parametrize("keyed", [False, True])
def test_an_export_has_stock_ops_and_takes_k_and_exclude(tmp_path, keyed):
    ids = KEYS if keyed else np.arange(600)
    layer, module = TopK(keyed_of(KEYS, ROWS) if keyed else table_of(ROWS)), tf.Module()
    layer(QUERIES)
    module.kept = [weight.value if KERAS_3 else weight for weight in layer.weights]
    specs = [tf.TensorSpec([None, 6]), tf.TensorSpec([], "int64")]
    specs += [tf.RaggedTensorSpec([None, None], "int64")]
    module.find = tf.function(lambda q, k, e: layer(q, k=k, exclude=e), input_signature=specs)
    lists = [ids[own].tolist() for own in LISTS]
    exclude = tf.ragged.constant(lists, tf.int64)
    assert_best(module.find(QUERIES, 3, exclude), QUERIES, ROWS, 3, ids, excluded=lists)
    tf.saved_model.save(module, str(tmp_path))
    assert b"Tso" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    for k in (1, 700):
        assert_best(loaded.find(QUERIES, k, exclude), QUERIES, ROWS, k, ids, excluded=lists)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`k` must be"):
        loaded.find(QUERIES, 0, exclude)
    with pytest.raises(tf.errors.InvalidArgumentError, match="for each query"):
        loaded.find(QUERIES, 1, exclude[:4])


def test_model_export(tmp_path):
    (model := searcher(table_of(ROWS)))([QUERIES, PADDED])
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    found = loaded.serve([QUERIES, PADDED])
    assert_best(found, QUERIES, ROWS, 4, score="cosine", excluded=LISTS)


def test_bad_input(path):
    layer = TopK(table := table_of(ROWS))
    for error, message, attempt in [
        (ValueError, "table's width, 6", lambda: layer(tf.ones([2, 5]))),
        (ValueError, "table's width, 6", lambda: layer(keras.Input([5]))),
        (ValueError, "`k` must be at least 1", lambda: TopK(table, 0)),
        (ValueError, "`k` must be at least 1", lambda: layer(QUERIES, k=-1)),
        (ValueError, "`k` must be at least 1", lambda: layer(QUERIES, k=tf.constant(0))),
        (TypeError, "`k` must be", lambda: layer(QUERIES, k=2.5)),
        (TypeError, "as `exclude=`", lambda: layer(QUERIES, tf.ragged.constant(LISTS))),
        (ValueError, "this machine has", lambda: layer(tf.ones([9999, 6]), k=2**31 - 1)),
        (TypeError, "`exclude` must be integers", lambda: layer(QUERIES, exclude=PADDED * 1.0)),
        (TypeError, "`exclude` must be integers", lambda: layer(QUERIES, exclude=[[1.5]] * 5)),
        (TypeError, "must be integers", lambda: layer(keras.Input([6]), exclude=keras.Input([2]))),
        (ValueError, "for each query", lambda: layer(QUERIES, exclude=PADDED[:3])),
        (ValueError, "`score` must be one of", lambda: TopK(table, score="l2")),
        (TypeError, "must be a tso.layers", lambda: TopK(keras.layers.Embedding(3, 2))),
    ]:
        with pytest.raises(error, match=message):
            attempt()


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_matrix_of_queries_by_items_is_not_taken_for_ids(mode):
    layer = TopK(table_of(ROWS), 3)
    scores = MODES[mode](lambda exclude: layer(QUERIES, exclude=exclude)[0])
    marks = np.eye(600, dtype=int)[BEST[:, 0]]
    for form in (marks, tf.sparse.from_dense(marks)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="zeros and ones"):
            scores(form)
    padded_with_zeros = np.eye(600, dtype=int)[[0] * 5]
    assert_same(scores(padded_with_zeros), scores(np.array([[0, 1]] * 5)))
