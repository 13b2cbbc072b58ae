"""Tables where Keras would choose XLA, and a compiled tower beside them."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import KERAS_3, assert_close, assert_same, keras, keras_3_only, state, values
from tf_sparse_optim.layers import Compiled, Embedding, EmbeddingBag, EmbeddingCollection

BadId = tf.errors.InvalidArgumentError


@pytest.fixture
def gpu(monkeypatch):
    found = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: found)


def ranker(table=None, tower=None, **options):
    ids = {"item": keras.Input([2], dtype="int64", name="item")}
    rows = EmbeddingCollection({"item": table or EmbeddingBag(4, 3, "ones")}, True)(ids)
    model = keras.Model(ids, (tower or keras.layers.Dense(1, kernel_initializer="ones"))(rows))
    model.compile(
        options.pop("optimizer", None) or tso.optimizers.SparseAdam(0.1), "mse", **options
    )
    return model


@keras_3_only
def test_auto_chooses_no_xla_for_our_tables_and_true_still_compiles(gpu):
    stock = keras.Sequential([keras.Input([2]), keras.layers.Embedding(4, 3)])
    stock.compile()
    assert stock.jit_compile and ranker(jit_compile=True).jit_compile
    tso.tables.convert(stock).compile()
    assert not stock.jit_compile
    for table in (Embedding(4, 3), EmbeddingBag(4, 3), tso.layers.KeyedEmbedding(4, 3)):
        (model := keras.Sequential([table])).compile()
        assert not model.jit_compile


@keras_3_only
@pytest.mark.parametrize("kind", [tf.RaggedTensor.from_tensor, tf.sparse.from_dense])
def test_uneven_ids_train_by_default_where_there_is_a_gpu(gpu, kind):
    (model := keras.Sequential([EmbeddingBag(4, 1, "zeros")])).compile("sgd", "mse")
    model.layers[0].build(), setattr(model, "built", True)
    model.fit(tf.data.Dataset.from_tensors((kind(tf.constant([[1, 2]])), [1.0])), verbose=0)
    assert_close(model.weights, [[0, 0.02, 0.02, 0]])


def test_sparse_ids_under_xla_are_refused_with_the_cure():
    with pytest.raises(ValueError, match="XLA cannot take the sparse ids.*Compiled"):
        tf.function(EmbeddingBag(4, 1), jit_compile=True)(tf.sparse.from_dense([[1, 2]]))


def normalized():
    layers = [keras.layers.Dense(1, kernel_initializer="ones"), keras.layers.Reshape([1, 1])]
    scale = keras.layers.BatchNormalization(beta_initializer="ones", epsilon=1.0)
    return keras.Sequential([*layers, scale, keras.layers.Flatten()])


def test_a_bad_id_in_a_compiled_fit_does_not_ruin_what_a_stock_optimizer_trains():
    model = ranker(tower=normalized(), optimizer="sgd", jit_compile=True)
    with pytest.raises(BadId, match="got 99"):
        model.fit({"item": np.array([[0, 99]])}, np.zeros(1), verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


@pytest.mark.medium(but=["end of fit"])
@pytest.mark.parametrize("place", [1, 2], ids=["next step", "end of fit"])
def test_a_bad_id_in_a_compiled_fit_writes_nothing_and_is_raised(place):
    ids, y = np.array([[0, 1], [1, 2], [2, 3]]), np.zeros(3)
    expected, model = (ranker(tower=normalized(), jit_compile=it) for it in (False, True))
    expected.fit({"item": ids[:place]}, y[:place], 1, shuffle=False, verbose=0)
    ids[place, 1] = 99
    with pytest.raises(BadId, match=r"`item` must be in \[0, 4\), got 99"):
        model.fit({"item": ids}, y, 1, shuffle=False, verbose=0)
    assert_close(*(values(m.weights + state(m.optimizer)) for m in (model, expected)))
    model.fit({"item": ids[:1]}, y[:1], verbose=0)


@pytest.mark.parametrize("how", ["save", "checkpoints", "step"])
def test_after_a_compiled_function_of_the_user_the_next_step_or_save_raises(how, tmp_path):
    model = ranker()
    predict = tf.function(lambda ids: model({"item": ids}), jit_compile=True)
    for _ in range(2):
        assert_same([predict(np.array([[0, 1], [0, -7]]))], [[[6], [np.nan]]])
    with pytest.raises(BadId, match="`item`.*got -7"):
        if how == "step":
            model.train_on_batch({"item": np.zeros((1, 2), int)}, np.zeros(1))
        elif how == "save":
            model.save_weights(str(tmp_path / "m.weights.h5"))
        else:
            tso.tables.Checkpoints(model, tmp_path).save()


def tower():
    draw = keras.initializers.RandomNormal(seed=1)
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    return keras.Sequential(
        [
            keras.layers.Dense(4, "tanh", kernel_initializer=draw, **penalties),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dense(1, kernel_initializer=draw),
        ]
    )


@pytest.mark.medium(but=["eager"])
@pytest.mark.parametrize("how", ["traced", "eager", "second device"])
def test_a_compiled_tower_trains_as_a_plain_one(how, tmp_path):
    rng, found = np.random.default_rng(0), []
    x, y = {"item": rng.integers(0, 4, (16, 2))}, rng.random(16)
    for wrap in (lambda same: same, Compiled):
        with tf.device("CPU:0"):
            (table := EmbeddingBag(4, 3, keras.initializers.RandomNormal(seed=2))).build()
        with tf.device("CPU:1" if how == "second device" else "CPU:0"):
            optimizer = tso.optimizers.SparseSGD(0.05)
            model = ranker(table, wrap(tower()), run_eagerly=how == "eager", optimizer=optimizer)
            losses = model.fit(x, y, 8, 2, shuffle=False, verbose=0).history["loss"]
            found.append([losses, model.predict(x, verbose=0)])
            found[-1] += values(model.trainable_weights + model.non_trainable_weights)
    assert_close(*found, 1e-4)
    if how == "traced":
        model.save(file := tmp_path / ("m.keras" if KERAS_3 else "m.h5"))
        assert_close([keras.models.load_model(file)(x)], found[1][1:2])


def test_the_tower_is_compiled_both_ways_and_the_tables_stay_fused(native):
    model, batch = ranker(tower=Compiled(tower())), ({"item": tf.ones([3, 2], "int64")}, tf.ones(3))
    [line] = tso.tables.audit(model, *batch, print_fn=None)
    graph = tf.function(model.train_step).get_concrete_function(batch).graph
    compiled = [op for op in graph.get_operations() if op.node_def.attr["_XlaMustCompile"].b]
    assert (line.path, line.detours, len(compiled)) == ("native", (), 2)
    assert "MatMul" not in {op.type for op in graph.get_operations()}


@pytest.mark.parametrize("is_inside", [False, True])
def test_masks_pass_in_and_out(is_inside):
    inner, mean = [keras.layers.Activation("relu")], keras.layers.GlobalAveragePooling1D()
    layers = [Compiled(keras.Sequential(inner + [mean] * is_inside))] + [mean] * (not is_inside)
    table = Embedding(4, 1, keras.initializers.Constant([[9], [1], [2], [3]]), mask_zero=True)
    model = keras.Sequential([keras.Input([3], dtype="int64"), table, *layers])
    ids = np.array([[3, 1, 0]])
    assert_same([model(ids), model.predict(ids, verbose=0)], [[[2]]] * 2)


def test_training_passes_through_and_dropout_draws_anew():
    layer, x = Compiled(keras.layers.Dropout(0.5)), tf.ones([1, 200])
    layer(x)
    train = tf.function(lambda: layer(x, training=True))
    first, second = train().numpy(), train().numpy()
    assert set(first.flat) == {0, 2} and (first != second).any()
    assert_same([layer(x, training=False)], [x])


def test_a_table_inside_is_refused():
    with pytest.raises(ValueError, match=r"holds the tables \['t'\]"):
        Compiled(keras.Sequential([Embedding(4, 1, name="t")]))
