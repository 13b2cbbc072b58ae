"""Saving and exporting the chips of models that are more than a graph of layers."""

import dataclasses
import pickle

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.test_any_model import (
    FINE,
    NOISY,
    Network,
    X,
    designs,
    graph,
    network,
    recurrent,
)
from tests.support import KERAS_3
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")


@pytest.mark.slow(but=["network-chip.keras"])
@pytest.mark.parametrize(
    ("make", "file"),
    [
        (network, "chip.keras"),
        (graph, "chip.keras"),
        pytest.param(graph, "chip.h5", marks=pytest.mark.slow),
    ],
)
def test_a_reloaded_model_is_the_same_chip(make, file, tmp_path):
    chip = puma.convert(make(), dataclasses.replace(NOISY, device=puma.Device(0.05)))
    puma.calibrate(chip, X, verbose=False)
    for _ in range(2):
        chip.save(tmp_path / file)
        loaded = keras.models.load_model(tmp_path / file, {"Network": Network})
        assert_array_equal(loaded(X), chip(X))
        assert {*designs(loaded)} == {*designs(chip)}
        chip = loaded


@pytest.mark.slow
def test_a_chip_can_be_pickled():
    chip = puma.convert(network(), NOISY)
    with keras.utils.custom_object_scope({"Network": Network}):
        assert_array_equal(pickle.loads(pickle.dumps(chip))(X), chip(X))


def test_a_class_that_is_missing_or_changed_is_named(tmp_path):
    class Changed(Network):
        def __init__(self, **kwargs):
            keras.Model.__init__(self)

        def call(self, x):
            return x

    chip = puma.convert(network())
    chip.save(tmp_path / "chip.keras")
    with pytest.raises(TypeError, match="converted 'Network'"):
        keras.models.load_model(tmp_path / "chip.keras")
    with pytest.raises(ValueError, match="on a chip at blocks.0.*no longer"):
        keras.models.load_model(tmp_path / "chip.keras", {"Network": Changed})(X)


def test_weights_go_between_a_model_and_its_chip(tmp_path):
    model, chip = network(), puma.convert(network(), FINE)
    model.save_weights(str(tmp_path / "model.weights.h5"))
    chip.load_weights(str(tmp_path / "model.weights.h5"))
    assert_allclose(chip(X), model(X), atol=1e-5)


def test_a_checkpoint_of_the_copy_holds_the_copys_weights(tmp_path):
    model = graph()
    chip = puma.convert(model)
    chip.set_weights([2 * it for it in chip.get_weights()])
    file = tf.train.Checkpoint(chip).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(model).read(file).expect_partial()
    for found, expected in zip(model.get_weights(), chip.get_weights(), strict=True):
        assert_array_equal(found, expected)


@pytest.mark.medium
@pytest.mark.parametrize(
    "make", [recurrent, *(pytest.param(it, marks=pytest.mark.slow) for it in (network, graph))]
)
def test_an_export_is_the_same_chip_in_stock_ops(make, tmp_path):
    chip = puma.convert(make(), puma.Crossbar(input_bits=6, weight_bits=6))
    expected = chip(X)
    chip.export(str(tmp_path))
    assert b"TsoCrossbar" not in (tmp_path / "saved_model.pb").read_bytes()
    exported = tf.saved_model.load(str(tmp_path))
    assert_allclose(exported.serve(X), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(KERAS_3, reason="Only Keras 2 loads a SavedModel as a Keras model.")
def test_a_saved_model_of_keras_2(tmp_path):
    model = graph()
    model.save(str(tmp_path / "float"))
    chip = puma.convert(keras.models.load_model(str(tmp_path / "float")), NOISY)
    assert_array_equal(chip(X), puma.convert(model, NOISY)(X))
    chip.save(str(tmp_path / "chip"))
    assert_array_equal(keras.models.load_model(str(tmp_path / "chip"))(X), chip(X))
