"""`SaturationMonitor`, on updates whose fate is known."""

import csv

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import assert_same, fit, keras, recommender, state, values
from tf_sparse_optim.callbacks import SaturationMonitor
from tf_sparse_optim.optimizers import SparseAdam, SparseSGD
from tf_sparse_optim.puma import SlicedTraining


def history(*callbacks, crs_every=None):
    """Two epochs of two steps. Each adds 2 to one of four cells, whose slice 0 stops at 3."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="d")
    inputs = keras.Input([4])
    model = keras.Model(inputs, dense(inputs))
    optimizer = SlicedTraining(SparseSGD(1.0), 3, 4, crs_every=crs_every, weight_range=8)
    model.compile(optimizer, lambda _, y: -tf.reduce_sum(y), run_eagerly=True)
    x = np.array([[2, 0, 0, 0]] * 2, "f")
    return model.fit(x, np.zeros(2), 1, 2, verbose=0, callbacks=list(callbacks)).history


def test_history_and_csv(tmp_path):
    logs = history(SaturationMonitor(), keras.callbacks.CSVLogger(tmp_path / "log.csv"))
    for scope in ("", "/d/kernel"):
        assert logs[f"saturation{scope}/slice_0"] == [1 / 4, 1 / 4]
        assert logs[f"saturation{scope}/slice_1"] == [0, 0]
        assert logs[f"saturation{scope}"] == [1 / 8, 1 / 8]
        assert logs[f"clipping{scope}/slice_0"] == [1 / 2, 1]
    assert logs["overflows"] == logs["nan_updates"] == [0, 0]
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["clipping"]) for row in rows] == [1 / 4, 1 / 2]


@pytest.mark.parametrize("every", [None, 1])
def test_looks_between_resolutions(every):
    often = history(SaturationMonitor(every, False), crs_every=4)
    assert often["saturation/slice_0"] == [1 / 8, 1 / 8]
    assert not any("kernel" in name for name in often)


@pytest.mark.medium(but=["None"])
@pytest.mark.parametrize("every", [None, 4])
def test_epochs_that_end_just_after_a_carry_are_seen_in_every_phase(every):
    """An epoch of 64 steps has 16 whole periods."""
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
    optimizer = SlicedTraining(SparseSGD(1.0), (3, 12), 4, crs_every=4, weight_range=8)
    model.compile(optimizer, lambda _, y: -tf.reduce_sum(y))
    monitors = [SaturationMonitor(1, False)], [SaturationMonitor(every, False)]
    all_steps, some = (
        model.fit(np.full((64, 1), 3.0), np.zeros(64), 1, verbose=0, callbacks=it).history
        for it in monitors
    )
    assert some["saturation"] == pytest.approx(all_steps["saturation"], abs=0.05)
    assert all_steps["saturation"][0] > 0.2
    model.compile(optimizer, "mse", steps_per_execution=2)
    with pytest.raises(ValueError, match="steps_per_execution=2"):
        model.fit(np.ones((4, 1)), np.zeros(4), 1, verbose=0, callbacks=monitors[1])


def test_watching_changes_nothing_and_variables_count_by_their_size():
    models = [recommender(), recommender()]
    for model, callbacks in zip(models, [[], [SaturationMonitor()]]):
        sliced = SlicedTraining(SparseAdam(0.05), 3, crs_every=3, seed=1)
        model.compile(tso.optimizers.SWA(sliced), "mse", run_eagerly=True)
        logs = fit(model, 2, 24, callbacks=callbacks).history
    assert_same(models[0].weights, values(models[1].weights))
    assert_same(state(models[0].optimizer), values(state(models[1].optimizer)))
    table, kernel = (logs[f"saturation/{path}"][0] for path in ("table/embeddings", "out/kernel"))
    assert logs["saturation"][0] == pytest.approx((120 * table + 8 * kernel) / 128)
    assert table != kernel


def test_it_needs_sliced_training():
    model = recommender()
    model.compile("sgd", "mse")
    with pytest.raises(TypeError, match="SlicedTraining"):
        fit(model, callbacks=[SaturationMonitor()])
    with pytest.raises(ValueError, match="every"):
        SaturationMonitor(0)
