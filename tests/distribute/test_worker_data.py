"""Data and callbacks as users bring them to our strategy. Other functions run in its workers."""

import os

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.distribute.ranking import ROWS, cluster_of, on_all, strategy
from tests.support import KERAS_3, assert_close, keras

X, Y = np.arange(37) * 7 % ROWS, np.float32(np.arange(37) % 3 == 0)


def built(is_cluster=True, width=4, **options):
    """At width 1 its table is mirrored."""
    draw = keras.initializers.RandomNormal(0, 0.5, seed=1)
    with strategy(is_cluster).scope():
        table = tso.layers.Embedding(ROWS, width, draw, lookup_l2=0.01 if width == 1 else None)
        head = keras.layers.Dense(1, "sigmoid", kernel_initializer=draw)
        model = keras.Sequential([keras.Input([], dtype="int64"), table, head])
        model.compile(tso.optimizers.SparseSGD(0.5), "mse", metrics=["mae"], **options)
    return model


def from_files(folder, is_cluster):
    names = [f"{folder}/{os.getpid()}-{at}.csv" for at in range(3)]
    for name, part in zip(names, np.split(np.stack([X, Y], 1), [5, 26])):
        np.savetxt(name, part, "%d", ",")
    kinds = [tf.constant(0, tf.int64), 0.0]
    data = tf.data.TextLineDataset(names).map(lambda line: (*tf.io.decode_csv(line, kinds),))
    (model := built(is_cluster)).fit(data.batch(7), verbose=0)
    return [model.predict(data.batch(7), verbose=0)]


def evaluated(folder, is_cluster):
    model = built(is_cluster)
    alone = model.evaluate(X[:1], Y[:1], verbose=0)
    model.fit(X, Y, batch_size=8, validation_split=0.1, shuffle=False, verbose=0)
    return alone, model.evaluate(X, Y, batch_size=8, verbose=0)


def by_batches(folder, is_cluster):
    model = built(is_cluster)
    return model.train_on_batch(X[:7], Y[:7]), model.predict_on_batch(X[:7])


def eagerly(folder, is_cluster):
    model = built(is_cluster, run_eagerly=True)
    logs = model.fit(X[:9], Y[:9], batch_size=8, shuffle=False, verbose=0).history
    return logs["loss"], model.predict(X[:3], verbose=0)


def several_steps_a_call(folder, is_cluster):
    found = []
    for model in (built(is_cluster, width, steps_per_execution=3) for width in (1, 4)):
        model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
        found.append(model.predict(X, batch_size=8, verbose=0))
    return found


def read_apart(folder, is_cluster):
    """Each worker reads only its own examples, 5 or 3 of a batch."""
    model, data = built(is_cluster), tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).take(4)

    def own(context):
        part = slice(5, None) if context.input_pipeline_id else slice(5)
        return data.map(lambda x, y: (x[part], y[part]))

    given = strategy().distribute_datasets_from_function(own) if is_cluster else data
    model.fit(given, steps_per_epoch=4, verbose=0)
    return [model(X).numpy()]


@pytest.mark.medium
@pytest.mark.slow(but=["from_files"])
@pytest.mark.parametrize(
    "run",
    [from_files, evaluated, by_batches, eagerly, several_steps_a_call, read_apart],
    ids=lambda run: run.__name__,
)
def test_it_is_as_in_one_process(two, run, tmp_path):
    for found in on_all(two, run, tmp_path, True):
        assert_close(found, run(tmp_path, False), 1e-5)


def fit_other_batches():
    model, rng = built(), np.random.default_rng(os.getpid())
    data = tf.data.Dataset.from_tensors
    model.fit(data((X, Y + rng.normal(0, 0.1, 37).astype("f"))), verbose=0)
    before, order = model(X).numpy(), rng.permutation(37)
    with pytest.raises(tf.errors.InvalidArgumentError, match="workers have different batches"):
        model.fit(data((X[order], Y[order])), verbose=0)
    assert np.array_equal(model(X), before)


@pytest.mark.medium
def test_other_examples_are_refused_and_other_noise_is_not():
    with cluster_of(2) as workers:
        on_all(workers, fit_other_batches)


def save_with_keras(folder):
    file, callbacks = f"{folder}/model.weights.h5", keras.callbacks
    saving, model = callbacks.ModelCheckpoint(file, save_weights_only=True), built(width=1)
    model.fit(X, Y, epochs=3, callbacks=[saving], verbose=0)
    strategy()._workers.together(int)
    with pytest.raises(ValueError, match="is split among the workers"):
        built().save_weights(file)
    refused = {
        "ModelCheckpoint": saving,
        "restore_best_weights": callbacks.EarlyStopping(restore_best_weights=True),
        "BackupAndRestore": callbacks.BackupAndRestore(f"{folder}/backup"),
    }
    for name, callback in refused.items():
        with pytest.raises(ValueError, match=f"`{name}` would keep only one share"):
            built().fit(X, Y, callbacks=[callback], verbose=0)
    return model(X).numpy()


@pytest.mark.slow
def test_keras_saves_a_mirrored_model_and_a_refusal_keeps_that_file(two, tmp_path):
    expected, model = on_all(two, save_with_keras, tmp_path)[0], built(False, width=1)
    model.load_weights(f"{tmp_path}/model.weights.h5")
    assert_close([model(X)], [expected], 1e-6)
    assert not KERAS_3 or os.listdir(tmp_path) == ["model.weights.h5"]
