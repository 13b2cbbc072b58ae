"""Delta checkpoints when things go wrong: damaged files, a full disk, threads, and kill -9."""

import os
import random
import resource
import shutil
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.distribute import tasks
from tests.keyed.models import STACKS, Keyed, adam, drifting, model_on, train
from tests.support import assert_same, keras, values
from tests.tables.test_checkpoints import Checkpoints, batch, everything, run
from tf_sparse_optim._table import entry


def saved_run(folder, steps=4, first=0, **options):
    """The paths of a save after each step, and the state at each."""
    model = run("keyed", run_eagerly=True)
    checkpoints, paths, states = Checkpoints(model, folder, **options), [], []
    for step in range(first, first + steps):
        train(model, [step], batch)
        paths.append(Path(checkpoints.save())), states.append(everything(model))
    return paths, states


def flip_a_bit(save, _):
    [file] = save.glob("part-0.data*")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "a bit": flip_a_bit,
    "torn": lambda save, _: os.truncate(next(save.glob("part-0.data*")), 10),
    "torn manifest": lambda save, _: os.truncate(save / "manifest.index", 30),
    "missing": lambda save, _: shutil.rmtree(save),
    "foreign": lambda save, other: shutil.copytree(other, save, dirs_exist_ok=True),
    "foreign part": lambda save, other: [shutil.copy(f, save) for f in other.glob("part-*")],
    "replaced": lambda save, other: (shutil.rmtree(save), shutil.move(other, save.parent)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_delta_ends_the_chain_and_the_run_goes_on(damage, tmp_path):
    paths, states = saved_run(tmp_path / "a")
    DAMAGE[damage](paths[2], saved_run(tmp_path / "b", 3, first=9)[0][2])
    checkpoints = Checkpoints(model := run("keyed", run_eagerly=True), tmp_path / "a")
    with pytest.warns(UserWarning, match="Restored step 2, and no later one: .*00000003"):
        assert checkpoints.restore() == 2
    assert_same(everything(model), states[1])
    train(model, [2], batch), checkpoints.save()
    other = run("keyed")
    assert Checkpoints(other, tmp_path / "a").restore() == 3
    assert_same(everything(other), states[2])


def test_a_bad_whole_save_gives_way_to_the_one_before_or_is_an_error(tmp_path):
    paths, states = saved_run(tmp_path, full_every=2)
    flip_a_bit(paths[2], None)
    with pytest.warns(UserWarning, match="Restored step 2"):
        Checkpoints(model := run("keyed"), tmp_path).restore()
    flip_a_bit(paths[0], None)
    with pytest.raises(ValueError, match="No save in .* is intact"):
        Checkpoints(model, tmp_path).restore()
    assert_same(everything(model), states[1])


def test_a_save_is_whole_once_its_chain_is_gone(tmp_path):
    checkpoints = Checkpoints(run("keyed"), tmp_path)
    shutil.rmtree(checkpoints.save())
    assert "whole" in checkpoints.save()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: model_on(Keyed(10, 3, min_count=2), adam()), r"float32 \[10, 3\] there"),
        (lambda: run("plain", adam), "/embeddings' is absent there"),
        (lambda: run("keyed", tso.optimizers.SparseNadam), "SparseNadam"),
    ],
    ids=["capacity", "layer", "optimizer"],
)
def test_the_directory_of_another_model_is_refused(other, message, tmp_path):
    paths, _ = saved_run(tmp_path, 2)
    before = values((model := other()).weights)
    for method in ["restore"] + ["save"] * (message != "SparseNadam"):
        with pytest.raises(ValueError, match=f"another model.*{message}"):
            getattr(Checkpoints(model, tmp_path, keep=1), method)()
    assert_same(model.weights, before)
    assert sorted(tmp_path.iterdir()) == paths


def test_bad_arguments(tmp_path):
    (file := tmp_path / "file").write_text("")
    for work, error, message in (
        (lambda: Checkpoints(Keyed(1, 1), tmp_path), TypeError, "Keras model"),
        (lambda: Checkpoints(run("keyed"), tmp_path, keep=0), ValueError, "`keep`"),
        (lambda: Checkpoints(run("keyed"), file).save(), OSError, "is a file"),
        (
            lambda: Checkpoints(keras.Sequential([Keyed(1, 1)]), tmp_path).save(),
            ValueError,
            "Build",
        ),
        (lambda: tso.callbacks.DeltaCheckpoint(tmp_path, "batch"), TypeError, "`save_freq`"),
    ):
        with pytest.raises(error, match=message):
            work()


def test_a_full_disk_loses_nothing(tmp_path):
    checkpoints = Checkpoints(model := run(run_eagerly=True), tmp_path)
    first, usual = Path(checkpoints.save()), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(model, [0], batch)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        with pytest.raises(OSError, match="Could not save.*earlier saves are whole"):
            checkpoints.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert list(tmp_path.iterdir()) == [first]
    train(model, [9], batch)
    assert "delta" in checkpoints.save()
    Checkpoints(other := run(), tmp_path).restore()
    assert_same(everything(other), everything(model))


def test_a_save_never_holds_the_keys_of_one_step_and_the_slots_of_another(tmp_path, monkeypatch):
    checkpoints, usual = Checkpoints(model := run(), tmp_path), entry.Block.values
    trainer = threading.Thread(target=train, args=(model, [1], batch))

    def values_after_a_step(block):
        if trainer.ident is None:
            trainer.start(), trainer.join()
        return usual(block)

    monkeypatch.setattr(entry.Block, "values", values_after_a_step)
    with pytest.raises(RuntimeError, match="Another thread is training"):
        checkpoints.save()
    assert not os.listdir(tmp_path)
    refusals = []

    def save_elsewhere(*_):
        def save():
            with pytest.raises(RuntimeError, match="Another thread") as refusal:
                checkpoints.save()
            refusals.append(refusal)

        (thread := threading.Thread(target=save)).start(), thread.join()

    callback = keras.callbacks.LambdaCallback(on_epoch_end=save_elsewhere)
    model.fit(*batch(0), callbacks=[callback], verbose=0)
    assert len(refusals) == 1


class Trainer:
    """Runs in a process of its own. Each step is saved, so most kills land in a save."""

    @classmethod
    def start(cls, folder, name):
        warnings.filterwarnings("error", "Restored")
        table = Keyed(150, 8, min_count=2, ttl=40, seed=1)
        cls.model = model_on(table, STACKS[name](), run_eagerly=True)
        cls.checkpoints = folder and Checkpoints(cls.model, folder, full_every=5)
        cls.step = (folder and cls.checkpoints.restore()) or 0
        return cls.step

    @classmethod
    def go(cls, count):
        for cls.step in range(cls.step, cls.step + count):  # noqa: B020
            keys, targets = drifting(cls.step, 64)
            cls.model.train_on_batch(keys + np.arange(64)[:, None] % 7, targets)
            if cls.checkpoints:
                cls.checkpoints.save()
        cls.step += 1

    @classmethod
    def finish(cls, stop):
        cls.go(stop - cls.step)
        return everything(cls.model)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "kills"),
    [
        ("exact", 3),
        pytest.param("exact_decay", 100, marks=pytest.mark.slow),
        pytest.param("average_of_lookahead", 20, marks=pytest.mark.slow),
    ],
)
def test_a_trainer_that_is_killed_ends_where_an_unbroken_one_does(name, kills, tmp_path):
    rng, steps, in_a_save = random.Random(0), [], 0
    for _ in range(kills):
        with tasks.Task() as task:
            steps.append(task(Trainer.start, str(tmp_path), name))
            start = time.monotonic()
            task(Trainer.go, 1), task.begin(Trainer.go, 10**6)
            time.sleep(rng.random() * min(time.monotonic() - start, 0.3))
        in_a_save += any(tmp_path.glob("*.unfinished"))
    assert steps == sorted(set(steps)) and in_a_save >= kills // 20
    with tasks.Task() as task:
        stop = task(Trainer.start, str(tmp_path), name) + 3
        found = task(Trainer.finish, stop)
        task(Trainer.start, None, name)
        assert_same(found, task(Trainer.finish, stop))
    print(f"{kills} kills, {in_a_save} of them while files were being written, in {stop} steps")
    assert not tf.io.gfile.glob(f"{tmp_path}/*.unfinished")
