"""A lab's readings, program-and-verify, arrays that are read back, and the native path of all."""

import math

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.test_records import WAYS, carry
from tests.puma.tiles import (
    SMOOTH,
    YEAR,
    dense,
    error,
    model_of,
    normal,
    one_dense,
    stack,
    uniform,
    varied,
)
from tests.reference import crossbar as reference
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

SLICED = puma.Crossbar(
    rows=5,
    cols=4,
    weight_bits=5,
    input_bits=6,
    device=puma.PCM(time=99, seed=1),
    compensation="global",
)
DEVICES = {
    "pcm": puma.PCM(time=YEAR, seed=1, stuck_on=0.05),
    "wan": puma.ReRAM(time=86_400, seed=2, verify=puma.Verify(0.05)),
    "milo": puma.ReRAM("milo2021", seed=3),
    "narrow": puma.MeasuredDevice([170, 175], [0.2, 0.3], [0.001] * 2, time=60, seed=4),
}
CHANGES = [
    {"adc_bits": 4, "compensation": "column"},
    {"adc_bits": None, "compensation": "global", "dac_bits": 2},
    {"adc_bits": 9, "adc_step": 3, "cancel_off_current": True, "compensation": None},
    {"adc_bits": None, "cancel_off_current": True, "cell_bits": 3, "compensation": None},
]


@pytest.mark.parametrize("changes", range(len(CHANGES)))
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow(but=["pcm-0", "wan-1", "milo-3", "narrow-2"])
def test_both_paths_agree_with_each_other_and_with_the_loops(native, monkeypatch, device, changes):
    design = varied(
        SLICED,
        device=DEVICES[device],
        cols=128,
        weight_range=15,
        input_range=31,
        **CHANGES[changes],
    )
    x, w = np.int32(31 * uniform(20, 13)), np.int32(15 * uniform(13, 19))
    layer = dense(w, design, name="d")
    held = puma.arrays(layer)
    planes = [
        f"slice_{k}/{side}"
        for k in range(len(layer.conductances()) // 2)
        for side in ("positive", "negative")
    ]
    gains = np.array([[held[f"d/tile_{tile}/{it}/gain"] for tile in range(3)] for it in planes])
    expected = reference.on_conductances(x, layer.conductances(), gains, design)
    found = puma.integer_matmul(x, w, design).numpy()
    assert np.mean(abs(found - expected) < 1) > 0.97  # A sum may lie within 2**-14 of a tie.
    assert_allclose(layer(np.float32(x)), found, atol=1e-2)
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    assert_array_equal(puma.integer_matmul(x, w, design), found)


@pytest.mark.parametrize(
    "make", [lambda: layers.DepthwiseConv2D(3), lambda: layers.Conv2D(6, 2, groups=2)]
)
def test_groups_on_every_instruction_set(isa, monkeypatch, make):
    model, x = model_of(make(), (4, 4, 18)), normal(2, 4, 4, 18)
    design = varied(SLICED, device=DEVICES["milo"], cancel_off_current=True)
    found = puma.convert(model, design)(x)
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    assert_array_equal(puma.convert(model, design)(x), found)


def readings(count=30_000, is_continuous=False):
    random = np.random.default_rng(0)
    target = (
        random.uniform(10, 40, count) if is_continuous else random.choice([10.0, 25, 40], count)
    )
    time = random.choice([0, 100, 10_000, 1e6], count)
    then = target + 0.02 * target + (0.2 + target / 50) * random.standard_normal(count)
    exponent = 0.06 - target / 500 + 0.01 * random.standard_normal(count)
    return target, then * (1 + time / 20) ** -exponent, time


@pytest.mark.parametrize("is_continuous", [False, True])
def test_fit_finds_spread_error_and_drift_either_way(is_continuous):
    device = puma.MeasuredDevice.fit(*readings(200_000, is_continuous), seed=3, stuck_on=0.1)
    g = np.array(device.conductance)
    assert_allclose(g[[0, -1]], [10, 40], atol=0.01)
    assert_allclose(device.sigma, 0.2 + g / 50, rtol=0.08)
    assert_allclose(device.mean_error, 0.02 * g, atol=0.07)
    assert_allclose(device.drift_mean, 0.06 - g / 500, atol=0.0025)
    assert_allclose(device.drift_std, 0.01, rtol=0.1)
    assert device.drift_mean[-1] < 0 and (device.seed, device.stuck_on) == (3, 0.1)
    assert puma.MeasuredDevice.from_config(device.get_config()) == device


def test_a_fitted_device_gives_its_readings_back_even_where_they_are_cut_off():
    original = puma.MeasuredDevice([0, 20], [0.5, 1], mean_error=[0.1, -1], seed=0)
    layer = dense(np.ones((150, 150)), varied(SMOOTH, device=original))
    fitted = puma.MeasuredDevice.fit(
        *(layer.conductances(it).numpy().ravel() for it in (True, False))
    )
    assert_allclose(
        [fitted.sigma, fitted.mean_error], [original.sigma, original.mean_error], atol=0.03
    )


def test_fit_takes_columns_as_users_have_them():
    pandas = pytest.importorskip("pandas")
    target, measured = [5, 5, 5, 9, 9, None, 9], ["4.5", " 5.5\r", "", 9, 10, 1, pandas.NA]
    frame = pandas.DataFrame({"target": target, "measured": measured}, index=range(7, 0, -1))
    with pytest.warns(UserWarning, match="Dropped 3 of 7"):
        device = puma.MeasuredDevice.fit(frame.target.astype("Float64"), frame.measured)
    assert device == puma.MeasuredDevice.fit([5, 5, 9, 9], [4.5, 5.5, 9, 10])


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: puma.MeasuredDevice.fit([5, 5, 5], [4, 5, 6]), "target"),
        (lambda: puma.MeasuredDevice.fit([5, 9], [4, 9]), "target"),
        (lambda: puma.MeasuredDevice.fit([5, 5, 9, 9], [4, 5, 9]), "measured"),
        (lambda: puma.MeasuredDevice.fit([5, 5, 9, 9], [4, 5, 9, "n/a?"]), "measured"),
        (lambda: puma.MeasuredDevice.fit([5, 5, 9, 9], [4e-6, 5e-6, 9e-6, 8e-6]), "measured"),
        (lambda: puma.MeasuredDevice.fit([5, 5, 9, 9], [4, 5, 9, 8], [1, 1, 1, 1]), "time"),
        (lambda: puma.MeasuredDevice.fit([5, 5, 9, 9], [4, 5, 9, 8], [1, -1, 1, 2]), "time"),
        (lambda: puma.Verify(0), "tolerance"),
        (lambda: puma.Verify(0.1, 0), "attempts"),
        (lambda: puma.PCM(verify=0.1), "verify"),
        (lambda: puma.ReRAM(stuck_off=2), "stuck_off"),
    ],
)
def test_an_impossible_setting_is_named(make, field):
    with pytest.raises((ValueError, TypeError), match=f"`{field}`"):
        make()


@pytest.mark.parametrize("device", DEVICES)
def test_every_device_has_stuck_cells_that_do_not_drift(device):
    stuck = varied(DEVICES[device], stuck_off=0.1, stuck_on=0.2)
    kernel = np.vstack([np.ones((1, 150)), np.full((150, 150), 0.5)])
    cells = dense(kernel, varied(SMOOTH, device=stuck)).conductances()[0, 1:].numpy()
    assert_allclose(
        [np.mean(cells == it) for it in (stuck.g_min, stuck.g_max)], [0.1, 0.2], atol=0.01
    )


@pytest.mark.parametrize("kind", ["tile", "measured", "plain"])
def test_verify_writes_again_until_a_cell_is_within_its_tolerance(kind):
    verify = puma.Verify(0.02, attempts=4)
    device = puma.MeasuredDevice([25, 50], [1, 1], seed=0, verify=verify)
    device = puma.Device(0.04, seed=0, verify=verify) if kind == "plain" else device
    design = SMOOTH if kind == "tile" else puma.Crossbar(weight_bits=3, weight_range=3)
    layer = dense(np.full((128, 128), 2.0), varied(design, device=device), name="d")
    misses = np.abs(layer.conductances() - layer.conductances(target=True)) / 25 > 0.02001
    chances = np.array([1, 0.5 if kind == "plain" else 1]) * math.erfc(0.5 / math.sqrt(2))
    assert_allclose(misses.mean((1, 2)), chances**4, atol=0.008)
    writes = puma.summary(stack(layer), print_fn=None)["d"]["writes"]
    assert writes == pytest.approx(np.mean((1 - chances**4) / (1 - chances)), rel=0.02)
    once = dense(np.full((128, 128), 2.0), varied(design, device=varied(device, verify=None)))
    if kind != "tile":
        layer, once = (
            dense(it.get_weights()[0], varied(it.crossbar, adc_bits=None)) for it in (layer, once)
        )
    assert error(layer(tf.eye(128)), np.full((128, 128), 2)) < error(
        once(tf.eye(128)), np.full((128, 128), 2)
    )


DESIGNS = {
    "tile": varied(SMOOTH, rows=5, cols=4, device=puma.PCM(time=YEAR, seed=1)),
    "wired": varied(SMOOTH, rows=5, cols=4, mapping="unit_column", wires=puma.Wires(9, 9, False)),
    "measured": SLICED,
    "plain": varied(SLICED, device=puma.Device(0.1, seed=1), compensation=None),
    "ideal": varied(SLICED, device=None, compensation=None),
}


def network():
    return stack(layers.DepthwiseConv1D(2, name="taps"), layers.Dense(6, name="d"), shape=(3, 7))


@pytest.mark.medium(but=["native-ideal"])
@pytest.mark.parametrize("name", DESIGNS)
@pytest.mark.slow(but=["native-*", "tensorflow-measured"])
def test_arrays_make_another_chip_this_one_until_its_weights_change(path, name, tmp_path):
    design, model, x = DESIGNS[name], network(), normal(4, 3, 7)
    chip = puma.convert(model, design)
    other = puma.convert(
        model, varied(design, device=design.device and varied(design.device, seed=9))
    )
    own, held = other.predict(x, verbose=0), puma.arrays(chip)
    np.savez(tmp_path / "arrays.npz", **held)
    assert len(set(held["index"]["array"])) == puma.summary(chip, print_fn=None).total["arrays"]
    puma.load_arrays(other, np.load(tmp_path / "arrays.npz"))
    assert_allclose(other.predict(x, verbose=0), chip(x), atol=1e-5)
    assert_array_equal(
        puma.arrays(other)["d/tile_0/slice_0/positive"], held["d/tile_0/slice_0/positive"]
    )
    other.set_weights([2 * it for it in other.get_weights()])
    assert_allclose(other.predict(x, verbose=0), 4 * own, atol=1e-4)


@pytest.mark.parametrize("name", ["tile", "measured", "ideal"])
def test_the_index_and_the_scales_give_the_kernels(name):
    model = network()
    design = varied(DESIGNS[name], **({} if name == "tile" else {"weight_bits": 16}))
    held = puma.arrays(puma.convert(model, design), target=True)
    kernels = {"taps": np.zeros((7, 2, 1)), "d": np.zeros((1, 7, 6))}
    for key, layer, _, _, _, group, row, column, rows, columns, top, left in held["index"]:
        block = (held[key] * held[f"{key}/scale"])[top : top + rows, left : left + columns]
        kernels[layer][group, row : row + rows, column : column + columns] += block
    assert_allclose(kernels["taps"].transpose(1, 0, 2), model.get_weights()[0], atol=1e-4)
    assert_allclose(kernels["d"][0], model.get_weights()[2], atol=1e-4)


@pytest.mark.parametrize("way", [*WAYS, "whole", "export"])
@pytest.mark.slow(but=["whole", "weights.h5"])
def test_arrays_that_were_read_back_are_saved(way, tmp_path):
    model, x = one_dense(7, 3), normal(4, 7)
    chip, other = (puma.convert(model, DESIGNS["tile"]) for _ in "12")
    held = puma.arrays(chip)
    puma.load_arrays(
        chip, {key: it / 2 if key.endswith("tive") else it for key, it in held.items()}
    )
    assert_allclose(chip(x), other(x) / 2, atol=1e-6)
    if way == "whole":
        chip.save(tmp_path / "chip.keras")
        other = keras.models.load_model(tmp_path / "chip.keras")
    elif way == "export":
        chip.export(str(tmp_path))
        other = (loaded := tf.saved_model.load(str(tmp_path))) and loaded.serve
    else:
        carry(chip, other, way, tmp_path)
    assert_allclose(other(x), chip(x), atol=1e-6)


def test_arrays_of_another_model_are_refused_and_nothing_is_loaded():
    chip, x = puma.convert(network(), DESIGNS["tile"]), normal(4, 3, 7)
    before, held, key = chip(x), puma.arrays(chip, target=True), "d/tile_1/slice_0/negative"
    for bad, message in [
        (puma.arrays(puma.convert(network(), DESIGNS["tile"])), "other weights"),
        (puma.arrays(puma.convert(network(), SLICED)), "no such array"),
        ({name: it for name, it in held.items() if name != key}, "has no"),
        ({**held, key: held[key][1:]}, "must have shape"),
        ({**held, key: held[key] * np.nan}, "finite"),
        (
            {name: it / 1e6 if name.endswith("tive") else it for name, it in held.items()},
            "microsiemens",
        ),
        (
            {name: it * 1e3 if name.endswith("tive") else it for name, it in held.items()},
            "nanosiemens",
        ),
    ]:
        with pytest.raises(ValueError, match=f"`arrays.*{message}"):
            puma.load_arrays(chip, bad)
    assert_array_equal(chip(x), before)


@pytest.mark.parametrize("drift", [0, 0.05])
def test_fit_does_not_count_stuck_cells_as_spread(drift):
    rng = np.random.default_rng(0)
    target, time = np.repeat([2.0, 10, 20, 30], 2000), np.tile([1, 100, 1e4, 1e5], 2000)
    measured = rng.normal(target, 0.5) * (1 + time / 20) ** -drift
    lot = rng.random(target.shape)
    measured = np.where(lot < 0.01, 2, np.where(lot > 0.98, 30, measured))
    time = time if drift else None
    device = puma.MeasuredDevice.fit(target, measured, time, stuck_off=0.01, stuck_on=0.02)
    assert_allclose(device.sigma, 0.5, rtol=0.15)
    assert_allclose(device.mean_error, 0, atol=0.1)
    assert puma.MeasuredDevice.fit(target, measured, time).sigma[1] > 2


@pytest.mark.parametrize("start", [1e5, 1.7e9, np.datetime64("2024-01-01", "ns")])
def test_fit_refuses_the_time_on_a_clock(start):
    target, time = np.repeat([10.0, 20], 4), np.tile([1, 100, 10_000, 100_000], 2)
    clock = start + (time if isinstance(start, float) else time.astype("timedelta64[s]"))
    with pytest.raises(ValueError, match="`time` must count the seconds since"):
        puma.MeasuredDevice.fit(target, target * (1 + time / 20) ** -0.05, clock)
