"""Smoothing, verified cells and the errors of writes, with the package's other features."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tf_sparse_optim as tso
from tests.puma.tiles import SMOOTH, normal, one_dense, stack, varied
from tests.support import KERAS_3
from tf_sparse_optim import puma
from tf_sparse_optim.puma._hardware import loops

keras = tf.keras

X = 2 + normal(32, 6)
DEVICE = puma.PCM(seed=1, stuck_on=0.01, verify=puma.Verify(0.03, 3))
DESIGNS = {
    "tile": varied(SMOOTH, device=DEVICE),
    "sliced": puma.Crossbar(
        weight_bits=7, input_bits=7, adc_bits=None, device=DEVICE, compensation="global"
    ),
}


def smoothed(design):
    puma.calibrate(chip := puma.convert(one_dense(6, 5), design), X, smooth=0.5, verbose=False)
    return chip


@pytest.mark.medium
@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.slow(but=["tile"])
def test_xla_and_an_export_are_the_same_chip(name, tmp_path, monkeypatch):
    monkeypatch.setattr(loops, "_BLOCK_CELLS", 30)
    expected = (chip := smoothed(DESIGNS[name]))(X)
    chip.set_weights([2 * it for it in chip.get_weights()])  # XLA then programs the cells itself.
    assert_allclose(tf.function(chip, jit_compile=True)(X), 2 * expected, atol=2e-3)
    chip.export(str(tmp_path))
    assert b"Tso" not in (tmp_path / "saved_model.pb").read_bytes()
    assert_allclose(
        (loaded := tf.saved_model.load(str(tmp_path))) and loaded.serve(X), 2 * expected, atol=2e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["xla", "mirrored", "mixed_bfloat16", "aware"])
def test_it_trains(way, strategy):
    keras.mixed_precision.set_global_policy(way if "mixed" in way else "float32")
    design = varied(DESIGNS["tile"], training=puma.HardwareAware() if way == "aware" else None)
    with (strategy if way == "mirrored" else tf.distribute.get_strategy()).scope():
        chip = smoothed(design)
        chip.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=way == "xla")
    losses = chip.fit(X, X[:, :5], epochs=40, verbose=0).history["loss"]
    assert max(losses[-1], chip.evaluate(X, X[:, :5], verbose=0)) < losses[0] / 5


@pytest.mark.medium
def test_a_run_on_an_unseeded_chip_resumes_bit_for_bit(tmp_path):
    design = varied(SMOOTH, device=puma.PCM())
    chip, other = smoothed(design), puma.convert(one_dense(6, 5), design)
    for it in (chip, other):
        it.compile(tso.optimizers.SparseAdam(0.01), "mse")
        it.train_on_batch(X, X[:, :5])
    tso.tables.Checkpoints(chip, tmp_path).save()
    tso.tables.Checkpoints(other, tmp_path).restore()
    for it in (chip, other, chip, other):
        it.train_on_batch(X, X[:, :5])
    assert_array_equal(other(X), chip(X))


@pytest.mark.skipif(
    not KERAS_3 or not hasattr(keras.layers, "ReversibleEmbedding"), reason="It is new."
)
def test_a_tied_head_with_lora():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.ReversibleEmbedding(7, 4)

        def call(self, ids):
            return self.table(self.table(ids), reverse=True)

    model, ids = Tied(), np.int32([[0, 3, 6]])
    model(ids)
    model.table.enable_lora(2)
    for factor in (model.table.lora_embeddings_a, model.table.lora_embeddings_b):
        factor.assign(normal(*factor.shape))
    chip = puma.convert(model, varied(SMOOTH, device=None))
    assert puma.summary(chip, ids, print_fn=None).total["cells"] == 2 * 7 * 4
    assert_allclose(chip(ids), model(ids), atol=1e-4)


def test_the_tools_take_a_data_frame():
    pandas = pytest.importorskip("pandas")
    frame, model = (
        pandas.DataFrame(X, index=range(32, 0, -1)),
        stack(keras.layers.Dense(5), shape=(6,)),
    )
    model.compile("sgd", "mse")
    rows = [
        puma.sweep(model, it, X[:, :5], DESIGNS["tile"], chips=1, calibration=it, verbose=False)
        for it in (frame, X)
    ]
    assert rows[0] == rows[1]
