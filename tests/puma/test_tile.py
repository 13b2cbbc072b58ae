"""The analog tile's product, its mappings and its wires."""

import json

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import IDEAL, QUIET, SMOOTH, YEAR, dense, error, normal, uniform, varied
from tests.reference import analog as reference
from tf_sparse_optim import puma
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.puma._hardware.chip import normals

FLAWLESS = puma.MeasuredDevice([1, 25], [0, 0], seed=0)
MAPPINGS = ("differential", "offset", "unit_column")


def test_a_product_by_hand(path):
    layer = dense([[0.5, -2], [-0.25, 1], [0.1, 0.5]], varied(QUIET, device=None, input_range=1))
    assert_allclose(layer(tf.constant([[1, -0.6, 0.3]])), [[0.669291, -2.519685]], atol=1e-6)


def test_the_noise_of_a_product_is_new_for_each_output(path, seeded):
    tile = varied(IDEAL, output_noise=0.04, weight_noise=0.0175)
    layer, x = dense(np.ones((16, 200)), tile), tf.ones([200, 16])
    first, second = layer(x).numpy() - 16, layer(x).numpy() - 16
    assert_allclose([first.mean(), first.std()], [0, 0.08062], atol=1e-3)
    for a, b in [(first, second), (first[24:], first[:-24]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


@pytest.mark.slow(but=["native-changes1-*"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"device": None}, 0.068), ({}, 0.133), ({"column_scales": False}, 0.148)],
)
def test_the_error_of_a_large_product(path, changes, expected):
    kernel, x = normal(512, 512), uniform(64, 512)
    layer = dense(kernel, puma.AnalogTile(input_range=1, **changes))
    assert error(layer(x), x @ kernel) == pytest.approx(expected, abs=0.005)


def test_the_ir_drop_of_a_full_array(path):
    layer = dense(np.ones((512, 1)), varied(IDEAL, ir_drop=1.75e-6))
    assert_allclose(512 - layer(tf.ones([1, 512])), 65.478, atol=2e-3)


@pytest.mark.parametrize("drop", [0, 3e-3])
def test_every_instruction_set(isa, drop):
    tile, kernel, x = varied(IDEAL, rows=20, ir_drop=drop), normal(58, 37), normal(53, 58)
    assert_allclose(dense(kernel, tile)(x), reference.dense(x, kernel, tile), atol=2e-5)


@pytest.mark.medium(but=["native-changes0-None-unit_column"])
@pytest.mark.slow(
    but=[
        "native-changes1-global-differential",
        "tensorflow-changes2-column-offset",
        "native-changes0-None-unit_column",
    ]
)
@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("compensation", ["global", "column", None])
@pytest.mark.parametrize(
    "changes",
    [
        {"ir_drop": 0.01, "input_range": 1.5},
        {"wires": puma.Wires(300, 700), "cols": 3, "ir_drop": 0.01},
        {"wires": puma.Wires(300, 700, exact=False), "cols": 4, "column_scales": False},
        {"input_bits": 4, "adc_bits": 5, "output_bound": 1.3},
    ],
)
def test_against_the_formulas(path, mapping, compensation, changes):
    """Three tiles of unequal length, a column of zeros, an example of zeros, and a year's drift."""
    kernel, x = normal(11, 7), normal(5, 11, seed=1)
    kernel[:, 2] = x[3] = 0
    device = puma.PCM(g_min=2, read_scale=0, seed=3)
    tile = varied(SMOOTH, rows=4, device=device, mapping=mapping, compensation=compensation)
    layer = dense(kernel, tile := varied(tile, **changes))
    then = layer.conductances()
    puma.set_time(layer, YEAR)
    expected = reference.dense(x, kernel, tile, then, layer.conductances())
    assert_allclose(layer(x), expected, atol=3e-5)
    linear = varied(tile, input_bits=None, adc_bits=None, output_bound=None, ir_drop=0)
    weights = reference.dense(np.eye(11), kernel, linear, then, layer.conductances())
    assert_allclose(layer.effective_kernel(), weights, atol=1e-5)


@pytest.mark.parametrize(
    ("mapping", "targets", "noise"),
    [
        ("differential", [[1, 1, 13], [25, 1, 1]], 0.0141),
        ("offset", [[1, 13, 19]], 0.0200),
        ("unit_column", [[1, 13, 19, 13]], 0.0283),
    ],
)
def test_mappings(mapping, targets, noise):
    tile = varied(SMOOTH, mapping=mapping, column_scales=False, device=FLAWLESS)
    layer = dense([[-1, 0, 0.5]], tile)
    assert_allclose(layer.conductances(target=True)[:, 0], targets, rtol=1e-6)
    assert_allclose(layer(tf.constant([[2.0]])), [[-2, 0, 1]], atol=1e-6)
    noisy = varied(tile, rows=4096, device=varied(FLAWLESS, sigma=[0.24, 0.24]))
    kernel = uniform(4096, 8)
    assert np.std(dense(kernel, noisy).effective_kernel() - kernel) == pytest.approx(
        noise, rel=0.02
    )


def test_gradients_are_those_of_the_cells_and_zero_where_clipped(path):
    tile = varied(QUIET, rows=3, input_range=1, input_bits=3, mapping="offset")
    layer, x, upstream = dense(normal(7, 4), tile), tf.constant(normal(5, 7)), normal(5, 4, seed=2)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(layer(x) * upstream)
    to_x, to_kernel = tape.gradient(loss, [x, layer.trainable_weights[0]])
    assert_allclose(
        to_x, upstream @ layer.effective_kernel().numpy().T * (abs(x.numpy()) <= 1), 1e-4
    )
    assert_allclose(to_kernel, reference.rounded(x.numpy(), 1, 3).T @ upstream, atol=1e-5)


@pytest.mark.medium(but=["native-None"])
@pytest.mark.parametrize("wires", [None, puma.Wires(1, 1)])
def test_what_is_not_finite_gives_nan(path, wires):
    kernel, x = normal(6, 3), normal(4, 6)
    kernel[0, 2], x[0, 0], x[1, 1] = np.nan, np.inf, np.nan
    layer = dense(kernel, varied(QUIET, input_range=1, wires=wires, compensation="column"))
    expected = np.ones((4, 3), bool)
    expected[2:, :2] = False
    assert_array_equal(np.isnan(layer(x)), expected)
    assert layer(x[:0]).shape == (0, 3)


def test_float64():
    kernel, x = np.float64(normal(9, 4)) / 3, np.float64(normal(3, 9)) / 3
    assert_allclose(dense(kernel, IDEAL, dtype="float64")(x), x @ kernel, rtol=1e-11)
    narrow, wide = (dense(kernel, SMOOTH, dtype=it)(x) for it in ("float32", "float64"))
    assert_allclose(narrow, wide, atol=1e-5)


def test_wires_by_hand():
    wires = puma.Wires(row=100, col=200)
    expected = [[94.3685268, 47.1173360, 24.1025257], [9.7119005, 76.7031900, 0.00413665]]
    assert_allclose(wires.effective([[100, 50, 25], [10, 80, 0]]), expected, atol=1e-7)
    assert_allclose(wires.effective([[100]]), [[97.0874]], atol=1e-4)


@pytest.mark.parametrize(("row", "col"), [(50, 900), (0, 400), (400, 0), (0, 0)])
def test_wires_against_all_nodes(row, col):
    g = 100 * np.abs(np.float64(normal(6, 9)))
    expected = reference.nodal(g, row or 1e-4, col or 1e-4)
    assert_allclose(puma.Wires(row, col).effective(g), expected, rtol=2e-5)
    assert_allclose(puma.Wires(row, col, False).effective(g), reference.first_order(g, row, col))


@pytest.mark.slow(but=["2.5-*"])
@pytest.mark.parametrize(
    ("ohms", "fast", "bare"), [(1, 0.003, 0.14), (2.5, 0.014, 0.36), (10, 0.09, 1.33)]
)
def test_the_error_of_fast_wires(ohms, fast, bare):
    g = 25 * np.abs(uniform(128, 128))
    exact = puma.Wires(ohms, ohms).effective(g).numpy()
    assert error(puma.Wires(ohms, ohms, False).effective(g), exact) == pytest.approx(fast, rel=0.15)
    assert error(g, exact) == pytest.approx(bare, rel=0.04)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: puma.AnalogTile(output_bound=None), "output_bound"),
        (lambda: puma.AnalogTile(output_bound=0), "output_bound"),
        (lambda: puma.AnalogTile(adc_bits=1), "adc_bits"),
        (lambda: puma.AnalogTile(output_noise=-1), "output_noise"),
        (lambda: puma.AnalogTile(mapping="pair"), "mapping"),
        (lambda: puma.AnalogTile(compensation=True), "compensation"),
        (lambda: puma.AnalogTile(device=puma.Device()), "device"),
        (lambda: puma.AnalogTile(wires=(1, 1)), "wires"),
        (lambda: puma.AnalogTile(training=True), "training"),
        (lambda: puma.AnalogTile.from_config({"device": {"kind": "flash"}}), "kind"),
        (lambda: puma.Crossbar(device=puma.Device(), compensation="global"), "compensation"),
        (lambda: puma.Wires(-1, 1), "row"),
        (lambda: puma.Wires(1, 1).effective([[-1.0]]), "conductances"),
        (lambda: puma.PCM(time=-1), "time"),
        (lambda: puma.PCM(g_min=25), "g_max"),
        (lambda: puma.PCM(t_read=100), "t_read"),
        (lambda: puma.ReRAM(time=3600), "time"),
        (lambda: puma.ReRAM("milo2021", time=86_400), "time"),
        (lambda: puma.ReRAM("other"), "fit"),
        (lambda: puma.MeasuredDevice([0, 30, 10], [1, 1, 1]), "conductance"),
        (lambda: puma.MeasuredDevice([0, 30], [1]), "sigma"),
        (lambda: puma.MeasuredDevice([0, 30], [1, 1], [0, np.nan]), "drift_mean"),
        (lambda: puma.HardwareAware(ramp_steps=-1), "ramp_steps"),
        (lambda: puma.ClipSigma(0), "k"),
        (lambda: puma.integer_matmul([[1]], [[1]], QUIET), "crossbar"),
        (lambda: dense([[1.0]], puma.Crossbar()).effective_kernel(), "effective_kernel"),
        (lambda: dense([[1.0]], QUIET).effective_kernel("bias"), "kernel"),
    ],
)
def test_an_impossible_setting_is_named(make, field):
    with pytest.raises((ValueError, TypeError), match=f"`{field}"):
        make()


@pytest.mark.parametrize("device", [None, FLAWLESS, puma.ReRAM(time=1), puma.PCM(g_max=9, seed=2)])
def test_configs(device):
    shared = {"device": device, "training": puma.HardwareAware(2, 3), "compensation": "column"}
    tile = puma.AnalogTile(wires=puma.Wires(1, 2), **shared)
    assert tile.get_config()["kind"] == "analog"
    for design in (tile, puma.Crossbar(**shared)):
        assert type(design).from_config(json.loads(json.dumps(design.get_config()))) == design
    assert {"compensation", "training"} < set(puma.Crossbar().get_config())


@pytest.mark.parametrize(
    "change", [{"weights": np.ones((1, 1, 4, 2))}, {"normals": []}, {"seed": []}]
)
def test_the_op_refuses_what_it_cannot_run(native, change):
    good = {"inputs": tf.ones([1, 1, 2, 3]), "weights": tf.ones([1, 1, 3, 2]), "normals": normals()}
    good |= dict.fromkeys(["seed", "short_tiles", "top", "threads"], 0)
    good |= dict.fromkeys(["ir_drop", "output_noise", "weight_noise", "bound"], 0.0)
    assert_array_equal(kernels().tso_analog_tile(**good), 3)
    with pytest.raises(tf.errors.InvalidArgumentError):
        kernels().tso_analog_tile(**{**good, **change})
