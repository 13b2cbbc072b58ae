"""A chip goes with its weights, through every kind of file."""

import tempfile

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import tf_sparse_optim as tso
from tests.puma.tiles import QUIET, chips_in, normal, stack, varied
from tests.support import KERAS_3
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

X = normal(16, 3, 40)
UNSEEDED = puma.Crossbar(weight_bits=5, input_bits=5, adc_bits=3, device=puma.Device(0.05))
TILE = varied(QUIET, device=puma.PCM(), adc_bits=5)
WAYS = ["weights.h5", "keras", "h5", "checkpoint", "deltas", *([] if KERAS_3 else ["tf"])]


def network():
    return stack(layers.Dense(8), layers.SimpleRNN(2), shape=X.shape[1:])


def calibrated(design, **options):
    chip = puma.convert(network(), design)
    puma.calibrate(chip, X, verbose=False, **options)
    return chip


def carry(source, target, way, folder):
    file = f"{tempfile.mkdtemp(dir=folder)}/file.{way}"
    if way == "checkpoint":
        return (
            tf.train.Checkpoint(target)
            .read(tf.train.Checkpoint(source).write(file))
            .expect_partial()
        )
    if way == "deltas":
        tso.tables.Checkpoints(source, file, weights_only=True).save()
        tso.tables.Checkpoints(target, file).restore()
        return None
    source.save(file) if way == "keras" or (way == "h5" and KERAS_3) else source.save_weights(file)
    status = target.load_weights(file)
    return status and status.expect_partial()


@pytest.mark.medium(but=["sliced-checkpoint", "sliced-h5"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("design", [UNSEEDED, TILE], ids=["sliced", "tile"])
def test_the_same_design_becomes_the_same_chip(design, way, tmp_path):
    chip, other = calibrated(design, smooth=0.5), puma.convert(network(), design)
    if design is TILE:
        puma.set_time(chip, 3600)
    other.predict(X, verbose=0)
    carry(chip, other, way, tmp_path)
    assert chips_in(other) == chips_in(chip)
    assert_array_equal(other(X), chip(X))
    assert_array_equal(other.predict(X, verbose=0), chip.predict(X, verbose=0))


@pytest.mark.parametrize("way", WAYS)
def test_files_go_between_a_chip_and_the_float_model(way, tmp_path):
    chip, model = calibrated(UNSEEDED), network()
    before = chips_in(chip)
    for source, target in ((chip, model), (network(), chip)):
        status = carry(source, target, way, tmp_path)
        for found, expected in zip(target.get_weights(), source.get_weights(), strict=True):
            assert_array_equal(found, expected)
    assert chips_in(chip) == before and not chips_in(model)
    if status is not None:
        status.assert_consumed()


def test_what_passes_and_what_does_not(tmp_path):
    chip = calibrated(TILE)
    narrower = puma.convert(network(), varied(TILE, adc_bits=4))
    given = puma.convert(network(), varied(TILE, device=puma.PCM(seed=7)))
    puma.set_time(given, 60)
    before = chips_in(narrower), chips_in(given)
    for target in (narrower, given):
        carry(chip, target, "weights.h5", tmp_path)
    assert chips_in(narrower) == before[0]
    assert chips_in(given) == [
        varied(it, device=own.device) for it, own in zip(chips_in(chip), before[1])
    ]
    carry(plain := puma.convert(network(), TILE), chip, "weights.h5", tmp_path)
    assert_array_equal(chip(X), plain(X))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_layer_inside_a_wrapper_loads(suffix, tmp_path):
    model = stack(layers.TimeDistributed(puma.Dense(2, crossbar=UNSEEDED)), shape=X.shape[1:])
    model.save(tmp_path / f"model.{suffix}")
    loaded = keras.models.load_model(tmp_path / f"model.{suffix}")
    assert type(loaded.layers[0].layer) is puma.Dense and np.any(model(X))
    assert_array_equal(loaded(X), model(X))
