"""Delta checkpoints: a resumed run, a follower, and what a delta costs."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import RULES, STACKS, Keyed, adam, drifting, model_on, train
from tests.support import KERAS_3, assert_close, assert_same, keras, state, stock, values
from tf_sparse_optim._table import entry
from tf_sparse_optim.tables._checkpoints import files

pytestmark = pytest.mark.filterwarnings("error:.*(sweep|Every delta|Restored)")

Checkpoints, ROWS = tso.tables.Checkpoints, 40_000
SLOW_PATH = pytest.param("tensorflow", marks=pytest.mark.slow)
TABLES = {
    "keyed": lambda: Keyed(9, 3, min_count=2, ttl=7, seed=1),
    "plain": lambda: tso.layers.Embedding(ROWS, 3, "ones"),
    "bags": lambda: tso.layers.EmbeddingBag(ROWS, 3, "ones", mask_zero=True),
    "stock": lambda: keras.layers.Embedding(ROWS, 3, "ones"),
}


def batch(step):
    keys, targets = drifting(step)
    return (keys >> 40) * 131 % ROWS, targets


def run(table="plain", optimizer=adam, **options):
    return model_on(TABLES[table](), optimizer and optimizer(), 0.2 * KERAS_3, **options)


def everything(model):
    return values([*model.weights, *state(model.optimizer)])


def size_of(path):
    return sum(file.stat().st_size for file in Path(path).iterdir())


def resumes(make, folder):
    """A run that is saved after most steps, and resumed twice, against one that is neither."""
    train(unbroken := make(), range(12), batch)
    start = None
    for stop in (5, 9, 12):
        checkpoints = Checkpoints(model := make(), folder, full_every=4)
        assert checkpoints.restore() == (start and int(np.array(model.optimizer.iterations)))
        for step in range(start or 0, stop):
            train(model, [step], batch)
            if step % 3 != 0:
                checkpoints.save()
        start = stop
    assert_same(everything(model), everything(unbroken))
    assert sum("delta" in name for name in os.listdir(folder)) >= 6


@pytest.mark.medium(but=["native-sliced-plain"])
@pytest.mark.slow(
    but=[
        "native-exact-keyed",
        "native-average_of_lookahead-bags",
        "native-sliced-plain",
        "tensorflow-accumulation-plain",
    ]
)
@pytest.mark.parametrize("table", ["keyed", "plain", "bags"])
@pytest.mark.parametrize("name", STACKS)
def test_a_run_resumes_bit_for_bit(path, table, name, tmp_path):
    resumes(lambda: run(table, STACKS[name], run_eagerly=name != "exact"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_every_rule_resumes(name, tmp_path):
    resumes(lambda: run("keyed", RULES[name], run_eagerly=True), tmp_path)


@pytest.mark.slow(but=["stock-False"])
@pytest.mark.parametrize(
    ("table", "exact"),
    [("stock", False), ("plain", False), pytest.param("plain", True, marks=pytest.mark.slow)],
)
def test_under_xla_and_with_stock_layers(table, exact, tmp_path):
    resumes(lambda: run(table, lambda: adam(exact=exact), jit_compile=table == "plain"), tmp_path)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="Needs Keras 3.")
@pytest.mark.slow
def test_ours_for_the_table_and_a_stock_one_for_the_rest(tmp_path):
    def optimizer():
        chosen = keras.optimizers.OptimizerMap(stock.Adam(), {".*embeddings": adam(exact=True)})
        return keras.optimizers.MultiOptimizer(chosen)

    resumes(lambda: run("plain", optimizer, run_eagerly=True), tmp_path)


def test_a_stock_optimizer_resumes_from_deltas_that_are_whole(tmp_path):
    with pytest.warns(UserWarning, match="Every delta holds all of .* stock optimizer"):
        resumes(lambda: run("plain", lambda: stock.Adam(0.1), run_eagerly=True), tmp_path)


@pytest.mark.medium(but=["native-KeyedEmbedding-exact"])
@pytest.mark.slow(but=["native-KeyedEmbedding-exact", "tensorflow-Embedding-ema"])
@pytest.mark.parametrize("name", ["adam", "exact", "ema", "average_of_lookahead"])
@pytest.mark.parametrize("kind", [Keyed, tso.layers.Embedding])
def test_a_delta_holds_only_the_touched_rows(path, name, kind, tmp_path):
    model = model_on(kind(ROWS, 32), STACKS[name]())
    train(model, [0], batch)
    whole = (checkpoints := Checkpoints(model, tmp_path)).save()
    model.fit(np.arange(400).reshape(200, 2) * 97, np.ones(200), 50, verbose=0)
    if name == "ema":  # `fit` ends by overwriting every row.
        checkpoints.save(), train(model, range(4), batch)
    model.predict(batch(0)[0], verbose=0)
    assert size_of(checkpoints.save()) < 0.03 * size_of(whole)
    assert sum(part.stat().st_size for part in Path(checkpoints.save()).glob("part-*")) < 5_000


@pytest.mark.medium
@pytest.mark.parametrize("path", ["native", SLOW_PATH], indirect=True)
def test_other_peoples_writes_and_reads_reach_the_next_delta(path, tmp_path):
    model = model_on(table := Keyed(2000, 3), adam(exact=True), run_eagerly=True)
    checkpoints, (keys, _) = Checkpoints(model, tmp_path), drifting(1)
    first = model.get_weights()
    for change in (
        lambda: table.assign([5, keys[0, 0]], np.ones((2, 3))),
        lambda: table.remove(keys[1]),
        lambda: model.optimizer.reset_slots(table.embeddings, [1, 2]),
        lambda: tso.ops.scatter_add(table.embeddings, [3, 1999], np.ones((2, 3), "f")),
        lambda: model.set_weights(first),
        lambda: model.predict(keys, verbose=0),
        lambda: setattr(model.optimizer, "learning_rate", 0.5),
        lambda: model.optimizer.catch_up(),
    ):
        train(model, [0, 1, 4])
        checkpoints.save(), change(), train(model, [5]), checkpoints.save()
        other = model_on(Keyed(2000, 3), adam(exact=True))
        Checkpoints(other, tmp_path).restore()
        assert_same(everything(other), everything(model))


def test_an_exact_optimizer_that_is_not_the_models_is_caught_up_with_a_warning(tmp_path):
    trainer = run(optimizer=STACKS["exact"], run_eagerly=True)
    view = keras.Model(trainer.input, trainer.output)
    checkpoints = Checkpoints(view, tmp_path, weights_only=True)
    train(trainer, [0], batch), checkpoints.save(), train(trainer, [5], batch)
    with pytest.warns(UserWarning, match="Every delta holds .* is not the model's"):
        checkpoints.save()
    Checkpoints(server := run(optimizer=None), tmp_path).restore()
    assert_same(server.weights, values(trainer.weights))


def test_going_back_in_the_same_process(tmp_path):
    checkpoints = Checkpoints(model := run("keyed", STACKS["exact"]), tmp_path)
    train(model, range(3), batch), checkpoints.save(), train(model, [3], batch), checkpoints.save()
    train(model, range(4, 9), batch)
    expected = everything(model)
    assert checkpoints.restore() == 4
    train(model, range(4, 9), batch)
    assert_same(everything(model), expected)


def test_two_directories_each_get_every_change(tmp_path):
    model = run(run_eagerly=True)
    often, seldom = (Checkpoints(model, tmp_path / name) for name in "ab")
    for step in range(9):
        train(model, [step], batch), often.save()
        if step % 4 == 0:
            seldom.save()
    for name in "ab":
        other = run()
        assert Checkpoints(other, tmp_path / name).restore() == 9
        assert_same(everything(other), everything(model))


def test_a_step_that_is_older_than_the_checkpoints_is_safe_and_warns(tmp_path):
    model = run()
    step = tf.function(model.train_step)
    step(batch(0))
    (checkpoints := Checkpoints(model, tmp_path)).save()
    step(batch(5))
    with pytest.warns(UserWarning, match="was traced before the Checkpoints"):
        checkpoints.save()
    Checkpoints(other := run(), tmp_path).restore()
    assert_same(everything(other), everything(model))


@pytest.mark.parametrize("how", ["eager", "traced", "traced earlier"])
@pytest.mark.parametrize("table", ["plain", "stock"])
def test_a_delta_holds_what_a_separate_stock_optimizer_wrote(table, how, tmp_path):
    model, other = run(table), stock.SGD(1.0)
    rows = model.trainable_weights[0]

    def write():
        other.apply_gradients([(tf.IndexedSlices(tf.ones([1, 3]), tf.constant([17])), rows)])

    write = write if how == "eager" else tf.function(write)
    if how == "traced earlier":
        write()
    (checkpoints := Checkpoints(model, tmp_path)).save()
    write()
    with pytest.warns(match="holds all of") if "earlier" in how else contextlib.nullcontext():
        assert "delta" in checkpoints.save()
    Checkpoints(restored := run(table), tmp_path).restore()
    assert_same(everything(restored), everything(model))
    assert np.array(restored.trainable_weights[0])[17, 0] == -(how == "traced earlier")


@pytest.mark.medium(but=["coasting-plain"])
@pytest.mark.slow(but=["coasting-plain", "adam-keyed"])
@pytest.mark.parametrize("table", ["keyed", "plain"])
@pytest.mark.parametrize("name", ["adam", "coasting", "exact_decay"])
def test_a_model_without_an_optimizer_follows(table, name, tmp_path):
    optimizer = STACKS.get(name, lambda: tso.optimizers.SparseSGD(0.1, 0.1, exact=True))
    checkpoints = Checkpoints(model := run(table, optimizer, run_eagerly=True), tmp_path)
    following = Checkpoints(server := run(table, None), tmp_path)
    assert following.restore() is None
    keys = np.concatenate([batch(step)[0] for step in range(24)])
    twin = run(table, optimizer, run_eagerly=True)  # Reading the trainer would catch its rows up.
    for step in range(0, 24, 3):
        for each in (model, twin):
            train(each, range(step, step + 3), batch)
        old = list(tmp_path.glob("*/part-*"))
        checkpoints.save()
        aside = [file.rename(f"{file}.aside") for file in old]  # It never reads them again.
        assert following.restore() == following.restore() == step + 3
        assert_close([server(keys)], [twin(keys)], 1e-5)
        for file, usual in zip(aside, old):
            file.rename(usual)
    assert_close(server.weights, values(twin.weights), 1e-5)


def test_a_follower_that_was_changed_reads_all_again(tmp_path):
    train(model := run(), [0], batch)
    Checkpoints(model, tmp_path).save()
    following = Checkpoints(server := run(optimizer=None), tmp_path)
    for weight in [server.weights[0], *server.weights]:
        weight.assign(weight * 0), following.restore()
        assert_same(server.weights, values(model.weights))


@pytest.mark.parametrize("later", [{"exact": False}, {"exact": True, "beta_1": 0.5}], ids=str)
def test_an_optimizer_that_coasts_otherwise_gets_caught_up_rows(later, tmp_path):
    checkpoints = Checkpoints(model := run(optimizer=STACKS["exact"], run_eagerly=True), tmp_path)
    for step in range(6):
        train(model, [step], batch), checkpoints.save()
    other = run(optimizer=lambda: adam(**later), run_eagerly=True)
    train(other, range(8, 11), batch)
    assert Checkpoints(other, tmp_path).restore() == 6
    assert_close(everything(other), everything(model), 1e-6)


def test_a_long_save_comes_in_parts_with_a_progress_bar(tmp_path, monkeypatch, capsys):
    train(model := run(), [0], batch)
    (checkpoints := Checkpoints(model, tmp_path, full_every=1)).save()
    assert not capsys.readouterr().out
    for module in (entry, files):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100_000)
    monkeypatch.setattr(files, "BUNDLE_BYTES", 100_000)
    monkeypatch.setattr(files, "_QUIET_SECONDS", 0)
    assert len(list(Path(checkpoints.save()).glob("part-*.index"))) >= 14
    assert "2/2" in capsys.readouterr().out
    Checkpoints(other := run(), tmp_path).restore()
    assert_same(everything(other), everything(model))


def test_old_saves_are_pruned_and_other_files_stay(tmp_path):
    (tmp_path / "notes.unfinished").write_text("mine")
    checkpoints = Checkpoints(run("keyed"), tmp_path, full_every=3, keep=2)
    names = [Path(checkpoints.save()).name for _ in range(8)]
    assert [name.split("-")[1] for name in names[:4]] == ["whole", "delta", "delta", "whole"]
    assert sorted(os.listdir(tmp_path)) == [*names[3:], "notes.unfinished"]


def test_any_file_system_of_tensorflow():
    checkpoints = Checkpoints(model := run("keyed", run_eagerly=True), "ram://checkpoints")
    for step in range(2):
        train(model, [step], batch), checkpoints.save()
    other = run("keyed")
    assert Checkpoints(other, "ram://checkpoints").restore() == 2
    assert_same(everything(other), everything(model))


@pytest.mark.medium(but=["epoch-3"])
@pytest.mark.parametrize(("save_freq", "saves"), [("epoch", 3), (4, 3)])
def test_the_callback_restores_and_saves(save_freq, saves, tmp_path):
    data = [np.concatenate(each) for each in zip(*map(batch, range(5)))]

    def fit(model, epochs, **more):
        model.fit(*data, 6, epochs, verbose=0, shuffle=False, **more)
        return everything(model)

    expected, callback = fit(run("keyed"), 5), tso.callbacks.DeltaCheckpoint(tmp_path, save_freq)
    fit(run("keyed"), 2, callbacks=[callback])
    assert len(os.listdir(tmp_path)) == saves
    fit(model := run("keyed"), 1, callbacks=[callback])
    train(model, range(5), batch)  # A model that is ahead of its saves stays so.
    assert_same(fit(model, 1, callbacks=[callback]), expected)
