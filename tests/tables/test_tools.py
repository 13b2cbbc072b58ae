"""`lookup`, `convert`, `to_stock` and `resize`."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.reference.optimizers import Oracle
from tests.support import keras

pytestmark = pytest.mark.filterwarnings("error:.*sweep")


@pytest.mark.slow(but=["native-variable"])
@pytest.mark.parametrize("make", [tf.Variable, support.variable])
def test_lookup_makes_any_variable_fit_for_exact_mode(path, make):
    initial = np.random.default_rng(0).normal(size=(9, 2)).astype("f")
    table, optimizer = make(initial), tso.optimizers.SparseAdam(0.1, exact=True)
    oracle = Oracle("SparseAdam", [initial], learning_rate=0.1)

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tso.tables.lookup(table, ids) ** 2) / 2
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    for ids in ([1, 1], [2, 3], [4, 5], [1, 8], [2, 2]):
        step(tf.constant([ids]))
        oracle.step(support.dense([(ids, oracle.weights[0][ids])], oracle.weights))
    support.assert_close([table], oracle.weights, 1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="9"):
        tso.tables.lookup(table, [9])


@pytest.mark.slow(but=["True"])
@keras.utils.register_keras_serializable("tests")
class Doubled(keras.layers.Embedding):
    def call(self, inputs):
        return 2 * super().call(inputs)


@keras.utils.register_keras_serializable("tests")
class Towers(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        draw = keras.initializers.RandomNormal(seed=1)
        self.users = keras.Sequential([keras.layers.Embedding(30, 4, draw)])
        self.items = Doubled(30, 4, draw)

    def call(self, ids):
        return tf.reduce_sum(self.users(ids[:, 0]) * self.items(ids[:, 1]), 1, keepdims=True)


@pytest.mark.medium(but=["False"])
@pytest.mark.parametrize("is_built", [False, True])
def test_convert_gives_a_subclassed_model_exact_mode(is_built, tmp_path):
    model, twin = Towers(), Towers()
    if is_built:
        model.predict(support.ratings()[0], verbose=0)
    assert tso.tables.convert(model) is model
    model.compile(tso.optimizers.SparseSGD(0.5, 0.9, exact=True), "mse")
    twin.compile(keras.optimizers.SGD(0.5, 0.9), "mse")
    for each in (model, twin):
        support.fit(each, 2)
    support.assert_close(model.get_weights(), twin.get_weights())
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", compile=False)
    support.assert_close([loaded(support.ratings()[0])], [model(support.ratings()[0])])


def ranker():
    items = tso.layers.Embedding(30, 4, name="items")
    ids, weights = keras.Input([2], dtype="int32"), keras.Input([2])
    features = {
        "pair": tso.layers.Feature(items, "sqrtn"),
        "again": tso.layers.Feature(items, "sum"),
    }
    both = tso.layers.EmbeddingCollection(features, concatenate=True, name="all")
    bag = tso.layers.EmbeddingBag(30, 3, mask_zero=True, combiner="mean", name="bag")
    parts = [both({"pair": ids, "again": ids}, {"pair": weights}), bag(ids, weights)]
    parts.append(keras.layers.Flatten()(items(ids)))
    return keras.Model([ids, weights], keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))


IDS, TARGETS = support.ratings()
X = [np.where(IDS < 9, 0, IDS), np.float32(IDS % 3)]


@pytest.mark.slow
def test_to_stock_loads_without_the_package(tmp_path):
    model = ranker()
    model.compile(tso.optimizers.SparseAdam(0.05, exact=True), "mse")
    model.fit(X, TARGETS, 8, verbose=0)
    copy = tso.tables.to_stock(model)
    assert copy.count_params() == model.count_params()
    copy.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", *X, model.predict(X, verbose=0))
    script = """
import sys, numpy as np, tensorflow as tf
*x, y = np.load("data.npz").values()
found = tf.keras.models.load_model("model.keras").predict(x, verbose=0)
np.testing.assert_allclose(found, y, atol=1e-5)
assert "tf_sparse_optim" not in sys.modules
"""
    support.run_python("-c", script, cwd=tmp_path)


def test_to_stock_takes_a_sequential_model_and_says_what_it_cannot_express():
    model = keras.Sequential([keras.Input([2], dtype="int32"), tso.layers.EmbeddingBag(30, 3)])
    support.assert_close([tso.tables.to_stock(model)(IDS)], [model(IDS)])
    queries, labels = keras.Input([3]), keras.Input([], dtype="int32")
    softmax = tso.layers.SampledSoftmax(tso.layers.Embedding(9, 3), 2, name="tied")
    with pytest.raises(ValueError, match=r"cannot express tied \(SampledSoftmax\)"):
        tso.tables.to_stock(keras.Model([queries, labels], softmax(queries, labels)))
    with pytest.raises(ValueError, match="lookup_l2"):
        tso.tables.to_stock(support.recommender(layer=tso.layers.Embedding, lookup_l2=0.1))


@pytest.mark.medium
@pytest.mark.slow(but=["exact"])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: tso.optimizers.SparseAdam(0.05, exact=True),
        lambda: tso.optimizers.SparseAdagrad(0.05, rowwise=True, gradient_accumulation_steps=4),
        lambda: tso.optimizers.MovingAverage(
            tso.optimizers.Lookahead(tso.optimizers.SparseAdam(), 4)
        ),
        lambda: support.stock.Adam(0.05),
    ],
    ids=["exact", "accumulating", "wrappers", "stock"],
)
def test_a_resized_model_trains_on_as_the_original(optimizer):
    model = ranker()
    model.compile(optimizer(), lambda y, out: (y - out) ** 2, metrics=["mae"])
    model.fit(X, TARGETS, 8, verbose=0)
    copy = tso.tables.resize(model, {"items": 50, "bag": 31})
    assert copy.get_layer("all").features["pair"].table is copy.get_layer("items")
    assert np.ptp(copy.get_layer("items").get_weights()[0][30:]) > 0.05
    for each in (model, copy):
        each.fit(X, TARGETS, 8, verbose=0, shuffle=False)
        if hasattr(each.optimizer, "swap_weights"):
            each.optimizer.swap_weights()
    support.assert_close([w[:30] for w in copy.get_weights()], model.get_weights())
    assert np.isfinite(copy.train_on_batch([X[0][:8] * 0 + 30, X[1][:8]], TARGETS[:8])).all()


def test_resize_refuses_by_name():
    with pytest.raises(ValueError, match="one table named 'item'"):
        tso.tables.resize(ranker(), {"item": 50})
    with pytest.raises(ValueError, match="can only grow"):
        tso.tables.resize(ranker(), {"items": 5})
    with pytest.raises(TypeError, match="a built Keras model"):
        tso.tables.resize(Towers(), {})
