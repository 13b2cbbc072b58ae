"""What goes into a keyed table, and how it is saved."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import STACKS, Keyed, adam, contents, drifting, model_on, train
from tests.keyed.test_map import EDGES, held, int64
from tests.support import KERAS_3, assert_close, assert_same, keras, keras_3_only, state, values

Collection, Feature = tso.layers.EmbeddingCollection, tso.layers.Feature


def test_no_key_is_reserved(path):
    rows = (layer := Keyed(len(EDGES), 2))(int64(EDGES), training=True).numpy()
    assert held(layer) == set(EDGES) and len(np.unique(rows, axis=0)) == len(EDGES) and rows.all()
    assert_same([layer(tf.bitcast(int64(EDGES), tf.uint64))], [rows])
    assert_same([layer(tf.constant([0, -1, 1], tf.int8))], [rows[:3]])


@pytest.mark.slow(but=["native"])
def test_strings_are_known_by_their_fingerprints(path, tmp_path):
    words = np.array([["tea", "", "é"], ["milk", "tea", ""]])
    inputs = keras.Input([3], dtype="string")
    rows = (layer := Keyed(9, 2, mask_value=""))(inputs)
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(rows))
    model.compile(adam(), "mse")
    model.fit(tf.constant(words), np.ones((2, 2)), verbose=0)
    prints = tf.bitcast(tf.fingerprint(tf.constant(["tea", "é", "milk"])), tf.int64).numpy()
    tea, accent, milk = (contents(layer)[key] for key in prints)
    assert layer.size() == 3
    assert_close([model(tf.constant(words))], [[(tea + accent) / 2, (milk + tea) / 2]], 1e-6)
    model.save(file := str(tmp_path / ("m.keras" if KERAS_3 else "m.h5")))
    assert_same([keras.models.load_model(file)(tf.constant(words))], [model(tf.constant(words))])
    layer.assign(["new"], [[1, 2]]), layer.remove(words[0])
    assert_same([layer(tf.constant(["new", "tea"]))], [[[1, 2], [0, 0]]])


def test_padding_gives_zeros_and_touches_no_row(path):
    (layer := Keyed(4, 2, "ones", mask_value=-1, min_count=2)).build()
    layer.embeddings.assign(np.full((5, 2), np.nan))
    with tf.GradientTape() as tape:
        rows = layer(int64([[7, -1], [-1, 7]]), training=True)
    assert_same([rows], [[[[1, 1], [0, 0]], [[0, 0], [1, 1]]]])
    assert tape.gradient(rows, layer.embeddings).indices.numpy().tolist() == [1, 1]
    assert layer.statistics() == (1, 0, 0)


def test_any_shape_of_keys(path):
    layer = Keyed(9, 2, mask_value=0)
    five, six = layer(int64([5, 6]), training=True).numpy()
    assert_same([layer(int64(5)), layer(int64([[[6]]]))], [five, [[[six]]]])
    assert layer(tf.zeros([0, 3], tf.int64), training=True).shape == (0, 3, 2)
    ragged = layer(tf.ragged.constant([[6, 5], [], [0]], tf.int64), training=True)
    assert ragged.to_list() == [[[*six], [*five]], [], [[0, 0]]]
    assert_same([layer(tf.sparse.from_dense(int64([[0, 5]])))], [[[[0, 0], five]]])


def test_in_a_collection_features_share_a_table_and_one_call(path):
    items, users = Keyed(3, 2, mask_value=-1, ttl=1), tso.layers.Embedding(5, 1, "ones")
    layer = Collection({"item": items, "user": users, "seen": Feature(items, "mean")}, True)
    ids = {
        "item": int64([2**40, 8]),
        "user": int64([0, 4]),
        "seen": tf.ragged.constant([[8, -1, 9], [-1]], tf.int64),
    }
    weights = {"seen": tf.ragged.constant([[1.0, 5.0, 3.0], [1.0]])}
    assert not layer(ids, weights).numpy()[:, :2].any() and items.size() == 0
    found, rows = layer(ids, weights, training=True), contents(items)
    expected = [[*rows[2**40], 1, *(rows[8] + 3 * rows[9]) / 4], [*rows[8], 1, 0, 0]]
    assert_close([found], [expected], 1e-6)


def collected(optimizer):
    table, keys = Keyed(8, 3, min_count=2, name="table"), keras.Input([2], dtype="int64")
    layer = Collection({"sum": Feature(table, "sum"), "mean": Feature(table, "mean")}, True)
    rows = [layer({"sum": keys, "mean": keys}), keras.layers.Flatten()(table(keys))]
    model = keras.Model(keys, keras.layers.Dense(1)(keras.layers.Concatenate()(rows)))
    model.compile(optimizer, "mse")
    return model


def alone(optimizer):
    return model_on(Keyed(8, 3, "truncated_normal", min_count=2, evict="lfu", ttl=6), optimizer)


@pytest.mark.medium(but=["model-exact-alone"])
@pytest.mark.slow(but=["model-exact-alone", "checkpoint-accumulation-collected"])
@pytest.mark.parametrize("make", [alone, collected])
@pytest.mark.parametrize("name", ["adam", "exact", "accumulation"])
@pytest.mark.parametrize("form", ["model", "checkpoint", *["weights"] * KERAS_3])
def test_a_saved_run_resumes_bit_for_bit(make, name, form, tmp_path):
    def checkpoint(model):
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    train(model := make(STACKS[name]()), range(7))
    if form == "model":
        model.save(file := str(tmp_path / ("m.keras" if KERAS_3 else "m.h5")))
        resumed = keras.models.load_model(file)
    else:
        (resumed := make(STACKS[name]())).optimizer.build(resumed.trainable_variables)
    if form == "checkpoint":
        checkpoint(resumed).read(checkpoint(model).write(str(tmp_path / "c")))
    elif form == "weights":
        model.save_weights(file := str(tmp_path / "m.weights.h5"))
        resumed.load_weights(file)
    for each in (model, resumed):
        train(each, range(7, 14))
    assert_same(
        [*resumed.weights, *state(resumed.optimizer)],
        values([*model.weights, *state(model.optimizer)]),
    )


def test_an_export_serves_strings_in_stock_ops(tmp_path):
    words = keras.Input([], dtype="string")
    model = keras.Model(words, Keyed(9, 2, ttl=9, mask_value="")(words))
    model.compile(adam(exact=True), "mse")
    for word in ("tea", "milk"):
        model.train_on_batch(tf.constant([word]), np.ones((1, 2)))
    model.export(str(tmp_path))
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"Tso" not in graph and b"PyFunc" not in graph
    asked, served = tf.constant(["milk", "salt", "tea", ""]), tf.saved_model.load(str(tmp_path))
    assert_same([served.serve(asked)], [model(asked)])
    assert model(asked).numpy().any(1).tolist() == [True, False, True, False]


class Own(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table, self.head = Keyed(8, 1), keras.layers.Dense(1)

    def call(self, keys, training=None):
        return self.head(tf.reduce_sum(self.table(keys), 1))

    def get_config(self):
        return {}


@pytest.mark.filterwarnings("ignore:Keras 2 loads no")
def test_a_subclassed_model_trains_and_loads(tmp_path):
    (model := Own()).compile(adam(), "mse")
    model.fit(*drifting(0), verbose=0)
    assert held(model.table) == set(drifting(0)[0].ravel())
    model.save(file := str(tmp_path / "m.keras"))
    loaded = keras.models.load_model(file, {"Own": Own})
    assert_same([loaded(keys := int64(drifting(0)[0]))], [model(keys)])


@keras_3_only
def test_a_stateless_call_reads_the_given_map_and_cannot_train():
    (full := Keyed(4, 2))(int64([5]), training=True)
    (empty := Keyed(4, 2)).build()
    given = values(full.trainable_variables), values(full.non_trainable_variables)
    assert_same([empty.stateless_call(*given, int64([5, 6]))[0]], [full(int64([5, 6]))])
    with pytest.raises(ValueError, match="statelessly"):
        empty.stateless_call(*given, int64([5]), training=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capacity": 0}, "`capacity` must be at least 1"),
        ({"capacity": 10**12}, "`capacity` must be at most"),
        ({"capacity": 2 * 10**9, "output_dim": 4096}, "needs 32,8.* GB, and this machine has"),
        ({"min_count": 0}, "`min_count`"),
        ({"evict": "fifo"}, "`evict`"),
        ({"ttl": 0}, "`ttl`"),
        ({"mask_value": 0.5}, "`mask_value`"),
        ({"embeddings_initializer": "glorot_uniform"}, "got GlorotUniform"),
        ({"embeddings_initializer": keras.initializers.Constant([[1, 2]] * 5)}, "`assign`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Keyed(**{"capacity": 4, "output_dim": 2, **arguments}).build()


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda layer: layer(tf.constant([1.0]), training=True), "integers or strings, got float"),
        (lambda layer: layer(keras.Input([2])), "keras.Input"),
        (lambda layer: Collection({"a": layer})({"a": keras.Input([2])}), "keras.Input"),
        (lambda layer: layer(tf.constant(["a"]), training=True), "`mask_value` 0"),
        (lambda layer: layer.remove([1.0]), "integers or strings"),
        (lambda layer: layer.assign([2, 2], np.ones((2, 2))), "distinct"),
        (lambda layer: layer.assign([2], np.ones((1, 3))), r"shape \(1, 2\)"),
        (lambda layer: layer.assign([0], np.ones((1, 2))), "is the `mask_value`"),
        (lambda layer: layer.assign([2, 3, 4], np.ones((3, 2))), "room for 2 more keys, got 3"),
        (lambda layer: tf.function(layer.size)(), "between steps"),
    ],
)
def test_bad_input_changes_nothing(work, message):
    (layer := Keyed(2, 2, mask_value=0))(int64([1]), training=True)
    before = values(layer.weights)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        work(layer)
    assert_same(layer.weights, before)


def test_a_model_goes_on_a_chip_with_a_map_of_its_own(tmp_path):
    train(model := model_on(table := Keyed(8, 3, name="table"), adam(exact=True)), range(2))
    before, design = values(table.weights), tso.puma.Crossbar(adc_bits=None)
    chip = tso.puma.convert(model, design)
    assert_close([chip(keys := drifting(0)[0])], [model(keys)], 1e-3)
    chip.compile(adam(exact=True), "mse", run_eagerly=True)
    checkpoints = tso.tables.Checkpoints(chip, tmp_path)
    for step in (8, 9):
        train(chip, [step]), checkpoints.save()
    assert_same(table.weights, before)
    tso.tables.Checkpoints(server := tso.puma.convert(model, design), tmp_path).restore()
    assert held(server.get_layer("table")) == held(chip.get_layer("table")) != held(table)
    assert_close([server(keys := drifting(8)[0])], [chip(keys)], 1e-4)
