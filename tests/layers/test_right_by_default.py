"""Ids, masks, copies and sizes, as users bring them."""

import os
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import KERAS_3, assert_close, assert_same, keras, keras_3_only, run_python
from tf_sparse_optim._host import memory
from tf_sparse_optim.layers import (
    Embedding,
    EmbeddingBag,
    EmbeddingCollection,
    KeyedEmbedding,
    SampledSoftmax,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_optim")
ROWS = np.arange(10, dtype="f").reshape(5, 2)

THREADS = """
import threading, numpy as np, tensorflow as tf, tf_sparse_optim as tso
table, ids = tso.layers.EmbeddingBag(400_000, 32, "ones"), tf.range(0, 400_000, 50)[:, None]
table.build()
optimizer, look_up, wrong = tso.optimizers.SparseSGD(0.0), tf.function(lambda: table(ids)), []
together = threading.Barrier(6)
def read():
    together.wait()
    wrong.extend(not (look_up().numpy() == 1).all() for _ in range(3))
for _ in range(25):
    optimizer.apply_gradients([(tf.IndexedSlices(tf.ones([1, 32]), [0]), table.embeddings)])
    alive = tf.identity(table.embeddings)
    threads = [threading.Thread(target=read) for _ in range(6)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
assert len(wrong) == 450 and not any(wrong)
"""


@pytest.mark.medium
def test_threads_look_up_a_table_whose_buffer_is_shared(native):
    run_python("-c", THREADS, env={**os.environ, "TF_NUM_INTEROP_THREADS": "8"})


@pytest.mark.medium(but=["int64-16777216.0-Embedding"])
@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
@pytest.mark.parametrize(("dtype", "bad"), [(None, 2**24 + 1), (None, np.nan), ("int64", 2.0**24)])
def test_an_id_that_a_float_may_have_changed_is_refused(kind, dtype, bad):
    model = keras.Sequential([keras.Input([1], dtype=dtype), kind(2**24 + 9, 1, "zeros")])
    assert not model.predict(np.array([[2.0**24 - 1]]), verbose=0).any()
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="came as float32.*Give them as integers"
    ):
        model.predict(np.array([[bad]]), verbose=0)


@pytest.mark.medium(but=["native-False"])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_feature_that_is_not_pooled_keeps_its_mask(path, is_keyed, tmp_path):
    table = Embedding(5, 2, keras.initializers.Constant(ROWS.tolist()), mask_zero=True)
    if is_keyed:
        (table := KeyedEmbedding(5, 2, mask_value=0)).assign([3], ROWS[3:4])
    ids = {name: keras.Input([4], dtype="int64", name=name) for name in ("z", "a")}
    rows = EmbeddingCollection({"z": table, "a": tso.layers.Feature(table, "sum")})(ids)
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(rows["z"]) + 0 * rows["a"])
    model.save(file := tmp_path / ("m.keras" if KERAS_3 else "m.h5"))
    copies = [keras.models.load_model(file), *([] if is_keyed else [tso.tables.to_stock(model)])]
    x = dict.fromkeys(ids, np.array([[3, 0, 0, 0]]))
    for each in (model, *copies):
        assert_same([each(x), each.predict(x, verbose=0)], [ROWS[3:4]] * 2)


@pytest.mark.parametrize("sampler", ["uniform", "log_uniform", [9, 1, 1, 1, 1]], ids=str)
def test_sampled_softmax_leaves_padding_out(sampler):
    table = Embedding(5, 2, keras.initializers.Constant(ROWS / 9), mask_zero=True)
    layer = SampledSoftmax(table, 50, sampler)
    with tf.GradientTape() as tape:
        losses = layer(tf.ones([1, 3, 2]), tf.constant([[2, 0, 1]]))
    assert losses[0, 1] == 0 < losses[0, 0]
    assert losses._keras_mask.numpy().tolist() == [[True, False, True]]
    assert set(tape.gradient(losses, table.embeddings).indices.numpy()) == {1, 2, 3, 4}


def test_sampled_softmax_learns_a_label_of_frequency_zero():
    layer = SampledSoftmax(Embedding(4, 2, "zeros"), 6, [1, 1, 1, 0])
    assert_close([layer(tf.ones([1, 2]), tf.constant([3]))], [np.log(7)])


@keras_3_only
@pytest.mark.parametrize("combiner", ["mean", "sum", "sqrtn"])
def test_one_weighted_id_is_as_in_keras_rs(combiner):
    layers = pytest.importorskip("keras_rs").layers
    table = layers.TableConfig("t", 4, 2, "ones", None, combiner, "default_device")
    configs = {"a": layers.FeatureConfig("a", table, (2,), (2, 2))}
    given = {"a": tf.constant([1, 2])}, {"a": tf.constant([3.0, -1.0])}
    ours = EmbeddingCollection.from_keras_rs(configs)
    expected = layers.EmbedReduce(4, 2, "ones", combiner=combiner)(given[0]["a"], given[1]["a"])
    for layer in (ours, EmbeddingCollection.from_config(ours.get_config())):
        assert_same([layer(*given)["a"]], [expected])


def test_to_stock_refuses_to_drop_a_penalty():
    model = keras.Sequential([keras.Input([1]), table := Embedding(5, 2, lookup_l2=0.1)])
    with pytest.raises(ValueError, match="set the layer's `lookup_l2` to None"):
        tso.tables.to_stock(model)
    table.lookup_l2 = None
    assert_same(tso.tables.to_stock(model).weights, [table.embeddings.numpy()])


def test_models_that_a_function_named_from_config_loads_share_nothing(tmp_path):
    ids, table = {"a": keras.Input([], dtype="int64", name="a")}, Embedding(5, 2)
    model = keras.Model(ids, EmbeddingCollection({"a": table})(ids))
    model.save(file := tmp_path / ("m.keras" if KERAS_3 else "m.h5"))

    def from_config():
        loaded = [keras.models.load_model(file) for _ in range(2)]
        return loaded + [keras.Model.from_config(model.get_config()) for _ in range(2)]

    assert len({id(each.weights[0]) for each in from_config()}) == 4


@pytest.mark.medium(but=["shared-Embedding"])
@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
@pytest.mark.parametrize("ids", [[[1], [2]], [[1], [1]]], ids=["apart", "shared"])
def test_lookup_l2_on_two_replicas_is_as_on_one(strategy, kind, ids):
    with strategy.scope():
        model = keras.Sequential([keras.Input([1], dtype="int64"), kind(3, 1, "ones", lookup_l2=1)])
        model.compile(tso.optimizers.SparseSGD(0.1), lambda y, found: 0 * found)
    history = model.fit(np.array(ids), np.zeros(2), verbose=0).history
    assert_close([model.weights[0]], [[1, 0.8, 0.8 if ids[1] == [2] else 1]])
    assert KERAS_3 or history["loss"] == [len(np.unique(ids))]


@pytest.mark.medium(but=["native-exact-eager", "tensorflow-bag-eager"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("kind", ["bag", "keyed", "exact"])
def test_forward_mode_differentiation(path, kind, traced):
    layer, ids = EmbeddingBag(5, 2, combiner="mean"), tf.constant([[1, 2], [2, 2]], tf.int64)
    expected = ROWS[ids].mean(1)
    if kind == "keyed":
        (layer := KeyedEmbedding(4, 2)).assign([1, 2], np.ones((2, 2)))
    layer = Embedding(5, 2) if kind == "exact" else layer
    layer(ids)
    if kind == "exact":
        slices = tf.IndexedSlices(tf.ones([1, 2]), [1])
        (optimizer := tso.optimizers.SparseAdam(exact=True)).build(layer.trainable_weights)
        optimizer.apply_gradients([(slices, layer.embeddings)])
    variable = layer.embeddings.value if KERAS_3 else layer.embeddings

    def tangents():
        with tf.autodiff.ForwardAccumulator(variable, tf.constant(ROWS)) as accumulator:
            return accumulator.jvp(layer(ids))

    found = (tf.function(tangents) if traced else tangents)()
    assert_close([found], [expected if kind == "bag" else ROWS[ids]])


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_a_second_derivative_through_the_weights_of_a_bag(path, traced):
    layer = EmbeddingBag(5, 2, keras.initializers.Constant(ROWS))
    ids, weights = tf.constant([[1, 2], [2, 4]]), tf.constant([[1.0, 2.0], [3.0, 4.0]])

    def second(pool):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(weights)
                loss = tf.reduce_sum(pool() ** 2)
            penalty = tf.reduce_sum(inner.gradient(loss, weights) ** 2)
        return tf.convert_to_tensor(outer.gradient(penalty, layer.embeddings))

    def plain():
        return tf.reduce_sum(tso.tables.lookup(layer.embeddings, ids) * weights[..., None], 1)

    layer.build()
    found = (tf.function(second) if traced else second)(lambda: layer(ids, weights))
    assert_close([found], [second(plain)])


def test_lookup_under_autograph_is_silent(caplog):
    table = tf.Variable(ROWS)

    @tf.function
    def rows(ids):
        return tso.tables.lookup(table, ids)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(
            [rows([1]), rows(tf.ragged.constant([[2]])).flat_values], [ROWS[1:2], ROWS[2:3]]
        )
    assert "Please report this" not in caplog.text


@pytest.mark.parametrize("size", [1e20, 1e-30])
def test_sqrtn_takes_weights_of_any_size(path, size):
    layer = EmbeddingBag(3, 1, "ones", combiner="sqrtn")
    with tf.GradientTape() as tape:
        pooled = layer(tf.constant([[1, 2]]), tf.constant([[3 * size, 4 * size]]))
    gradient = tf.convert_to_tensor(tape.gradient(pooled, layer.embeddings))
    assert_close([pooled, gradient], [1.4, [0, 0.6, 0.8]])


def test_sizes_past_the_memory_are_refused_at_once():
    model = keras.Sequential([keras.Input([1]), table := Embedding(5, 64, name="t")])
    for attempt in (
        lambda: EmbeddingBag(10**11, 64).build(),
        lambda: SampledSoftmax(table, 10**11),
        lambda: tso.tables.resize(model, {"t": 10**11}),
    ):
        with pytest.raises(ValueError, match=r"needs [\d,.]+ GB, and this machine has"):
            attempt()


def test_slots_past_the_memory_are_refused_before_any_is_made(monkeypatch):
    monkeypatch.setattr(memory, "usable_memory", lambda: 50e6)
    (table := Embedding(100_000, 64, "zeros")).build()
    with pytest.raises(ValueError, match="rowwise=True"):
        tso.optimizers.SparseAdam().build(table.trainable_weights)
    tso.optimizers.SparseAdagrad(rowwise=True).build(table.trainable_weights)


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/docker/x", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_a_container_counts(tmp_path, group, file):
    for name, text in (("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "12345")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.usable_memory(tmp_path) == 12345


def test_fractions_are_no_keys():
    model = keras.Sequential([keras.Input([], dtype="int64"), KeyedEmbedding(5, 1)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="fractions, gaps"):
        model.predict(np.array([21.0, 21.5]), verbose=0)
