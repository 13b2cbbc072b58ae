"""`DeltaCheckpoint` beside other callbacks, and after a crash."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import assert_same, fit, keras, ratings, recommender
from tests.tables.test_checkpoints import everything
from tf_sparse_optim._host.keras_api import KERAS_3
from tf_sparse_optim.tables._checkpoints import attachments
from tf_sparse_optim.tables._checkpoints.files import Save

DeltaCheckpoint = tso.callbacks.DeltaCheckpoint


class Crash(keras.callbacks.Callback):
    def __init__(self, epoch=None, batch=0):
        super().__init__()
        self.at = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise KeyboardInterrupt

    def on_train_batch_end(self, batch, logs=None):
        assert logs["loss"] > 0

    def on_train_end(self, logs=None):
        if self.at[0] == "end":
            raise KeyboardInterrupt


def trainer(rate=0.05, use_ema=False, **options):
    model = recommender(layer=tso.layers.Embedding)
    optimizer = tso.optimizers.SparseAdam(rate, use_ema=use_ema, ema_momentum=0.5)
    model.compile(optimizer, "mse", **(options or {"run_eagerly": True}))
    return model


def steps(model):
    return int(model.optimizer.iterations.numpy())


def crashed(model, *arguments, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(model, *arguments, **options)
    return model


@pytest.mark.medium(but=["epoch-use_ema"])
@pytest.mark.parametrize("case", ["use_ema", "stopping before", "stopping after"])
@pytest.mark.parametrize("save_freq", ["epoch", 1])
def test_the_last_save_is_what_fit_returns(tmp_path, case, save_freq):
    callbacks = [DeltaCheckpoint(tmp_path, save_freq)]
    if case != "use_ema":  # The loss falls, so the first epoch is the "best".
        stopping = keras.callbacks.EarlyStopping(
            "loss", 0, 2, mode="max", restore_best_weights=True
        )
        callbacks.insert(case == "stopping after", stopping)
    fit(model := trainer(use_ema=case == "use_ema"), 5, 48, callbacks=callbacks)
    assert steps(model) == (5 if case == "use_ema" else 3)
    tso.tables.Checkpoints(server := recommender(layer=tso.layers.Embedding), tmp_path).restore()
    assert_same(server.weights, model.get_weights())


@pytest.mark.medium(but=["False"])
@pytest.mark.parametrize("is_new_process", [True, False])
def test_a_fit_that_crashed_resumes_and_one_that_finished_does_not(
    tmp_path, capsys, is_new_process
):
    model = crashed(trainer(), 4, 48, callbacks=[DeltaCheckpoint(tmp_path), Crash(3)])
    for expected, epochs in ((4, [3]), (8, [0, 1, 2, 3])):
        model = trainer() if is_new_process else model
        history = fit(model, 4, 48, callbacks=[DeltaCheckpoint(tmp_path)])
        assert (steps(model), history.epoch) == (expected, epochs)
        assert ("did not finish, at epoch 4/4" in capsys.readouterr().out) == (expected == 4)
    assert len(fit(model, 2, 48).epoch) == 2


@pytest.mark.medium(but=["within an epoch"])
@pytest.mark.parametrize(
    ("crash", "options"),
    [((1, 5), {}), ((2, 1), {}), (("end",), {}), ((1, 4), {"steps_per_execution": 2})],
    ids=["within an epoch", "after an epoch", "after the last", "steps_per_execution"],
)
def test_a_resumed_fit_ends_where_an_unbroken_one_does(tmp_path, crash, options):
    fit(unbroken := trainer(use_ema=True, **options), 3)
    callbacks = [Crash(*crash), DeltaCheckpoint(tmp_path, 2)]
    crashed(trainer(use_ema=True, **options), 3, callbacks=callbacks)
    callbacks = [Crash(), DeltaCheckpoint(tmp_path, 2)]
    fit(resumed := trainer(use_ema=True, **options), 3, callbacks=callbacks)
    assert steps(resumed) == 18
    assert_same(resumed.weights, unbroken.get_weights())


class Scores(keras.callbacks.Callback):
    """The second epoch is the best. The rate is halved after the fourth; the fifth is the last."""

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = [5.0, 1.0, 3.0, 2.0, 4.0, 0.0][epoch]


def watched(folder, save_freq, crash):
    kinds, best = keras.callbacks, {"mode": "min", "monitor": "score"}
    path = str(folder / "best-{epoch}.weights.h5")
    return [
        Scores(),
        DeltaCheckpoint(folder / "saves", save_freq, full_every=3),
        kinds.ReduceLROnPlateau(factor=0.5, patience=2, **best),
        kinds.EarlyStopping(patience=3, restore_best_weights=True, **best),
        kinds.ModelCheckpoint(path, save_best_only=True, save_weights_only=True, **best),
        Crash(*crash),
    ]


@pytest.mark.medium(but=["epoch-(3, 0)"])
@pytest.mark.parametrize(
    ("save_freq", "crash"),
    [("epoch", (2, 0)), ("epoch", (3, 0)), ("epoch", ("end",)), (1, (4, 1)), (2, (4, 0))],
    ids=str,
)
def test_callbacks_that_compare_epochs_resume(tmp_path, save_freq, crash):
    (one := tmp_path / "one").mkdir()
    (two := tmp_path / "two").mkdir()
    fit(unbroken := trainer(), 6, 24, callbacks=watched(one, 1000, ()))
    crashed(trainer(), 6, 24, callbacks=watched(two, save_freq, crash))
    fit(resumed := trainer(), 6, 24, callbacks=watched(two, save_freq, ()))
    assert steps(resumed) == 10
    assert_same(everything(resumed), everything(unbroken))
    assert sorted(file.name[:6] for file in two.glob("*.h5")) == ["best-1", "best-2"]


def test_the_best_weights_are_written_once_in_a_chain_and_by_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(attachments, "BLOCK_BYTES", 64)
    crashed(trainer(), 6, 48, callbacks=(callbacks := watched(tmp_path, "epoch", (4, 0))))
    saves = [Save.open(str(path)) for path in sorted((tmp_path / "saves").iterdir())]
    assert [len(save.notes["attached"]) for save in saves] == [1, 1, 0, 1]
    [name] = saves[-1].notes["attached"]
    assert_same(attachments.read(saves[-1], name), callbacks[3].best_weights)


@pytest.mark.medium(but=["4-True"])
@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize("save_freq", [4, 5, 6])
def test_a_resumed_epoch_has_the_metrics_of_all_its_batches(tmp_path, save_freq, has_length):
    data = tf.data.Dataset.from_tensor_slices(ratings()).batch(8)
    data = data if has_length else data.filter(lambda *_: True)

    def logs(*callbacks):
        return trainer(metrics=["mae"]).fit(data, callbacks=[*callbacks], verbose=0).history

    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        logs(DeltaCheckpoint(tmp_path, save_freq), stop)
    resumed, unbroken = logs(DeltaCheckpoint(tmp_path, save_freq)), logs()
    assert resumed == {name: pytest.approx(it, rel=1e-6) for name, it in unbroken.items()}


@pytest.mark.medium
def test_the_metrics_of_replicas_resume(tmp_path, strategy):
    def logs(*callbacks):
        with strategy.scope():
            model = trainer(metrics=["mae"])
        return fit(model, callbacks=[*callbacks]).history

    with pytest.raises(KeyboardInterrupt):
        logs(DeltaCheckpoint(tmp_path, 2), Crash(0, 3))
    resumed, unbroken = logs(DeltaCheckpoint(tmp_path, 2)), logs()
    assert resumed == {name: pytest.approx(it, rel=1e-6) for name, it in unbroken.items()}


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no such callback.")
@pytest.mark.medium(but=["True"])
@pytest.mark.parametrize("is_new_process", [True, False])
def test_averages_that_were_swapped_in_are_swapped_back(tmp_path, is_new_process):
    def callbacks(folder, *crash):
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        return [DeltaCheckpoint(tmp_path / folder), swap, Crash(*crash)]

    fit(unbroken := trainer(use_ema=True), 3, 24, callbacks=callbacks("one"))
    model = crashed(trainer(use_ema=True), 3, 24, callbacks=callbacks("two", 1))
    model = trainer(use_ema=True) if is_new_process else model
    fit(model, 3, 24, callbacks=callbacks("two"))
    assert_same(model.weights, unbroken.get_weights())


def test_a_script_of_two_fits_resumes_in_the_second(tmp_path):
    def script(crash):
        fit(model := trainer(), 2, 48, callbacks=[DeltaCheckpoint(tmp_path)])
        fit(model, 5, 48, initial_epoch=2, callbacks=[DeltaCheckpoint(tmp_path), crash])
        return model

    with pytest.raises(KeyboardInterrupt):
        script(Crash(4))
    assert steps(script(Crash())) == 5


@pytest.mark.parametrize("crash", [None, 1])
def test_new_weights_and_a_new_rate_stay(tmp_path, crash):
    model, first = trainer(), trainer().get_weights()
    (crashed if crash else fit)(model, 2, 48, callbacks=[DeltaCheckpoint(tmp_path), Crash(crash)])
    model.set_weights(first)
    model.compile(trainer(0.5).optimizer, "mse", run_eagerly=True)
    fit(model, 2, 48, callbacks=[DeltaCheckpoint(tmp_path)])
    fit(expected := trainer(0.5), 2, 48)
    tso.tables.Checkpoints(restored := trainer(), tmp_path).restore()
    for each in (model, restored):
        assert_same(everything(each), everything(expected))


def test_a_loop_of_the_users_may_call_it(tmp_path):
    for expected in (3, 6):
        model = trainer()
        callbacks = keras.callbacks.CallbackList([DeltaCheckpoint(tmp_path, 2)], model=model)
        callbacks.on_train_begin()
        for batch in range(3):
            callbacks.on_train_batch_begin(batch)
            callbacks.on_train_batch_end(batch, model.train_on_batch(*ratings(), return_dict=True))
        callbacks.on_train_end()
        assert tso.tables.Checkpoints(trainer(), tmp_path).restore() == expected


def test_data_that_ends_before_the_place_to_resume_at_is_refused(tmp_path):
    model = keras.Sequential([keras.Input([], dtype="int64"), tso.layers.Embedding(9, 1)])
    model.compile(tso.optimizers.SparseSGD(), "mse")

    def fit(ids):
        saving = tso.callbacks.DeltaCheckpoint(tmp_path, 1)
        model.fit(np.array(ids), np.ones(len(ids)), 1, callbacks=[saving], shuffle=False, verbose=0)

    with pytest.raises(tf.errors.InvalidArgumentError):
        fit([1, 2, 3, 99])
    with pytest.raises(ValueError, match="had done 3 batches"):
        fit([1, 2])
    tso.tables.Checkpoints(model, tmp_path).save()
    fit([1, 2])
    assert int(np.array(model.optimizer.iterations)) == 5
