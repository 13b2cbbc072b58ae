"""Smoothing, and adapters beside an analog base."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.test_analog_models import KINDS
from tests.puma.tiles import (
    IDEAL,
    QUIET,
    SMOOTH,
    TiedHead,
    dense,
    error,
    model_of,
    normal,
    one_dense,
    stack,
    varied,
)
from tests.reference import analog as reference
from tests.support import KERAS_3
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")

SLICED = puma.Crossbar(weight_bits=8, input_bits=6)


def outlying(count, seed=0):
    return normal(count, 128, seed=seed) * np.float32([60] * 2 + [1] * 126) + np.float32(
        [200] + [0] * 127
    )


def test_smoothing_by_the_formula(path):
    model, x, tile = one_dense(), outlying(64), varied(IDEAL, input_bits=6)
    chip, kernel = puma.convert(model, tile), np.float64(model.get_weights()[0])
    puma.calibrate(chip, x, smooth=0.7, batch_size=20, verbose=False)
    mean = x.mean(0, np.float64)
    s = abs(x - mean).max(0) ** 0.7 / abs(kernel).max(1) ** 0.3
    expected = reference.dense((x - mean) / s, s[:, None] * kernel, tile) + mean @ kernel
    assert error(chip(x), expected) < 1e-4
    assert_allclose(chip.layers[0].effective_kernel(), kernel, atol=1e-6)
    assert_array_equal(chip.get_weights()[0], model.get_weights()[0])


@pytest.mark.medium(but=["native-sliced"])
@pytest.mark.parametrize(
    "design",
    [SLICED, puma.AnalogTile(), varied(QUIET, range_per="example")],
    ids=["sliced", "tile", "fixed"],
)
def test_smoothing_rescues_outlying_channels_on_other_data(path, design):
    model, x, errors = one_dense(), outlying(64, 1), []
    chip = puma.convert(model, design)
    for smooth in (None, 0.5, None):
        puma.calibrate(chip, outlying(512), smooth=smooth, verbose=False)
        errors.append(puma.validate(chip, x, print_fn=None)["d"]["error"])
    assert errors[1] < errors[0] / 2 and errors[2] == pytest.approx(errors[0], rel=0.1)


@pytest.mark.medium(but=["transposed"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow(but=["grouped", "transposed", "separable"])
def test_on_ideal_cells_it_changes_no_layer_whatever_the_padding(kind):
    model, x = model_of(KINDS[kind][0](), KINDS[kind][1]), 1 + normal(8, *KINDS[kind][1])
    chip = puma.convert(model, varied(IDEAL, row_order="channels_first"))
    puma.calibrate(chip, x, smooth=0.5, verbose=False)
    gradients = []
    for it in (chip, model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(it(2 * x) ** 2)
        gradients.append([loss, *tape.gradient(loss, it.trainable_weights)])
    for found, expected in zip(*gradients):
        assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


def test_dead_channels_and_rows_of_zeros():
    kernel, x = normal(6, 4), normal(32, 6)
    kernel[0], x[:, 1], x[:, 2] = 0, 0, 5
    layer, later = (
        dense(kernel, varied(IDEAL, input_bits=8)),
        normal(32, 6, seed=1) + np.float32([0, 0, 5, 0, 0, 0]),
    )
    puma.calibrate(layer, x, smooth=0.5, verbose=False)
    assert error(layer(later), later @ kernel) < 0.02
    puma.calibrate(layer, 0 * x, smooth=1, verbose=False)
    assert error(layer(later), later @ kernel) < 0.05
    with pytest.raises(ValueError, match="`smooth`"):
        puma.calibrate(layer, x, smooth=2)


def test_a_tied_table_is_looked_up_as_it_was():
    table = layers.Embedding(9, 4)
    model, ids = (
        keras.Sequential([keras.Input([3], dtype="int32"), table, TiedHead(table)]),
        np.int32([[0, 4, 8]]),
    )
    chip = puma.convert(model, IDEAL)
    puma.calibrate(chip, ids, smooth=0.5, verbose=False)
    assert_array_equal(chip.layers[0](ids), table(ids))
    assert_allclose(chip(ids), model(ids), atol=1e-6)


ADAPTED = {
    "dense": (lambda: layers.Dense(5), (3, 4)),
    "conv": (lambda: layers.Conv2D(4, 2, padding="same"), (3, 3, 4)),
    "grouped": KINDS["grouped"],
    "einsum": (lambda: layers.EinsumDense("abc,cde->abde", (2, 3, 4)), (2, 4)),
    "by groups": KINDS["einsum"],
}


@pytest.mark.medium(but=["False-conv", "False-einsum"])
@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no LoRA.")
@pytest.mark.parametrize("kind", ADAPTED)
@pytest.mark.parametrize("is_before", [True, False])
def test_the_frozen_kernel_is_on_the_chip_and_the_adapter_digital(kind, is_before, tmp_path):
    model, x = model_of(ADAPTED[kind][0](), ADAPTED[kind][1]), normal(4, *ADAPTED[kind][1])
    base, plain = puma.convert(model, SMOOTH)(x), model(x)
    chip = None if is_before else puma.convert(model, SMOOTH)
    for it in filter(None, (model, chip)):
        it.layers[1].enable_lora(2)
        for index, factor in enumerate((it.layers[1].lora_kernel_a, it.layers[1].lora_kernel_b)):
            factor.assign(normal(*factor.shape, seed=index))
    chip = chip or puma.convert(model, SMOOTH)
    expected = base + model(x) - plain
    assert_allclose(chip(x), expected, atol=1e-4)
    with tf.GradientTape() as tape:
        outputs = chip(x, training=True)
    assert_allclose(outputs, expected, atol=1e-4)  # The cells are not written again.
    assert all(np.any(it) for it in tape.gradient(outputs, chip.trainable_weights))
    assert puma.summary(chip, print_fn=None).digital_weight_share > 0
    chip.save(tmp_path / "chip.keras")
    assert_array_equal(keras.models.load_model(tmp_path / "chip.keras")(x), chip(x))


@pytest.mark.medium
@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no LoRA.")
def test_an_adapter_wins_back_what_the_chip_loses():
    chip, x = stack(puma.Dense(4, crossbar=SMOOTH, lora_rank=4), shape=(8,)), normal(256, 8)
    kernel, cells = chip.layers[0].kernel.numpy(), chip.layers[0].conductances()
    chip.compile(keras.optimizers.Adam(0.01), "mse")
    losses = chip.fit(x, x @ kernel, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert_array_equal(chip.layers[0].conductances(), cells)
