"""Our strategy on several processes. Functions that are not tests run in those."""

import os
import random
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.distribute import tasks, wire
from tests.distribute.ranking import (
    OPTIMIZERS,
    ROWS,
    cluster_of,
    dataset,
    examples,
    fitted,
    in_one_process,
    on_all,
    ranker,
    resumed,
    strategy,
    to_predict,
)
from tests.distribute.training import on_path
from tests.support import assert_close, assert_same, keras, keras_3_only
from tf_sparse_optim._table import initial

NAMES = [name for name in OPTIMIZERS if name != "stock"]


@pytest.mark.medium
@pytest.mark.slow(but=["exact"])
@pytest.mark.parametrize("name", NAMES)
def test_fit_ends_as_in_one_process(two, name):
    for found in on_all(two, fitted, name):
        assert_close(found, in_one_process(name), 1e-5)


@keras_3_only  # Their number is nothing to Keras.
@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 4])
def test_and_so_on_more_workers(count):
    with cluster_of(count) as workers:
        for name in NAMES:
            for found in on_all(workers, fitted, name):
                assert_close(found, in_one_process(name), 1e-5)


class Weighted(keras.Model):
    """Bags that their owners pool, with weights that train, and a feature that may be unused."""

    def __init__(self):
        super().__init__()
        draw = keras.initializers.RandomNormal(0, 0.5, seed=1)
        a, b, small = (tso.layers.EmbeddingBag(n, 4, draw, mask_zero=True) for n in (ROWS, ROWS, 9))
        features = {"wide": tso.layers.Feature(a, "sqrtn"), "pair": a, "idle": b, "small": small}
        self.rows, self.uses_all = tso.layers.EmbeddingCollection(features), True
        self.by_place = self.add_weight(name="by_place", shape=(6,), initializer="ones")

    def call(self, ids):
        given = {"wide": ids, "pair": ids[:, :2], "idle": ids, "small": ids % 9}
        weights = tf.ones_like(ids, tf.float32) * self.by_place
        rows = self.rows(given, {"wide": weights, "pair": weights[:, 2:4], "small": weights})
        return rows["wide"] + rows["pair"] + rows["small"] + (rows["idle"] if self.uses_all else 0)


def pooled(native, is_cluster=True):
    ids = np.random.default_rng(0).integers(0, ROWS, (12, 6)) * (np.arange(12) != 3)[:, None]
    data = tf.data.Dataset.from_tensor_slices((ids, np.ones((12, 4), "f"))).batch(6, True)
    with on_path(native):
        with strategy(is_cluster).scope():
            (model := Weighted())(ids)
            model.compile(tso.optimizers.SparseSGD(0.1, 0.9, global_clipnorm=0.5), "mse")
        for model.uses_all in (True, False):
            model.make_train_function(force=True)
            model.fit(data, verbose=0)
        model.uses_all = True
        return model(ids).numpy(), model.by_place.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("native", [True, False])
def test_owners_pool_as_one_process_does(two, native):
    for found in on_all(two, pooled, native):
        assert_close(found, pooled(native, False), 1e-5)


def overflowing(kind, is_cluster=True):
    """In the first step, the last example's gradient is infinite."""
    ids, y = np.arange(8), np.float32([1, 1, 1, np.inf, 1, 1, 1, 1])
    optimizer = {
        "stock": lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1)),
        "ours": lambda: keras.mixed_precision.LossScaleOptimizer(tso.optimizers.SparseSGD(0.1)),
        "skipping": lambda: tso.optimizers.SparseSGD(0.1, skip_nonfinite=True),
    }[kind]
    with strategy(is_cluster).scope():
        table = (keras if kind == "stock" else tso).layers.Embedding(ROWS, 4, "zeros")
        model = keras.Sequential([keras.Input([], dtype="int64"), table])
        model.compile(optimizer(), "mse")
    model.fit(ids, y[:, None], batch_size=4, shuffle=False, verbose=0)
    skipped = model.optimizer.skipped_rows if kind == "skipping" else 1
    return model(ids).numpy(), np.array(skipped)


@keras_3_only
@pytest.mark.slow(but=["ours"])
@pytest.mark.parametrize("kind", ["stock", "ours", "skipping"])
def test_an_overflow_on_one_worker_is_skipped_by_all(two, kind):
    rows, skipped = expected = overflowing(kind, False)
    assert not rows[3].any() and rows[4:].all() and skipped == 1
    for found in on_all(two, overflowing, kind):
        assert_close(found, expected, 1e-5)


def plan():
    ranker(None)
    return strategy().plan


def test_the_plan_says_what_went_where(two):
    found = on_all(two, plan)[0]
    assert found["items"] == "split by row: 328 bytes on each of 2"
    assert found["users"].startswith("split by key") and found["tags"] == "mirrored: 40 bytes"


def fit_arrays(is_cluster=True):
    """Stock layers and a stock optimizer, shuffled. Each example moves its own row, once."""
    with strategy(is_cluster).scope():
        ids = keras.Input([], dtype="int64")
        rows = keras.layers.Embedding(25, 1, "zeros")(ids)
        model = keras.Model(ids, rows + 0 * keras.layers.BatchNormalization()(rows))
        model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanAbsoluteError(reduction="sum"))
    model.fit(np.arange(25), np.full((25, 1), 9.0), batch_size=8, epochs=2, verbose=0)
    return model.predict(np.arange(25), batch_size=8, verbose=0)


@pytest.mark.medium
def test_any_model_sees_each_shuffled_example_once_an_epoch(two):
    assert_same(on_all(two, fit_arrays), [np.full((25, 1), 2.0)] * 2)


def fit_a_bad_id(feature):
    model, (x, y) = ranker("lazy"), examples(count=12)
    model.fit(dataset(count=12), verbose=0)
    before, x[feature][-1], x["user"] = model(examples()[0]), 77, x["user"] + 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"`{feature}` must be in") as caught:
        model.fit(tf.data.Dataset.from_tensors((x, y)), verbose=0)
    assert "77" in str(caught.value)
    return before, model(examples()[0])


@pytest.mark.medium
@pytest.mark.slow(but=["item"])
@pytest.mark.parametrize("feature", ["item", "tag"])
def test_a_bad_id_on_one_worker_is_an_error_on_all(feature):
    with cluster_of(2) as workers:
        for before, after in on_all(workers, fit_a_bad_id, feature):
            assert_same([after], [before])


def refusals(folder):
    model, users = ranker("lazy"), None
    users = model.rows.features["user"].table
    with strategy().scope():
        model.optimizer.build(model.trainable_variables)
    for call in (
        model.get_weights,
        users.items,
        lambda: model.save_weights(f"{folder}/{os.getpid()}.weights.h5"),
        lambda: tf.train.Checkpoint(model).write(f"{folder}/{os.getpid()}"),
        lambda: model.optimizer.slot(users.embeddings, "momentum"),
        lambda: ranker("stock").fit(dataset(), verbose=0),
    ):
        with pytest.raises(ValueError, match="is split among the workers"):
            call()


@pytest.mark.medium
def test_no_share_passes_for_the_whole(two, tmp_path):
    on_all(two, refusals, tmp_path)


def first_rows(is_cluster=True):
    with pytest.MonkeyPatch.context() as patch, strategy(is_cluster).scope():
        patch.setattr(initial, "LARGE_BYTES", 0), patch.setattr(initial, "_ELEMENTS", 20)
        table = tso.layers.Embedding(ROWS, 4, keras.initializers.GlorotNormal(seed=3))
        return table(tf.range(ROWS)).numpy()


def test_first_rows_do_not_depend_on_the_workers(two):
    assert_same(on_all(two, first_rows), [expected := first_rows(False)] * 2)
    assert len(np.unique(expected)) == expected.size
    assert abs(expected.std() / (2 / (ROWS + 4)) ** 0.5 - 1) < 0.2


def traffic(rows, bag=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "ROWS", rows)
        return wire.bytes_per_step(strategy(), bag=bag)


@pytest.mark.medium
@wire.needs_counters
def test_bytes_on_the_wire_follow_the_formula_whatever_the_table(two):
    """With two workers, half of each one's ids go out, and their rows and gradients travel."""
    for rows in (2**16, 2**20):
        measured = on_all(two, traffic, rows)[0]
        assert 0.95 < measured / (wire.IDS * (2 * wire.ROW_BYTES + 4)) < 1.2
    bags, size = wire.IDS, 16
    expected = 2 * bags * (2 * wire.ROW_BYTES + 4) + 4 * bags * size
    assert 0.95 < on_all(two, traffic, 2**20, size)[0] / expected < 1.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["exact", *(pytest.param(it, marks=keras_3_only) for it in ("lazy", "accumulation"))]
)
def test_a_save_of_three_workers_resumes_on_two_and_in_one_process(two, name, tmp_path):
    """With a `min_count` of 1, since keys that wait are forgotten on the way."""
    resumed(name, tmp_path / "alone", 2, False, 1)
    with cluster_of(3) as three:
        found = on_all(three, resumed, name, tmp_path / "saves", 1, True, 1)
    assert any("delta" in name for name in os.listdir(tmp_path / "saves"))
    live = tso.tables.LiveModel(ranker(None, False, 1), tmp_path / "saves")
    assert_close([live(examples(2, 151)[0])], found[:1], 1e-5)
    found = on_all(two, resumed, name, tmp_path / "saves", 1, True, 1)
    assert live.refresh() and live.error is None
    assert_close([live(examples(2, 151)[0])], found[:1], 1e-5)
    expected = tso.tables.LiveModel(ranker(None, False, 1), tmp_path / "alone")(examples(2, 151)[0])
    assert_close(found, [expected] * 2, 1e-5)


def train_until_killed(folder, delay):
    """The time counts from its first step."""

    class Fuse(keras.callbacks.Callback):
        def on_train_batch_end(self, *_, **__):
            if delay is not None and not vars(self).get("is_lit"):
                self.is_lit = threading.Timer(delay, os._exit, [9]).start() or True

    model = ranker("exact")
    saving = tso.callbacks.DeltaCheckpoint(folder, 1, full_every=4)
    model.fit(dataset(), epochs=EPOCHS, callbacks=[saving, Fuse()], verbose=0)
    return model.predict(to_predict(), verbose=0)


EPOCHS = 60


@keras_3_only
@pytest.mark.slow
def test_workers_that_are_killed_raise_in_the_others_and_lose_nothing(tmp_path):
    rng, folder = random.Random(0), tmp_path / "saves"
    for _ in range(20):
        with cluster_of(2) as workers:
            delays = rng.sample([None, rng.uniform(0, 0.4)], 2)
            for worker, delay in zip(workers, delays):
                worker.begin(train_until_killed, folder, delay)
            with pytest.raises(EOFError):
                workers[delays[0] is None].result()
            start = time.monotonic()
            with pytest.raises(tasks.TaskError, match="Unavailable|Cancelled|Aborted"):
                workers[delays[0] is not None].result()
            assert time.monotonic() - start < 60
    with cluster_of(2) as workers:
        found = on_all(workers, train_until_killed, folder, None)
        assert_same(found, on_all(workers, train_until_killed, tmp_path / "unbroken", None))


@pytest.mark.slow
def test_one_worker_alone_is_an_ordinary_run():
    with tasks.Task() as task:
        assert_close(task(fitted, "lazy"), in_one_process("lazy"), 1e-5)


def retrieve(is_cluster=True):
    """Trains a split table by `SampledSoftmax`, and searches it and a keyed one."""
    x, rng = examples()[0], np.random.default_rng(0)
    draw = keras.initializers.RandomNormal(0, 0.5, seed=1)
    with strategy(is_cluster).scope():
        items = tso.layers.Embedding(ROWS, 4, draw, mask_zero=True, lookup_l2=0.01)
        users = tso.layers.KeyedEmbedding(200, 4, draw)
        ids = [keras.Input([], dtype="int64") for _ in range(2)]
        queries, seen = users(ids[0]), ids[1]
        model = keras.Model(ids, tso.layers.SampledSoftmax(items, 7, seed=1)(queries, seen))
        found = [*tso.layers.TopK(items, 5)(queries, exclude=seen)]
        found += tso.layers.TopK(users, 5, score="cosine")(queries, exclude=ids[0])
        search = keras.Model(ids, found)
        model.compile(tso.optimizers.SparseSGD(0.5), lambda _, losses: losses)
    inputs = [x["user"], np.maximum(x["item"], 1)]
    model.fit(inputs, rng.random(len(x["item"])), batch_size=16, shuffle=False, verbose=0)
    return search.predict(inputs, batch_size=16, verbose=0)


@pytest.mark.slow
def test_retrieval_is_as_in_one_process(two):
    for found in on_all(two, retrieve):
        assert_close(found, retrieve(False), 1e-5)
