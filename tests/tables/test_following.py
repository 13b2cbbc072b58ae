"""Servers that follow a trainer while they predict."""

import contextlib
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import STACKS, Keyed, train
from tests.support import assert_close, assert_same, keras
from tests.tables.test_checkpoints import Checkpoints, batch, run
from tests.tables.test_quantize import examples, ranker, trained
from tf_sparse_optim._host.keras_api import KERAS_3, raw
from tf_sparse_optim._table.entry import Entry
from tf_sparse_optim.tables import LiveModel, quantize
from tf_sparse_optim.tables._checkpoints import loading

KEYS = np.arange(1, 65)


def keyed_model(kind=None):
    """Its answer is a key's row, and a dense weight beside it."""
    keys, table = keras.Input([], dtype="int64"), Keyed(32, 64, "zeros", name="keys")
    rows = table(keys)
    model = keras.Model(keys, [rows, keras.layers.Dense(1, kernel_initializer="zeros")(rows)])
    return quantize(model, kind) if kind else model


class Trainer:
    """In save `n`, the row of a key `k` is all `k + 100 n`, and other keys have evicted half."""

    def __init__(self, folder):
        self.model, self.rng, self.held = keyed_model(), np.random.default_rng(0), {}
        self.saves = Checkpoints(self.model, folder, weights_only=True, full_every=50)

    def save(self):
        table, number = self.model.get_layer("keys"), len(self.held) + 1
        table.assign(self.rng.choice(KEYS, 16, replace=False), np.zeros((16, 64)))
        keys = table.items()[0].numpy()
        table.assign(keys, np.tile((keys + 100.0 * number)[:, None], 64))
        self.model.weights[-1].assign([number])
        self.held[number] = np.isin(KEYS, keys)
        self.saves.save()


@contextlib.contextmanager
def predicting(predict, trainer, threads=4):
    """Yields the answers, and a `save` that they wait for: the trainer would starve for the GIL."""
    answers, done, saving = [], threading.Event(), threading.Lock()

    def work():
        while not done.wait(0.001):
            with saving:
                pass
            rows, number = predict(KEYS)
            answers.append((rows.numpy().min(1), rows.numpy().max(1), int(number[0, 0])))

    def save():
        with saving:
            trainer.save()

    predict(KEYS)
    workers = [threading.Thread(target=work) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        yield answers, save
    finally:
        done.set()
        for worker in workers:
            worker.join()


@pytest.mark.medium
@pytest.mark.slow(but=["15-*"])
@pytest.mark.parametrize("kind", [None, "int8"])
@pytest.mark.parametrize("saves", [15, 1000] if KERAS_3 else [15], ids=str)
def test_every_answer_is_that_of_one_save(saves, kind, tmp_path):
    (trainer := Trainer(tmp_path)).save()
    live = LiveModel(keyed_model(kind), tmp_path)
    with predicting(live, trainer) as (answers, save):
        for _ in range(saves):
            save()
            live.refresh()
            assert live.error is None
    for least, most, number in answers:
        assert_same([least, most], [(KEYS + 100 * number) * trainer.held[number]] * 2)
    assert len({number for *_, number in answers}) > saves / 3


@pytest.mark.medium
@pytest.mark.slow(but=["native-int8-True", "tensorflow-None-True"])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("kind", [None, "int8"])
def test_beside_a_restore_no_row_is_torn_or_another_key_s(path, kind, traced, tmp_path):
    trainer, server = Trainer(tmp_path), keyed_model(kind)
    with predicting(tf.function(server) if traced else server, trainer) as (answers, save):
        following = Checkpoints(server, tmp_path)
        for _ in range(20):
            save()
            following.restore()
    for least, most, _ in answers:
        assert_same([least, least % 100], [most, KEYS * (least > 0)])
    assert len(answers) > 20


@pytest.mark.medium(but=["exact_decay-plain-33554432"])
@pytest.mark.slow(but=["adam-keyed-*", "exact_decay-plain-*"])
@pytest.mark.parametrize("room", [0, loading.STAGED_BYTES])
@pytest.mark.parametrize("table", ["keyed", "plain", "bags"])
@pytest.mark.parametrize("name", ["adam", "exact_decay"])
def test_a_quantized_server_holds_the_trainer_s_rows(name, table, room, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "STAGED_BYTES", room)
    saves = Checkpoints(model := run(table, STACKS[name], run_eagerly=True), tmp_path, full_every=3)
    following = Checkpoints(server := quantize(run(table), "int4"), tmp_path)
    for step in range(0, 10, 2):
        train(model, [step, step + 1], batch)
        saves.save()
        assert following.restore() == step + 2
    Checkpoints(expected := run(table, None), tmp_path).restore()
    assert_same(server.weights, quantize(expected, "int4").get_weights())
    with pytest.raises(ValueError, match="has float rows"):
        following.save()


def test_of_a_whole_save_only_the_news_is_written(tmp_path, monkeypatch):
    def build():
        return keras.Sequential([keras.Input([], dtype="int64"), tso.layers.Embedding(10**5, 8)])

    saves = Checkpoints(model := build(), tmp_path, full_every=1, weights_only=True)
    saves.save()
    live, written = LiveModel(quantize(build()), tmp_path), []
    raw(model.weights[0]).scatter_nd_update([[7], [90_000]], tf.ones([2, 8]))
    saves.save()
    usual = Entry.write
    monkeypatch.setattr(Entry, "write", lambda *a: written.extend(a[1]) or usual(*a))
    live.refresh()
    assert written == [7, 90_000] and (live([90_000]).numpy() == 1).all()


def test_a_failed_refresh_leaves_the_last_save_serving(tmp_path, caplog):
    (saves := Checkpoints(model := trained(), tmp_path, full_every=2)).save()
    live, x = LiveModel(quantize(ranker()), tmp_path), examples()[0]
    before = live(x)
    model.train_on_batch(*examples())
    tags = raw(next(w for w in model.weights if tuple(w.shape) == (50, 6)))
    tags.scatter_nd_update([[7, 2]], [np.inf])
    saves.save()
    assert live.refresh() == live.refresh() == live.step == 2
    assert "Row 7 of 'tag_table/embeddings'" in str(live.error)
    assert caplog.text.count("stays at step 2") == 1
    assert_same([live(x)], [before])
    tags.scatter_nd_update([[7, 2]], [0.0])
    saves.save()
    assert live.refresh() == 3 and live.error is None
    assert_close([live(x)], [model(x)], 0.02)


def test_it_waits_for_the_first_save_in_the_background_and_traces_once(tmp_path):
    class Counting(keras.Model):
        def call(self, x):
            traces.append(1)
            return self.inner(x)

    def build():
        (model := Counting()).inner = tso.layers.EmbeddingBag(9, 2, "ones")
        model(np.zeros((1, 2), "int64"))
        return model

    traces, saves = [], None
    saves = Checkpoints(build(), tmp_path, weights_only=True)
    with LiveModel(build(), tmp_path, every=0.01) as live:
        with pytest.raises(RuntimeError, match="No save in .* has appeared"):
            live([[1, 2]])
        saves.save()
        deadline = time.monotonic() + 60
        while live.step is None and time.monotonic() < deadline:
            time.sleep(0.01)
        traces.clear()
        assert [live([[1, 2]] * count).shape[0] for count in (1, 5, 3)] == [1, 5, 3]
        assert len(traces) == 1
        assert [float(live([[1] * count])[0, 0]) for count in (3, 4, 2)] == [3, 4, 2]
        assert float(live([[1], []])[0, 0]) == 1 and len(traces) == 3
    assert not live._thread.is_alive()


def test_another_model_s_saves_are_refused_at_once(tmp_path):
    Checkpoints(trained(), tmp_path).save()
    before = (server := quantize(ranker(widths=(4, 6, 7)))).get_weights()
    with pytest.raises(ValueError, match="another model"):
        LiveModel(server, tmp_path, every=1)
    assert_same(server.weights, before)
