"""However a user reads a table in exact mode, it is the dense optimizer's.

The reference is the same optimizer on a stock `Embedding`, which it sweeps.
"""

import pickle
import threading
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import (
    KERAS_3,
    assert_close,
    create,
    fit,
    keras,
    label,
    ratings,
    recommender,
    state,
    stock,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*Use tso.layers.Embedding")

ALL_IDS = np.arange(30, dtype=np.int32).reshape(15, 2)
WEIGHTS = "w.weights.h5" if KERAS_3 else "w.h5"


def exact():
    return tso.optimizers.SparseAdamW(0.05, 0.5, exact=True)


def compare(story, folder=None, **options):
    """Runs `story(model)` on both models, and compares what it yields and the final weights."""
    seen = []
    for layer in (tso.layers.Embedding, keras.layers.Embedding):
        model = recommender(layer=layer)
        model.compile(exact(), "mse", **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Exact mode sweeps")
            seen.append([*tf.nest.flatten(list(story(model))), *model.get_weights()])
    assert_close(*seen, 2e-5)


def steps(model):
    for batch in zip(*(np.split(part, 12) for part in ratings())):
        model.train_on_batch(*batch)


@pytest.mark.slow(but=["native-"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"run_eagerly": True},
        pytest.param({"jit_compile": True}, marks=pytest.mark.slow),
        pytest.param({"steps_per_execution": 4}, marks=pytest.mark.slow),
    ],
    ids=label,
)
def test_fit_validation_and_a_predict_traced_before(path, options):
    def story(model):
        seen = [model.predict(ALL_IDS, verbose=0)]
        look = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(model.predict(ALL_IDS, verbose=0))
        )
        halve = keras.callbacks.LearningRateScheduler(lambda _, lr: float(lr) / 2)
        history = fit(
            model, 2, validation_data=(ALL_IDS, np.ones((15, 1))), callbacks=[look, halve]
        )
        return [
            seen,
            history.history["val_loss"],
            values(v for v in state(model.optimizer) if len(v.shape)),
        ]

    compare(story, **options)


@pytest.mark.medium
def test_checkpoint_and_early_stopping(tmp_path):
    def story(model):
        stop = keras.callbacks.EarlyStopping(
            "loss", patience=1, mode="max", restore_best_weights=True
        )
        save = keras.callbacks.ModelCheckpoint(
            str(tmp_path / WEIGHTS), save_weights_only=True, save_freq=4
        )
        fit(model, 3, callbacks=[stop, save])
        yield model.get_weights()
        steps(model)
        model.load_weights(str(tmp_path / WEIGHTS))
        yield model.predict(ALL_IDS, verbose=0)
        steps(model)

    compare(story)


@pytest.mark.medium
def test_setting_weights_and_changing_the_optimizer_leave_no_debt():
    def story(model):
        steps(model)
        model.set_weights(recommender().get_weights())
        yield model.predict(ALL_IDS, verbose=0)
        first = model.optimizer
        for optimizer in (first, stock.SGD(0.1), exact(), tso.optimizers.SparseAdam(), first):
            model.compile(optimizer, "mse")
            if optimizer is first:  # As the manual asks, on going back to an earlier optimizer.
                optimizer.build(model.trainable_variables)
            steps(model)

    compare(story)


def test_a_checkpoint_restores_over_unsettled_steps(tmp_path):
    def story(model):
        steps(model)
        checkpoint = tf.train.Checkpoint(optimizer=model.optimizer, model=model)
        saved = checkpoint.save(tmp_path / "c")
        steps(model)
        checkpoint.restore(saved)
        steps(model)
        return []

    compare(story)


@pytest.mark.medium
def test_save_and_export(tmp_path):
    def story(model):
        steps(model)
        model.predict(ALL_IDS, verbose=0)
        steps(model)
        model.export(str(tmp_path / "export"))
        assert b"Tso" not in (tmp_path / "export" / "saved_model.pb").read_bytes()
        exported = tf.saved_model.load(str(tmp_path / "export"))
        yield exported.serve(ALL_IDS)
        steps(model)
        yield pickle.loads(pickle.dumps(model.get_layer("table").embeddings)).numpy()
        steps(model)
        model.save(file := str(tmp_path / ("m.keras" if KERAS_3 else "m.h5")))
        yield keras.models.load_model(file).get_weights()

    compare(story)


@pytest.mark.medium(but=["SparseSGD"])
@pytest.mark.parametrize("rule", ["SparseAdam", "SparseSGD"])
def test_a_custom_loop_neither_sweeps_nor_sees_stale_rows(rule):
    def story(model):
        optimizer = create(rule, {"weight_decay": 0.5, "exact": True})

        @tf.function(autograph=False)
        def step(ids, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(ids) - y) ** 2)
            variables = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

        for batch in zip(*(np.split(part, 12) for part in ratings())):
            step(*batch)
        optimizer.reset_slots(model.weights[0], [1, 2, 3])
        step(*batch)
        optimizer.catch_up()
        yield tf.raw_ops.ReadVariableOp(resource=model.weights[0].handle, dtype=tf.float32)

    compare(story)


@pytest.mark.medium(but=["1"])
@pytest.mark.parametrize("per_call", [1, 2])
def test_tied_weights_stay_right_and_are_named(per_call):
    class Tied(keras.Model):
        def __init__(self, layer):
            super().__init__()
            self.table = recommender(layer=layer).get_layer("table")

        def call(self, ids):
            scores = tf.matmul(
                self.table(ids[:, 0]), tf.stop_gradient(self.table.embeddings), False, True
            )
            return tf.reduce_mean(scores, axis=1, keepdims=True)

    models = [Tied(tso.layers.Embedding), Tied(keras.layers.Embedding)]
    with pytest.warns(UserWarning, match="Exact mode sweeps 'table/embeddings'.*tied"):
        for model in models:
            model.compile(exact(), "mse", steps_per_execution=per_call)
            fit(model, 2)
    assert_close(*(model.get_weights() for model in models))


def test_a_scatter_lands_on_caught_up_rows():
    def story(model):
        steps(model)
        table = model.get_layer("table").embeddings
        tso.ops.scatter_update(table, tf.range(30), tf.ones([30, 4]))
        yield model.get_weights()

    compare(story)


def train_step(layer, optimizer, ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((layer(ids) - 1) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights))


@pytest.mark.medium(but=["native"])
def test_a_thread_that_only_reads_changes_nothing(path):
    def story(model):
        layer, stop = model.get_layer("table"), threading.Event()
        model.optimizer.build(layer.weights)
        step = tf.function(lambda ids: train_step(layer, model.optimizer, ids), autograph=False)
        step(ALL_IDS[0])

        def look():
            while not stop.wait(0.001):
                layer(ALL_IDS), layer.get_weights()

        reader = threading.Thread(target=look, daemon=True)
        reader.start()
        for ids in np.tile(ALL_IDS, (4, 1)):
            step(ids)
        stop.set()
        reader.join()
        return []

    compare(story)


def test_a_read_in_the_middle_of_a_call_hides_no_later_step():
    def story(model):
        layer = model.get_layer("table")
        model.optimizer.build(layer.weights)

        def read():
            return layer.get_weights()[0]

        @tf.function(autograph=False)
        def step():
            with tf.control_dependencies([tf.numpy_function(read, [], tf.float32)]):
                train_step(layer, model.optimizer, tf.identity(ALL_IDS[0]))

        step()
        return []

    compare(story)


@pytest.mark.medium(but=["False"])
@pytest.mark.filterwarnings("ignore:.*another exact optimizer")
@pytest.mark.parametrize("is_exact", [False, True])
def test_two_optimizers_share_a_table_in_one_function(is_exact):
    def story(model):
        layer, other = model.get_layer("table"), tso.optimizers.SparseAdam(0.1, exact=is_exact)
        model.optimizer.build(layer.weights), other.build(layer.weights)

        @tf.function(autograph=False)
        def step(ids):
            train_step(layer, model.optimizer, ids)
            other.apply_gradients([(tf.IndexedSlices(tf.ones([2, 4]), 29 - ids), *layer.weights)])

        for ids in ALL_IDS[[0, 1, 14, 0, 13]]:
            step(ids)
        return []

    compare(story)


def test_going_back_to_an_earlier_optimizer_within_a_traced_loop():
    def story(model):
        layer = model.get_layer("table")
        model.optimizer.build(layer.weights), exact().build(layer.weights)

        @tf.function
        def train():
            for i in tf.range(12):
                train_step(layer, model.optimizer, i[None] % 4)

        train()
        return []

    with pytest.warns(UserWarning, match="serves another exact optimizer"):
        compare(story)


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore:.*older tf.data")
def test_a_dataset_from_before_the_optimizer_sees_no_stale_row():
    def story(model):
        rows = tf.data.Dataset.from_tensors(ALL_IDS).map(model.get_layer("table"))
        steps(model)
        return list(rows)

    compare(story)


def test_an_older_trace_sees_the_steps_of_its_caller():
    def story(model):
        layer = model.get_layer("table")
        older = tf.function(layer, autograph=False).get_concrete_function(ALL_IDS)
        model.optimizer.build(layer.weights)

        @tf.function(autograph=False)
        def step():
            train_step(layer, model.optimizer, ALL_IDS[0])
            return older(tf.constant(ALL_IDS))

        return [step()]

    compare(story)


def _in_a_loop(layer, ids):
    def body(i, total):
        return i + 1, total + layer(ids + i)

    return tf.while_loop(lambda i, _: i < 2, body, [0, layer(ids)])[1]


LOOKUPS = {
    "twice": lambda layer, ids: layer(ids) * layer(ids + 1),
    "nested": lambda layer, ids: tf.function(layer, autograph=False)(ids),
    "branch": lambda layer, ids: tf.cond(ids[0] > 0, lambda: layer(ids), lambda: tf.ones([3, 4])),
    "loop": _in_a_loop,
    "gathered": lambda layer, ids: tf.gather(layer(ids), [2, 2, 0]),
    "recomputed": lambda layer, ids: tf.recompute_grad(lambda x: x * layer(ids))(tf.ones([])),
}


@pytest.mark.medium(but=["recomputed-False"])
@pytest.mark.slow(but=["twice-True", "loop-True", "recomputed-False"])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_the_fused_lookup_has_the_gradient_of_a_gather(native, lookup, traced):
    def story(model):
        layer, optimizer = model.get_layer("table"), model.optimizer
        optimizer.build([layer.embeddings])

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(LOOKUPS[lookup](layer, ids) ** 2)
            gradient = tape.gradient(loss, layer.embeddings)
            optimizer.apply_gradients([(gradient, layer.embeddings)])
            return loss, tf.convert_to_tensor(gradient), isinstance(gradient, tf.IndexedSlices)

        step = tf.function(step, autograph=False) if traced else step
        for ids in ([3, 9, 3], [20, 21, 22], [9, 3, 20]):
            yield [np.float32(found) for found in step(tf.constant(ids))]

    compare(story)


def test_a_traced_lookup_is_one_op(native):
    model = recommender(layer=tso.layers.Embedding)
    exact().build(model.trainable_variables)
    graph = tf.function(model).get_concrete_function(ALL_IDS).graph
    kinds = [op.type for op in graph.get_operations()]
    assert kinds.count("TsoLookUp") == 1 and not {"TsoCatchUp", "ResourceGather"} & set(kinds)
