"""A directory of saves: who may write to it, what is deleted, and what an I/O error does."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import assert_same, fit, ratings, recommender
from tests.tables.test_checkpoint_faults import flip_a_bit
from tests.tables.test_checkpoints import Checkpoints, everything
from tf_sparse_optim.tables._checkpoints import chain, storage


def trainer():
    model = recommender(layer=tso.layers.Embedding)
    model.compile(tso.optimizers.SparseAdam(0.05), "mse", run_eagerly=True)
    return model


def step(model, row=0):
    """Much quicker than `train_on_batch`."""
    table, *dense = model.trainable_weights
    gradients = [tf.IndexedSlices(tf.ones([1, 4]), tf.constant([row])), *map(tf.ones_like, dense)]
    model.optimizer.apply_gradients(zip(gradients, [table, *dense]))


def stepped(checkpoints, count=1):
    return [(step(checkpoints.model, at), Path(checkpoints.save()))[1] for at in range(count)]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_restores(folder, model):
    other = trainer()
    assert Checkpoints(other, folder).restore() == int(model.optimizer.iterations.numpy())
    assert_same(everything(other), everything(model))


@pytest.mark.medium
def test_a_script_that_steps_before_fit_cannot_replace_a_longer_run(tmp_path):
    def script(epochs):
        (model := trainer()).train_on_batch(*ratings())
        fit(model, epochs, 48, callbacks=[tso.callbacks.DeltaCheckpoint(tmp_path)])
        return model

    model, before = script(30), contents(tmp_path)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="step 31 .* at step 1, neither wrote nor restored"):
            script(1)
    assert contents(tmp_path) == before
    assert_restores(tmp_path, model)


def test_a_stale_writer_is_refused_until_it_restores(tmp_path):
    stale, fresh = (Checkpoints(trainer(), tmp_path, full_every=1, keep=1) for _ in range(2))
    stepped(stale, 2), fresh.restore(), stepped(fresh)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="save of step 3"):
            stepped(stale)
    assert_restores(tmp_path, fresh.model)
    stale.restore(), stepped(stale)
    assert_restores(tmp_path, stale.model)


def test_the_right_to_save_is_the_models(tmp_path):
    stepped(Checkpoints(model := trainer(), tmp_path))
    stepped(Checkpoints(model, f"file://{tmp_path}/"))
    assert_restores(tmp_path, model)


@pytest.mark.medium(but=["write_bundle"])
@pytest.mark.parametrize("during", ["touch", "write_bundle", "sync", "remove"])
def test_of_two_that_save_at_once_one_is_refused(tmp_path, monkeypatch, during):
    first, second = (Checkpoints(trainer(), tmp_path) for _ in range(2))
    stepped(first), second.restore()
    usual = getattr(storage, during)

    def after_the_other(*arguments):
        monkeypatch.undo()
        stepped(second, 2)
        return usual(*arguments)

    monkeypatch.setattr(storage, during, after_the_other)
    with pytest.raises((RuntimeError, OSError), match="neither wrote|Could not save"):
        stepped(first)
    assert_restores(tmp_path, second.model)
    assert len(os.listdir(tmp_path)) == 3


def test_what_we_did_not_write_is_not_deleted(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "part-0.index").write_text("mine")
    checkpoints = Checkpoints(trainer(), tmp_path / "saves", full_every=3, keep=1)
    linking, annotated, moved = stepped(checkpoints, 3)
    (linking / "data").symlink_to(data)
    (linking / "part-7.index").symlink_to(data / "part-0.index")
    (annotated / "notes.txt").write_text("mine")
    moved.symlink_to(shutil.move(moved, data))
    before = contents(data)
    stepped(checkpoints, 4)
    assert contents(data) == before
    assert sorted(os.listdir(linking)) == ["data", "part-7.index"]
    assert os.listdir(annotated) == ["notes.txt"] and moved.is_symlink()
    assert_restores(tmp_path / "saves", checkpoints.model)


def test_a_torn_whole_save_does_not_count_among_those_kept(tmp_path):
    flip_a_bit(stepped(Checkpoints(trainer(), tmp_path, full_every=2), 3)[-1], None)
    checkpoints = Checkpoints(trainer(), tmp_path, keep=1)
    with pytest.warns(UserWarning, match="Restored step 2"):
        checkpoints.restore()
    assert "delta" in stepped(checkpoints)[0].name
    assert_restores(tmp_path, checkpoints.model)


def test_no_delta_rests_on_a_save_that_was_damaged_since(tmp_path):
    checkpoints = Checkpoints(trainer(), tmp_path)
    os.truncate(stepped(checkpoints, 2)[0] / "part-0.index", 5)
    assert "whole" in stepped(checkpoints)[0].name
    assert_restores(tmp_path, checkpoints.model)


def test_a_save_that_does_not_read_back_replaces_nothing(tmp_path, monkeypatch):
    checkpoints, usual = (
        Checkpoints(trainer(), tmp_path, full_every=1, keep=1),
        storage.write_bundle,
    )
    stepped(checkpoints)

    def badly(prefix, tensors):
        usual(prefix, tensors)
        if prefix.endswith("part-0"):
            flip_a_bit(Path(prefix).parent, None)

    monkeypatch.setattr(storage, "write_bundle", badly)
    with pytest.raises(OSError, match="does not read back"):
        stepped(checkpoints)
    with pytest.warns(UserWarning, match="Restored step 1"):
        Checkpoints(trainer(), tmp_path).restore()


@pytest.mark.parametrize(
    "what", [".", "manifest.index", "part-0.index", "part-0.data-00000-of-00001"]
)
def test_what_is_unreadable_for_a_moment_is_an_error(tmp_path, what):
    folder = tmp_path / "saves"
    writer, reader = (Checkpoints(trainer(), folder, full_every=1) for _ in range(2))
    newest = stepped(writer, 2)[-1]
    step(reader.model)
    target, before = folder if what == "." else newest / what, everything(reader.model)
    saved = contents(folder)
    target.rename(tmp_path / "aside")
    target.symlink_to(target)  # Unlike a permission, a loop also stops the superuser.
    for work in (reader.restore, reader.save):
        with pytest.raises(OSError, match="symbolic links"):
            work()
    target.unlink(), (tmp_path / "aside").rename(target)
    assert_same(everything(reader.model), before)
    assert contents(folder) == saved and reader.restore() == 2


def test_a_link_to_a_disk_that_is_not_there_is_an_error(tmp_path):
    (tmp_path / "saves").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError):
        Checkpoints(trainer(), tmp_path / "saves").restore()


def test_a_model_that_is_partly_loaded_says_so_and_may_not_save(tmp_path, monkeypatch):
    stepped(checkpoints := Checkpoints(trainer(), tmp_path), 2)
    usual, reads = storage.read_bundle, []

    def failing_the_second_time(prefix, dtypes):
        reads.append(prefix)
        if "-delta-" in prefix and "/part-" in prefix and reads.count(prefix) == 2:
            raise OSError(errno.EIO, "Input/output error")
        return usual(prefix, dtypes)

    monkeypatch.setattr(chain, "KEPT_BYTES", 0)
    monkeypatch.setattr(storage, "read_bundle", failing_the_second_time)
    with pytest.raises(OSError, match="only partly loaded"):
        checkpoints.restore()
    with pytest.raises(RuntimeError, match="neither wrote nor restored"):
        checkpoints.save()
    assert checkpoints.restore() == 2


@pytest.mark.parametrize("name", ["units=[64,32]", "a*b?", "back\\slash", "späce d"])
def test_any_name_of_a_directory(tmp_path, name):
    stepped(
        checkpoints := Checkpoints(trainer(), tmp_path / name / "saves", full_every=2, keep=1), 4
    )
    assert_restores(tmp_path / name / "saves", checkpoints.model)
    assert len(os.listdir(tmp_path / name / "saves")) == 2


def test_a_remote_directory_is_pruned_and_refused_if_it_is_a_pattern():
    stepped(checkpoints := Checkpoints(trainer(), "ram://pruned", full_every=2, keep=1), 4)
    assert len(tf.io.gfile.listdir("ram://pruned")) == 2
    assert_restores("ram://pruned", checkpoints.model)
    with pytest.raises(ValueError, match="pattern"):
        Checkpoints(trainer(), "ram://units=[64,32]")


@pytest.mark.medium(but=["67108864"])
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kept", [0, chain.KEPT_BYTES])
def test_a_follower_tries_again_when_the_trainer_prunes(tmp_path, monkeypatch, kept):
    writer, usual = Checkpoints(trainer(), tmp_path, full_every=2, keep=1), storage.read_bundle
    stepped(writer, 2)
    monkeypatch.setattr(chain, "KEPT_BYTES", kept)
    for moment in range(7 if kept == 0 else 5):  # Before each read of a restore.
        left = iter(range(moment))

        def overtaken(*arguments, left=left):
            if next(left, None) is None:
                monkeypatch.setattr(storage, "read_bundle", usual)
                stepped(writer, 2)
            return usual(*arguments)

        monkeypatch.setattr(storage, "read_bundle", overtaken)
        server = recommender(layer=tso.layers.Embedding)
        assert Checkpoints(server, tmp_path).restore() == 4 + 2 * moment
        assert_same(server.weights, writer.model.get_weights())


def test_a_save_is_synced_before_an_old_one_goes(tmp_path, monkeypatch):
    checkpoints = Checkpoints(trainer(), folder := tmp_path / "new", full_every=1, keep=1)
    synced, usual = {}, os.fsync

    def fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = set(folder.rglob("*"))
        usual(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    [old] = stepped(checkpoints)
    assert tmp_path.stat().st_ino in synced
    files = {*old.iterdir()}
    synced.clear()
    [new] = stepped(checkpoints)
    for path in (*new.iterdir(), new, folder):
        assert files <= synced[path.stat().st_ino]
    assert Path(f"{new}.unfinished") not in synced[folder.stat().st_ino] and not old.exists()
    assert len(os.listdir(folder)) == 1
