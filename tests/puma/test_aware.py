"""Hardware-aware training."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import IDEAL, SMOOTH, YEAR, dense, model_of, normal, uniform, varied
from tf_sparse_optim import puma

keras = tf.keras

FIXED_RANGE = puma.HardwareAware(learn_input_range=False)
TABLE = puma.MeasuredDevice([10, 20], [0.2, 0.2], drift_mean=[0.1, 0.1], time=YEAR, seed=1)
SLICED = puma.Crossbar(
    weight_bits=3, input_bits=3, adc_bits=None, input_range=3, cancel_off_current=True
)


def range_of(layer):
    return next(w for w in layer.trainable_weights if "input_range" in w.name)


def test_clip_sigma():
    kernel, clip = tf.constant(normal(400, 500)), puma.ClipSigma()
    assert np.mean(clip(kernel) != kernel) == pytest.approx(0.0124, abs=5e-4)
    for _ in range(20):
        kernel = clip(kernel)
    assert np.abs(kernel).max() == pytest.approx(2.47, abs=0.03)
    assert_array_equal(clip(tf.ones([2, 2])), 1)


@pytest.mark.slow(but=["native-PCM"])
@pytest.mark.parametrize("device", [TABLE, puma.PCM(seed=1)], ids=type)
def test_a_fresh_chip_at_time_0_with_a_ramp(path, seeded, device):
    aware, kernel = varied(FIXED_RANGE, noise=2, ramp_steps=2), uniform(60, 60)
    layer = dense(kernel, varied(SMOOTH, device=device, training=aware, compensation=None))
    step = tf.function(lambda: layer(tf.eye(60), training=True))
    own, noises = layer(tf.eye(60)), [step().numpy() - kernel for _ in range(4)]
    new = dense(kernel, varied(SMOOTH, device=varied(device, time=0))).effective_kernel()
    assert_allclose(np.std(noises, (1, 2)) / np.std(new - kernel), [0, 1, 2, 2], atol=0.12)
    assert abs(np.corrcoef(noises[2].ravel(), noises[3].ravel())[0, 1]) < 0.06
    assert_array_equal(layer(tf.eye(60), training=False), own)
    assert_array_equal(layer.get_weights()[0], kernel)


@pytest.mark.slow(but=["native-MeasuredDevice*"])
@pytest.mark.parametrize(
    "device", [TABLE, puma.Device(0.02, seed=1), puma.Device(read_noise=0.02)], ids=str
)
def test_a_fresh_sliced_chip(path, seeded, device):
    aware = varied(FIXED_RANGE, noise=2, ramp_steps=2)
    crossbar = varied(SLICED, device=device, training=aware, input_bits=12, input_range=2047)
    layer = dense(np.full((1, 3000), 2.0), varied(crossbar, weight_range=3))
    found = [layer(tf.constant([[1024.0]]), training=True).numpy()[0] / 1024 for _ in range(4)]
    # Of one cell, and of its idle partner, which cannot go below 0.
    one = 0.06 * np.sqrt(1.5 - 0.5 / np.pi)
    assert_allclose(np.std(found, 1) / one, [0, 1, 2, 2], atol=0.1)
    assert_allclose(found[0], 2, atol=1e-3)
    assert abs(np.corrcoef(found[2:])[0, 1]) < 0.06


def test_both_passes_share_the_draw(path):
    layer, x = dense(normal(4, 3), varied(SMOOTH, training=FIXED_RANGE)), tf.eye(4)
    with tf.GradientTape() as tape:
        tape.watch(x)
        held = layer(x, training=True)
    assert_allclose(tape.gradient(held, x)[0], np.sum(held, 1), rtol=1e-4)


@pytest.mark.medium(but=["native-AnalogTile"])
@pytest.mark.slow(but=["native-AnalogTile", "tensorflow-Crossbar"])
@pytest.mark.parametrize("design", [IDEAL, puma.Crossbar()], ids=type)
def test_the_range_is_averaged_and_then_learned(path, design):
    layer = dense([[1.0]], varied(design, training=puma.HardwareAware()))

    @tf.function(input_signature=[tf.TensorSpec([None])] * 2)
    def gradient(x, e):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x[:, None], training=True)[:, 0] * e)
        return tape.gradient(loss, range_of(layer))

    assert_allclose(layer(tf.constant([[7.0]])), 7, rtol=1e-6)  # Not learned yet.
    for size in [1 / 3, 1] * 50:
        assert gradient([-size, size], [1.0, 1.0]) == 0
    assert_allclose(range_of(layer).numpy(), 2, rtol=1e-5)
    range_of(layer).assign(2.0)
    assert_allclose(gradient([-3, 0.5, 2.5, 4], [0.2, 1, -0.3, 0.4]), -1, rtol=1e-4)
    assert_allclose(gradient([0.5, 1.0], [1.0, 1.0]), 0.002, rtol=1e-4)
    assert_allclose(layer(tf.constant([[7.0], [1], [np.inf]])), [[2], [1], [np.nan]], atol=1e-4)


def test_a_recurrent_layer_takes_one_step_on_one_chip():
    rnn = keras.layers.SimpleRNN(3, None, False, return_sequences=True)
    model = model_of(rnn, (5, 2))
    model.set_weights([model.get_weights()[0], np.zeros((3, 3))])
    device = puma.MeasuredDevice([0, 1], [0.01, 0.01])
    chip = puma.convert(model, varied(SMOOTH, device=device, training=FIXED_RANGE))
    x = tf.ones([1, 5, 2])
    for call in (chip, tf.function(chip)):
        outputs = call(x, training=True)[0]
        assert_allclose(outputs[-2], outputs[-1], atol=1e-6)
    assert [w for w in chip.get_weights() if not w.ndim] == [2, 2]


def test_the_learned_range_is_kept_and_can_be_overruled():
    model, x = model_of(keras.layers.Conv1D(2, 2, name="conv"), (4, 3)), normal(8, 4, 3)
    chip = puma.convert(model, varied(IDEAL, training=puma.HardwareAware()))
    chip.compile("sgd", "mse")
    chip.fit(x, normal(8, 3, 2), verbose=0)
    learned = float(range_of(chip).numpy())
    assert learned == pytest.approx(3 * x.std(), rel=1e-5)
    report = puma.validate(chip, 2 * x, print_fn=None)["conv"]
    assert report["clipped_inputs"] == np.mean(abs(2 * x) > learned) > 0
    deployed = puma.convert(chip, IDEAL)
    assert deployed.get_layer("conv").crossbar.input_range == learned
    assert len(deployed.weights) == 2 < len(chip.weights)
    assert_allclose(deployed(2 * x), chip(2 * x), atol=1e-5)
    puma.calibrate(chip, 5 * x, percentile=100, verbose=False)
    assert_allclose(range_of(chip).numpy(), np.abs(5 * x).max())
    chip.trainable = False
    chip(x, training=True)
    assert_allclose(next(w for w in chip.get_weights() if not w.ndim), np.abs(5 * x).max())
