"""Measured devices, their drift and its compensation, on both kinds of hardware."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import SMOOTH, YEAR, dense, error, normal, uniform, varied
from tests.reference import crossbar as reference
from tf_sparse_optim import puma
from tf_sparse_optim.puma._hardware.chip import normals

ONE_EXPONENT = puma.MeasuredDevice([0, 25], [0, 0], drift_mean=[0.049, 0.049], seed=0)


def cells(device, target, **changes):
    """What 40,000 cells with one target hold."""
    kernel = np.full((201, 200), (target - device.g_min) / (device.g_max - device.g_min))
    kernel[0] = 1
    layer = dense(kernel, varied(SMOOTH, device=varied(device, seed=1, **changes)))
    return np.float64(layer.conductances()[0, 1:]).ravel()


def test_the_constants_of_pcm():
    programmed = cells(puma.PCM(read_scale=0), 2.5)
    assert_allclose([programmed.mean(), programmed.std()], [2.5, 0.448249], rtol=0.01)
    drifted = cells(puma.PCM(read_scale=0), 2.5, time=3600)
    kept = programmed > 0
    exponents = -np.log(drifted[kept] / programmed[kept]) / np.log(3620 / 20)
    assert_allclose([exponents.mean(), exponents.std()], [0.060090, 0.022882], rtol=0.02)
    assert abs(np.corrcoef(exponents, programmed[kept])[0, 1]) < 0.02
    only_read = puma.PCM(program_scale=0, drift_scale=0)
    first, later = (cells(only_read, 2.5, time=time) / 2.5 - 1 for time in (0, 3600))
    spreads = np.sqrt(np.log((np.array([20, 3620]) + 250e-9) / 500e-9))
    assert_allclose([first.std(), later.std()] / spreads, 0.039308, rtol=0.01)
    assert abs(np.corrcoef(first, later)[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("device", "target", "sigma"),
    [
        (puma.ReRAM(), 20, 2.0229),
        (puma.ReRAM(time=1), 20, 2.0229),
        (puma.ReRAM(time=86_400), 20, 3.9090),
        (puma.ReRAM(time=172_800), 20, 3.9291),
        (puma.ReRAM("milo2021"), 100, 3.8716),
        (puma.MeasuredDevice([0, 10, 30], [0.2, 1, 0.6]), 15, 0.9),
        (puma.MeasuredDevice([0, 10, 30], [0.2, 1, 0.6]), 30, 0.6),
    ],
    ids=str,
)
def test_programming_noise(device, target, sigma):
    z = cells(puma.MeasuredDevice([0, 100], [1, 1]), 50) - 50  # One seed, so the same draws.
    assert_allclose([z.mean(), z.std()], [0, 1], atol=0.01)
    assert_allclose(cells(device, target), target + sigma * z, atol=5e-4)


def test_the_drift_of_a_table():
    device = puma.MeasuredDevice([0, 20], [0, 0], [0.1, 0.06], [0.01, 0.03], t0=5, time=995)
    exponents = -np.log(cells(device, 5) / 5) / np.log(200)
    assert_allclose([exponents.mean(), exponents.std()], [0.09, 0.015], rtol=0.01)


@pytest.mark.slow(but=["native-1"])
@pytest.mark.parametrize("seeds", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_errors_from_a_second_to_a_year(path, seeds):
    found = np.zeros((seeds, 4, 4))
    for seed in range(seeds):
        kernel, x = uniform(512, 512, seed=seed), uniform(256, 512, seed=9)
        tile = varied(SMOOTH, column_scales=False, device=puma.PCM(seed=seed))
        layers = [dense(kernel, varied(tile, compensation=it)) for it in (None, "global", "column")]
        for index, time in enumerate([0, 3600, 86_400, YEAR]):
            for layer in layers:
                puma.set_time(layer, time)
            raw, whole, by_column = (layer(x).numpy() for layer in layers)
            errors = [error(y, x @ kernel) for y in (raw, whole, by_column)]
            found[seed, :, index] = *errors, np.linalg.norm(whole) / np.linalg.norm(raw)
    raw, whole, by_column, factor = found.mean(0)
    assert_allclose(raw, [0.080, 0.240, 0.346, 0.507], atol=0.003)
    assert_allclose(whole, [0.080, 0.094, 0.110, 0.149], atol=0.003)
    assert_allclose(factor, [1.000, 1.289, 1.503, 1.998], atol=0.003)
    assert_allclose(by_column, whole, atol=0.001)


def test_the_error_without_read_noise():
    kernel, x = uniform(512, 512), uniform(256, 512, seed=9)
    layer = dense(kernel, varied(SMOOTH, column_scales=False, device=puma.PCM(read_scale=0)))
    assert error(layer(x), x @ kernel) == pytest.approx(0.063, abs=0.003)


@pytest.mark.medium(but=["native-global-1-AnalogTile"])
@pytest.mark.slow(but=["native-global-1-AnalogTile", "tensorflow-column-1-Crossbar"])
@pytest.mark.parametrize("design", [SMOOTH, puma.Crossbar(adc_bits=None, rows=8)], ids=type)
@pytest.mark.parametrize(("compensation", "left"), [(None, 0.49695), ("global", 1), ("column", 1)])
def test_one_exponent_is_undone(path, design, compensation, left):
    kernel, x = normal(20, 5), normal(3, 20)
    kernel[:, 0] = 0
    layer = dense(kernel, varied(design, device=ONE_EXPONENT, compensation=compensation))
    puma.set_time(layer, YEAR)
    assert_allclose(layer(x), left * x @ kernel, atol=1e-3)


@pytest.mark.parametrize(
    "changes", [{"adc_bits": 3}, {"dac_bits": 2, "adc_step": 3, "fill_from": "top"}], ids=str
)
def test_flawless_measured_cells_are_ideal_ones(changes):
    crossbar = puma.Crossbar(rows=5, weight_bits=6, input_bits=5, **changes)
    x, w = np.int32(15 * uniform(4, 13)), np.int32(31 * uniform(13, 6))
    flawless = varied(
        crossbar, device=puma.MeasuredDevice([3, 21], [0, 0]), cancel_off_current=True
    )
    assert_array_equal(puma.integer_matmul(x, w, flawless), puma.integer_matmul(x, w, crossbar))


def test_a_sliced_cell_has_its_share_of_the_noise():
    """Level 2 of 3 is 30 microsiemens, and the idle array's sums are clipped at 0."""
    device = puma.MeasuredDevice([10, 30, 40], [0, 0.5, 3], seed=1)
    crossbar = puma.Crossbar(weight_bits=3, adc_bits=None, device=device, cancel_off_current=True)
    totals = puma.integer_matmul([[10_000]], np.full((1, 20_000), 2), crossbar).numpy() / 10_000
    assert_allclose([totals.mean(), totals.std()], [2, 0.05], rtol=0.02)


def test_the_sliced_factor_comes_after_the_adc():
    device = varied(ONE_EXPONENT, time=YEAR)
    crossbar = puma.Crossbar(weight_bits=3, device=device, compensation="global")
    total = puma.integer_matmul([[1024]], [[3]], crossbar)  # The ADC reads 1.49 as 1.
    assert int(total[0, 0]) == round(1024 / 0.49695)


def test_a_seed_is_a_chip_in_every_release():
    device = puma.MeasuredDevice([10, 20], [1, 1], seed=7)
    layer = dense([[1.0, -1.0]], varied(SMOOTH, device=device))
    keys = reference._mix(reference._mix(reference._mix(7)) ^ reference._mix(np.arange(4)))
    expected = [20, 10, 10, 20] + normals()[keys >> 16] / 4096
    assert_allclose(layer.conductances().numpy().ravel(), expected)


def test_set_time_says_why_it_cannot():
    with pytest.raises(ValueError, match="`age`"):
        puma.set_time(dense([[1.0]], puma.Crossbar(device=puma.Device(0.1))), 1)
    with pytest.raises(ValueError, match="no kernel on a PCM"):
        puma.set_time(dense([[1.0]], puma.Crossbar()), 1)
    layers = [dense([[1.0]], varied(SMOOTH, device=it)) for it in (puma.PCM(), puma.ReRAM())]
    with pytest.raises(ValueError, match="`seconds`"):
        puma.set_time(layers[0], -1)
    with pytest.raises(ValueError, match="`time` must be one at which"):
        puma.set_time(tf.keras.Sequential(layers), 5)
    assert layers[0].crossbar.device.time == 0
