"""A restore gives the model that was saved, with all that decides its outputs."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import assert_close, assert_same, keras, recommender, state, stock, values
from tests.tables.test_checkpoint_directory import step, trainer
from tests.tables.test_checkpoints import Checkpoints, everything

layers = keras.layers
IDS = {"user": np.array([1, 2, 3]), "item": np.array([4, 1, 0])}


def towers(order, kind="concatenated", optimizer=None, rows=5):
    ids = {name: keras.Input([], dtype="int64", name=name) for name in order}
    if kind == "named":
        out = {name: tso.layers.Embedding(rows, 2, name=f"{name}s")(ids[name]) for name in order}
    else:
        tables = {name: tso.layers.Embedding(rows, 2) for name in order}
        out = tso.layers.EmbeddingCollection(tables, kind == "concatenated")(ids)
    if kind != "concatenated":
        out = layers.Add()([out[name] * (1.0 + (name == "user")) for name in order])
    model = keras.Model(ids, layers.Dense(1)(out))
    if optimizer:
        model.compile(optimizer(), "mse", run_eagerly=True)
    return model


def exact():
    return tso.optimizers.SparseAdam(0.1, exact=True)


def learn(model):
    model.train_on_batch(IDS, np.arange(3.0))
    return model.predict_on_batch(IDS)


@pytest.mark.medium(but=["named"])
@pytest.mark.parametrize("kind", ["concatenated", "apart", "named"])
def test_tables_are_matched_by_feature_or_name(tmp_path, kind):
    saves = Checkpoints(model := towers(["user", "item"], kind, exact), tmp_path)
    following = Checkpoints(server := towers(["item", "user"], kind), tmp_path)
    server.predict_on_batch(IDS)
    for _ in range(2):
        expected = learn(model)
        saves.save(), following.restore()
        assert_close([server.predict_on_batch(IDS)], [expected], 1e-6)
    later = Checkpoints(other := towers(["item", "user"], kind, exact), tmp_path)
    later.restore()
    assert_close([learn(other)], [expected := learn(model)], 1e-6)
    later.save(), following.restore()
    assert_close([server.predict_on_batch(IDS)], [expected], 1e-6)


def test_what_cannot_be_matched_is_refused_in_the_users_names(tmp_path):
    learn(model := towers(["user", "item"], optimizer=stock.Adam))
    Checkpoints(model, tmp_path).save()
    for other, message in (
        (
            towers(["item", "user"], optimizer=stock.Adam),
            "feature '(user|item)' is in another place",
        ),
        (towers(["user", "shop"]), r"features \['item'\] in place of .* feature 'shop'"),
        (
            towers(["user", "item"], rows=6),
            r"/embeddings' of the feature '\w+' is float32 \[5, 2\]",
        ),
        (
            towers(["user", "item"], optimizer=exact),
            "SparseAdam's '.*' for .* feature '\\w+' is absent",
        ),
    ):
        with pytest.raises(ValueError, match=message) as refusal:
            Checkpoints(other, tmp_path).restore()
        assert "weights/" not in str(refusal.value)


def adapted(layer, data):
    layer.adapt(data)
    return layer


WORDS, OTHERS = ["a", "a", "a", "b", "b", "c"], ["c", "c", "c", "b", "b", "d"]
READERS = {
    "strings": (lambda: layers.StringLookup(), WORDS, [*OTHERS, "e"]),
    "integers": (lambda: layers.IntegerLookup(), [7, 7, 7, 2**40, 2**40, 1], [1, 1, 3]),
    "text": (lambda: layers.TextVectorization(output_sequence_length=1), WORDS, OTHERS),
    "idf": (lambda: layers.TextVectorization(output_mode="tf_idf"), WORDS, [*OTHERS, "d", "d"]),
    "bins": (
        lambda: layers.Discretization(num_bins=3),
        [0.0, 1, 2, 3, 4, 5],
        [5.0, 6, 7, 8],
    ),
    "moments": (lambda: layers.Normalization(axis=None), [0.0, 1, 2], [5.0, 9]),
}


def column(data):
    is_whole = all(isinstance(it, int) for it in data)
    return tf.constant([[it] for it in data], tf.int64 if is_whole else None)


def reader(front, x):
    inputs = keras.Input([1], dtype=x.dtype.name)
    found = front(inputs)
    is_id = "int" in str(found.dtype)
    return keras.Model(inputs, (tso.layers.Embedding(9, 2) if is_id else layers.Dense(2))(found))


@pytest.mark.medium(but=["moments"])
@pytest.mark.parametrize("kind", READERS)
def test_a_layer_that_was_adapted_again_gets_what_was_saved(tmp_path, kind):
    make, first, second = READERS[kind]
    x = column(first)
    model, server = (reader(adapted(make(), column(it)), x) for it in (first, second))
    saves = Checkpoints(model, tmp_path, weights_only=True)
    assert "delta" in (saves.save(), saves.save())[1]
    server.predict_on_batch(x)
    Checkpoints(server, tmp_path).restore()
    assert_same([server.predict_on_batch(x)], [model.predict_on_batch(x)])


def test_a_vocabulary_that_changes_reaches_a_follower_and_its_own_file(tmp_path):
    x = column(WORDS)
    model, server = (reader(layers.StringLookup(vocabulary=it), x) for it in (["a", "b"], ["c"]))
    saves, following = (
        Checkpoints(model, tmp_path, weights_only=True),
        Checkpoints(server, tmp_path),
    )
    for changed in (model, model, server):
        changed.layers[1].set_vocabulary(["b", "c", "a"] if changed is model else ["z"])
        saves.save(), following.restore()
        assert_same([server(x)], [model(x).numpy()])
    server.save(tmp_path / "server.keras")
    assert_same([keras.models.load_model(tmp_path / "server.keras")(x)], [model(x).numpy()])


class Remembering(keras.Model):
    def __init__(self, dtype=tf.float32):
        super().__init__()
        kinds = tf.lookup.experimental
        self.names = kinds.MutableHashTable(tf.string, dtype, tf.zeros([2], dtype))
        self.more = {"ids": kinds.DenseHashTable(tf.int64, tf.int64, -1, -2, -3)}
        self.out = layers.Dense(1)
        self(tf.ones([1, 1]))

    def call(self, x):
        return self.out(x)


def test_hash_tables_of_one_s_own_are_saved_and_followed(tmp_path):
    model, server, words = Remembering(), Remembering(), tf.constant(["a", "b", "z"])
    saves, following = (Checkpoints(it, tmp_path, weights_only=True) for it in (model, server))
    server.names.insert(words[2:], tf.ones([1, 2]))
    for at in (None, 0, 1, None):
        if at is not None:
            model.names.insert(words[at : at + 1], [[1.0 + at, 5.0]])
            model.more["ids"].insert(tf.constant([7], tf.int64), tf.constant([at], tf.int64))
        assert ("delta" in str(saves.save())) == (at is None and model.names.size() > 0)
        following.restore()
        assert_same([server.names.lookup(words)], [model.names.lookup(words).numpy()])
    assert server.more["ids"].lookup(tf.constant([7, 8], tf.int64)).numpy().tolist() == [1, -1]
    with pytest.raises(ValueError, match="`tf.lookup` tables are"):
        Checkpoints(Remembering(tf.float64), tmp_path).restore()


def in_modules(table):
    outer, inner = tf.Module(), tf.Module()
    outer.parts, inner.outer, inner.table = [inner], outer, table
    return outer


@pytest.mark.parametrize(
    "nest",
    [
        lambda table: {"a": {"b": [[[table]]]}},
        lambda table: {**{str(key): key for key in range(2000)}, "table": table},
        lambda table: [("name", table)],
        in_modules,
    ],
    ids=["deep", "long", "named", "in modules"],
)
def test_a_hash_table_is_found_however_it_is_held(nest, tmp_path):
    def build():
        table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, -1)
        (model := Remembering()).nest = nest(table)
        return Checkpoints(model, tmp_path, weights_only=True), table

    (saves, table), (following, restored) = build(), build()
    table.insert([3], [4])
    saves.save()
    following.restore()
    assert restored.lookup([3]).numpy().tolist() == [4]


@pytest.mark.medium
def test_a_vocabulary_is_restored_within_fit(tmp_path):
    def fitted(words, epochs, *callbacks):
        keras.utils.set_random_seed(0)
        model = reader(adapted(layers.StringLookup(), column(words)), x := column(WORDS))
        model.compile(tso.optimizers.SparseSGD(0.1), "mse")
        model.fit(x, np.ones((6, 1, 2)), epochs=epochs, callbacks=list(callbacks), verbose=0)
        return model(x).numpy()

    fitted(WORDS, 1, tso.callbacks.DeltaCheckpoint(tmp_path))
    assert_close([fitted(OTHERS, 1, tso.callbacks.DeltaCheckpoint(tmp_path))], [fitted(WORDS, 2)])


def test_a_model_that_is_not_compiled_saves_only_when_told_to(tmp_path):
    with pytest.raises(ValueError, match=r"not compiled.*model.compile\(optimizer\)"):
        Checkpoints(recommender(), tmp_path).save()
    assert not list(tmp_path.iterdir())
    step(model := trainer())
    Checkpoints(model, tmp_path, weights_only=True).save()
    other = trainer()
    assert Checkpoints(other, tmp_path, weights_only=True).restore() == 1
    assert_same(other.weights, model.get_weights())
    assert int(other.optimizer.iterations.numpy()) == 0


def test_optimizers_in_attributes_are_saved_too(tmp_path):
    def adversaries(is_built):
        model = trainer()
        model.critic = tso.optimizers.SparseAdam(0.1)
        if is_built:
            model.critic.build(model.trainable_weights[1:])
        return model

    step(model := adversaries(True))
    model.critic.apply_gradients((tf.ones_like(w), w) for w in model.trainable_weights[1:])
    Checkpoints(model, tmp_path).save()
    with pytest.raises(ValueError, match="build that optimizer first"):
        Checkpoints(adversaries(False), tmp_path).restore()
    Checkpoints(other := adversaries(True), tmp_path).restore()
    assert_same(
        [*everything(other), *state(other.critic)], everything(model) + values(state(model.critic))
    )
