"""`EmbeddingCollection`: many features, shared tables, saving."""

import types

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.reference import pooling
from tests.reference.optimizers import Oracle
from tests.support import keras
from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim.layers import Embedding, EmbeddingBag, EmbeddingCollection, Feature

RNG = np.random.default_rng(0)
ITEMS, TAGS = RNG.normal(size=(20, 4)).astype("f"), RNG.normal(size=(9, 3)).astype("f")
IDS = {"z_item": [3, 7, 3], "tags": [[1, 0], [2, 2], [0, 0]], "history": [[3, 4, 5], [], [7]]}
RECENCY = [[1.0, 2.0, 3.0], [], [0.5]]
pytestmark = pytest.mark.usefixtures("path")


def collection(**options):
    items = Embedding(20, 4, name="items")
    tags = EmbeddingBag(9, 3, mask_zero=True, combiner="sqrtn", name="tag_table")
    features = {"z_item": items, "tags": tags, "history": Feature(items, "mean")}
    layer = EmbeddingCollection(features, **options)
    layer.build(None)
    items.set_weights([ITEMS]), tags.set_weights([TAGS])
    return layer


def batch(**changes):
    ids = {**IDS, **changes}
    given = {name: tf.constant(ids[name]) for name in ("z_item", "tags")}
    given["history"] = tf.ragged.constant(ids["history"], tf.int64)
    return given, {"history": tf.ragged.constant(RECENCY)}


def expected(items=ITEMS, tags=TAGS):
    return [
        items[IDS["z_item"]],
        pooling.pool(tags, IDS["tags"], None, "sqrtn", True),
        pooling.pool(items, IDS["history"], RECENCY, "mean"),
    ]


def test_a_dict_or_one_matrix_in_the_given_order():
    found = collection()(*batch())
    support.assert_close([found[name] for name in IDS], expected())
    support.assert_close([collection(concatenate=True)(*batch())], [np.hstack(expected())])


def test_ids_that_are_not_pooled_keep_their_shape():
    layer, ragged = collection(), tf.ragged.constant([[1, 2], [3]])
    ids, weights = batch(z_item=[[[1, 2]], [[3, 4]]])
    support.assert_same([layer(ids, weights)["z_item"]], [ITEMS[[[[1, 2]], [[3, 4]]]]])
    found = layer({**ids, "z_item": ragged}, weights)["z_item"]
    support.assert_same([found.flat_values, found.row_splits], [ITEMS[1:4], [0, 2, 3]])


@pytest.mark.medium(but=["native-True-True"])
@pytest.mark.slow(but=["native-True-True", "tensorflow-False-False"])
@pytest.mark.parametrize("concatenate", [False, True])
@pytest.mark.parametrize("exact", [False, True])
def test_a_shared_table_takes_one_step_on_the_sum_of_its_gradients(concatenate, exact):
    layer, optimizer = (
        collection(concatenate=concatenate),
        tso.optimizers.SparseAdam(0.1, exact=exact),
    )
    oracle = Oracle("SparseAdam", [ITEMS, TAGS], learning_rate=0.1)

    @tf.function
    def step(ids, weights):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(x**2) / 2 for x in tf.nest.flatten(layer(ids, weights)))
        variables = layer.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    for _ in range(3):
        step(*batch())
        item, tags, history = expected(*oracle.weights)
        ids, rows = pooling.gradient(history, IDS["history"], RECENCY, "mean")
        of_items = np.concatenate([IDS["z_item"], ids]), np.vstack([item, rows])
        oracle.step([of_items, pooling.gradient(tags, IDS["tags"], None, "sqrtn", True)])
    support.assert_close(layer.get_weights(), oracle.weights, 1e-4)


@pytest.mark.medium(but=["native-eager"])
@pytest.mark.parametrize("mode", ["eager", "static", "dynamic"])
def test_a_feature_that_the_loss_does_not_use_touches_no_row(mode):
    layer, optimizer = collection(), tso.optimizers.SparseAdamW(0.1, weight_decay=0.5)

    def gradients(z_item):
        ids, weights = batch()
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(
                layer({**ids, "z_item": z_item, "tags": z_item[:, None]}, weights)["z_item"]
            )
        return tape.gradient(loss, layer.trainable_weights)

    spec = tf.TensorSpec([None if mode == "dynamic" else 3], tf.int32)
    run = gradients if mode == "eager" else tf.function(gradients, input_signature=[spec])
    items, tags = run(tf.constant(IDS["z_item"]))
    optimizer.apply_gradients([(items, layer.trainable_weights[0])])
    assert tags is None
    assert list(np.flatnonzero((layer.get_weights()[0] != ITEMS).any(axis=1))) == [3, 7]


def test_errors_name_the_feature():
    layer, (ids, weights) = collection(concatenate=True), batch()
    for given, cause in [
        (({"tags": ids["tags"]},), r"lacks the features \['z_item', 'history'\]"),
        ((ids, {"story": weights["history"]}), r"`weights` has the unknown features \['story'\]"),
        (({**ids, "z_item": ids["tags"]},), r"`z_item` must be \[batch\] or \[batch, 1\]"),
        ((ids, {"tags": tf.ones([3, 3])}), "weights of `tags` must have the shape"),
    ]:
        with pytest.raises(ValueError, match=cause):
            layer(*given)
    with pytest.raises(tf.errors.InvalidArgumentError, match="history"):
        layer(*batch(history=[[3, 4, 20], [], [7]]))
    with pytest.raises(TypeError, match=r"features\['a'\]` must be a tso.layers.Embedding"):
        EmbeddingCollection({"a": keras.layers.Embedding(3, 2)})
    with pytest.raises(ValueError, match="combiner"):
        Feature(Embedding(3, 2), "max")


def tied_model():
    """One table in a nested model, in a collection and in a softmax."""
    items = Embedding(20, 4, name="items")
    inputs = {"b": keras.Input([], dtype="int32"), "a": keras.Input([3], dtype="int32")}
    features = {"b": Embedding(20, 2, name="users"), "a": Feature(items, "mean")}
    both = EmbeddingCollection(features, concatenate=True, name="all")(inputs)
    tower = keras.Sequential([keras.Input([], dtype="int32"), items], name="tower")
    queries = keras.layers.Add()([keras.layers.Dense(4)(both), tower(inputs["b"])])
    losses = tso.layers.SampledSoftmax(items, 5, seed=1, name="softmax")(queries, inputs["b"])
    model = keras.Model(inputs, losses)
    model.compile(tso.optimizers.SparseAdam(0.05, exact=True), "mae")
    return model


@pytest.mark.slow(but=["native-model.keras"])
@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
def test_shared_tables_and_the_order_survive_saving(file, tmp_path):
    x = {"b": RNG.integers(0, 20, 8, np.int32), "a": RNG.integers(0, 20, (8, 3), np.int32)}
    model = tied_model()
    model.train_on_batch(x, np.zeros(8))
    model.save(tmp_path / file)
    resumes = file == ("model.keras" if support.KERAS_3 else "model.h5")
    loaded = keras.models.load_model(tmp_path / file, compile=resumes)
    features = loaded.get_layer("all").features
    assert list(features) == ["b", "a"]
    for each in (
        loaded,
        keras.models.clone_model(model),
        keras.Model.from_config(model.get_config()),
    ):
        table = each.get_layer("tower").layers[-1]
        assert each.get_layer("all").features["a"].table is table is each.get_layer("softmax").table
        assert table is not model.get_layer("softmax").table
    if resumes:
        for each in (model, loaded):
            each.train_on_batch(x, np.zeros(8))
    support.assert_close(loaded.get_weights(), model.get_weights())


def test_models_that_a_layer_rebuilds_share_no_table():
    model = tied_model()

    class Critics(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.all = [keras.Model.from_config(model.get_config()) for _ in range(2)]
            self.all += [keras.models.clone_model(model) for _ in range(2)]

    critics = Critics.from_config({}).all
    assert len({id(each.get_layer("softmax").table) for each in critics}) == 4


@pytest.mark.slow(but=["native"])
def test_ragged_inputs_fit_and_export_in_stock_ops(tmp_path):
    class Ranker(keras.Model):
        def __init__(self):
            super().__init__()
            self.tables, self.head = collection(concatenate=True), keras.layers.Dense(1)

        def call(self, ids):
            return self.head(self.tables(ids))

    model, ids = Ranker(), batch()[0]
    model.compile(tso.optimizers.SparseAdam(0.05, exact=True), "mse")
    data = tf.data.Dataset.from_tensors((ids, tf.ones([3, 1]))).repeat(10)
    losses = model.fit(data, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    module = tf.Module()
    specs = tf.nest.map_structure(tf.type_spec_from_value, ids)
    module.weights = [raw(weight) for weight in model.weights]
    module.serve = tf.function(lambda ids: model(ids), input_signature=[specs])
    tf.saved_model.save(module, tmp_path)
    assert b"Tso" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    support.assert_close([loaded.serve(ids)], [model(ids)])


def test_from_keras_rs():
    table = types.SimpleNamespace(
        name="movies",
        vocabulary_size=20,
        embedding_dim=4,
        initializer=keras.initializers.Constant(ITEMS),
        combiner="mean",
        optimizer="adam",
    )
    configs = [
        types.SimpleNamespace(name=name, table=table, input_shape=shape)
        for name, shape in (("movie", (2,)), ("seen", (2, 2)))
    ]
    layer = EmbeddingCollection.from_keras_rs(configs)
    found = layer({"movie": tf.constant([1, 2]), "seen": tf.constant([[1, 2], [3, 3]])})
    assert len(layer.weights) == 1
    support.assert_close(
        [found["movie"], found["seen"]], [ITEMS[1:3], [ITEMS[1:3].mean(0), ITEMS[3]]]
    )


@pytest.mark.medium(but=["native-True"])
@pytest.mark.parametrize("exact", [False, True])
def test_results_do_not_depend_on_the_thread_count(native, monkeypatch, exact):
    ids, results = (RNG.random((3, 1024, 16)) ** 4 * 50_000).astype(int), []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", threads)
        draw = keras.initializers.RandomNormal(seed=1)
        tables = {name: EmbeddingBag(50_000, 32, draw, combiner="mean") for name in "ab"}
        layer, optimizer = EmbeddingCollection(tables, True), tso.optimizers.SparseAdam(exact=exact)
        for each in ids:
            with tf.GradientTape() as tape:
                loss = layer({"a": tf.constant(each), "b": tf.constant(each[:, :3])}) ** 2
            variables = layer.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        results.append(layer.get_weights())
    for other in results[1:]:
        support.assert_same(other, results[0])


def test_a_native_step_writes_no_row_for_each_id(native):
    layer, optimizer = collection(), tso.optimizers.SparseAdam()

    @tf.function
    def step(ids, weights):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(x**2) for x in layer(ids, weights).values())
        variables = layer.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    graph = step.get_concrete_function(*batch()).graph
    needed, pending = set(), [op for op in graph.get_operations() if op.type.startswith("Tso")]
    while pending:
        if (op := pending.pop()) not in needed:
            needed.add(op)
            pending += [x.op for x in op.inputs] + op.control_inputs
    assert sorted(op.type for op in needed if op.type.startswith("Tso")) == ["TsoApply", "TsoPool"]
    gathered = [op.outputs[0].shape for op in needed if "Gather" in op.type]
    assert all(shape.rank == 1 for shape in gathered)
