"""Settings that change, writes by others, and ordinary use."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import (
    assert_close,
    assert_same,
    fit,
    keras,
    keras_2_only,
    recommender,
    state,
    values,
    variable,
)
from tf_sparse_optim import optimizers as ours

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_optim")

CHANGES = {
    "momentum": ({"momentum": 0.9}, 0.5),
    "clipnorm": ({"clipnorm": 1.0}, 0.01),
    "global_clipnorm": ({}, 0.01),
    "weight_decay": ({}, 0.5),
    "nesterov": ({"momentum": 0.9}, True),
    "gradient_accumulation_steps": ({"gradient_accumulation_steps": 2}, 3),
}


@pytest.mark.medium(but=["momentum-plain"])
@pytest.mark.slow(but=["momentum-plain", "global_clipnorm-plain", "nesterov-noise"])
@pytest.mark.parametrize("noise", ["plain", "noise"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_that_a_callback_changes_takes_effect(name, noise):
    found, (config, value) = [], CHANGES[name]
    for run_eagerly in (False, True):
        model, optimizer = recommender(), ours.SparseSGD(0.1, **config)
        model.compile(optimizer, "mse", run_eagerly=run_eagerly)

        def change(batch, logs, optimizer=optimizer):
            setattr(optimizer, name, value) if batch == 2 else None

        callbacks = [tso.callbacks.GradientNoise(seed=1)] * (noise == "noise")
        fit(model, callbacks=[*callbacks, keras.callbacks.LambdaCallback(on_batch_begin=change)])
        found.append(values(model.weights))
    assert_close(*found)


def test_a_setting_that_changes_between_fits_takes_effect():
    (model := recommender()).compile(optimizer := ours.SparseSGD(0.1), "mse")
    fit(model)
    optimizer.clipvalue, before = 1e-9, values(model.weights)
    fit(model)
    assert_close(model.weights, before, 1e-7)


def test_a_function_follows_numbers_and_refuses_another_graph():
    w, optimizer = tf.Variable(0.0), ours.SparseSGD(1.0, clipvalue=1.0, loss_scale_factor=2.0)
    step = tf.function(lambda: [optimizer.apply_gradients([(optimizer.scale_loss(4.0), w)])][:0])
    step()
    optimizer.clipvalue, optimizer.loss_scale_factor = 8.0, 4.0
    step()
    optimizer.clipvalue = None
    with pytest.raises(RuntimeError, match="`clipvalue` was 1.0.*Make a new `tf.function`"):
        step()
    optimizer.clipvalue = 2.0
    step()
    assert w.numpy() == -7


def averaged_table():
    """Row 1 has been 1 for a step, and its average is 0.5 less that."""
    table = variable(np.zeros((3, 1), "f"))
    optimizer = ours.MovingAverage(ours.SparseSGD(1.0), 0.5)

    def step(row, size):
        optimizer.apply_gradients([(tf.IndexedSlices(tf.constant([[size]]), [row]), table)])

    step(1, -1.0), step(0, 0.0)
    return table, optimizer, step


@keras_2_only
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "Adagrad"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_separate_legacy_optimizer_is_heard(kind, is_sparse, traced):
    table, optimizer, _ = averaged_table()
    other, gradient = getattr(keras.optimizers.legacy, kind)(9.0), tf.constant([[0.0], [1], [0]])
    gradient = tf.IndexedSlices(gradient[1:2], tf.constant([1])) if is_sparse else gradient

    def step():
        other.apply_gradients([(gradient, table)])

    (tf.function(step) if traced else step)()
    assert table[1] < -7 and optimizer.slot(table, "average")[1] == 0.75


def test_a_raw_op_is_heard():
    table, optimizer, _ = averaged_table()
    tf.raw_ops.AssignVariableOp(resource=table.handle, value=tf.fill([3, 1], 9.0))
    assert optimizer.slot(table, "average")[1] == 0.75


def test_a_function_that_is_older_than_the_optimizer_is_heard():
    table = tf.Variable(np.zeros((3, 1), "f"))
    (write := tf.function(lambda value: table.assign(tf.fill([3, 1], value))))(tf.constant(0.0))
    optimizer = ours.MovingAverage(ours.SparseSGD(1.0), 0.5)
    for row, size in ((1, -1.0), (0, 0.0)):
        optimizer.apply_gradients([(tf.IndexedSlices(tf.constant([[size]]), [row]), table)])
    with pytest.warns(UserWarning, match="traced before the optimizer"):
        write(tf.constant(9.0))
    assert optimizer.slot(table, "average")[1] == 0.75


def test_an_assignment_just_after_set_weights_is_heard():
    table, optimizer, step = averaged_table()
    optimizer.set_weights(values(state(optimizer)))
    table.assign(np.full((3, 1), 9, "f"))
    assert optimizer.slot(table, "average")[1] == 0.75
    step(0, 0.0)
    assert optimizer.slot(table, "average")[1] == (0.75 + 9) / 2


@pytest.mark.parametrize("is_restored", [False, True])
def test_slow_weights_survive_set_weights_and_an_assignment(is_restored):
    def made():
        return variable(np.ones((2, 1), "f")), ours.Lookahead(ours.SparseSGD(1.0), 2)

    (table, optimizer), gradient = made(), tf.IndexedSlices(tf.zeros([1, 1]), [0])
    optimizer.apply_gradients([(gradient, table)])
    saved = values(state(optimizer))
    if is_restored:
        table, optimizer = made()
        table.assign(np.zeros((2, 1), "f")), optimizer.build([table])
    optimizer.set_weights(saved), table.assign(np.full((2, 1), 1 if is_restored else 5, "f"))
    optimizer.apply_gradients([(gradient, table)])
    assert_same([table], [np.full((2, 1), 1 if is_restored else 3)])


def test_early_stopping_has_the_last_word_over_use_ema():
    (model := recommender()).compile(ours.SparseSGD(0.1, use_ema=True), "mse")
    stop = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True, patience=2)
    fit(model, epochs=9, callbacks=[stop])
    assert stop.stopped_epoch == 2
    assert_same(model.weights, stop.best_weights)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: ours.SparseAdam(use_ema=True),
        lambda: ours.MovingAverage(ours.SparseAdam()),
        lambda: ours.Lookahead(ours.SparseAdam()),
    ],
)
def test_a_sequential_model_needs_no_input(optimizer):
    (model := keras.Sequential([keras.layers.Dense(1)])).compile(optimizer(), "mse")
    first, *_, last = model.fit(np.ones((8, 3)), np.full(8, 9.0), 2, 3, verbose=0).history["loss"]
    assert last < first


def test_a_rate_may_be_a_tensor():
    w = tf.Variable(0.0)
    ours.LazyAdam(tf.constant(0.5), tf.constant(0.9)).apply_gradients([(tf.constant(1.0), w)])
    assert_close([w], [-0.5], 1e-4)


def test_averages_are_assigned_beside_a_vocabulary():
    words = keras.layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential([keras.Input([], dtype="string"), words, tso.layers.Embedding(3, 1)])
    model.compile(optimizer := ours.MovingAverage(ours.SparseSGD(0.5), 1.0), "mse")
    before = model.layers[-1].embeddings.numpy()
    model.fit(tf.constant(["a", "b"]), np.ones(2), verbose=0)
    optimizer.assign_average_vars(model.variables)
    assert_same([model.layers[-1].embeddings], [before])


def test_small_steps_add_up_in_float16(path):
    table = variable(np.repeat(np.float16([[1], [-1], [2**-16]]), 500, 1))
    optimizer = ours.SparseSGD(1.0, weight_decay=1e-4)
    gradient = tf.IndexedSlices(tf.zeros([3, 500], tf.float16), tf.range(3))
    step = tf.function(lambda: [optimizer.apply_gradients([(gradient, table)])][:0])
    for _ in range(1000):
        step()
    assert_close([np.float64(table.numpy()).mean(1) / [1, -1, 2**-16]], [[0.9048] * 3], 2e-3)


def test_both_paths_round_float16_alike(native, monkeypatch):
    rng, found = np.random.default_rng(0), []
    steps = np.float32(rng.normal(size=(4, 5000)) * 2.0 ** rng.integers(-30, 18, (4, 5000)))
    for switch in "10":
        monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", switch)
        table = tf.Variable(tf.zeros([4, 5000], tf.float16))
        ours.SparseSGD(1.0).apply_gradients([(tf.IndexedSlices(steps, tf.range(4)), table)])
        found.append(table.numpy())
    assert_same(found[:1], found[1:])


def test_a_batch_as_large_as_the_width_brings_no_warning(path):
    layers = [keras.Input([3], 64, dtype="int64"), tso.layers.EmbeddingBag(1000, 64)]
    model = keras.Sequential([*layers, keras.layers.Dense(64), keras.layers.Dense(1)])
    model.compile(ours.SparseAdam(), "mse")
    x = np.arange(192).reshape(64, 3)
    [line] = tso.tables.audit(model, x, np.ones(64), print_fn=None)
    model.fit(x, np.ones(64), 64, verbose=0)
    assert not line.grows


@pytest.mark.medium(but=["native-Embedding"])
@pytest.mark.parametrize("layer", [tso.layers.Embedding, tso.layers.EmbeddingBag])
def test_mirrored_exact_mode_brings_no_warning(path, strategy, layer):
    found = []
    for scope in (strategy, tf.distribute.get_strategy()):
        with scope.scope():
            (model := recommender(layer=layer)).compile(ours.SparseAdam(0.1, exact=True), "mse")
        fit(model)
        found.append(values(model.weights))
    assert_close(*found, 1e-4)
