"""With default settings, a researcher draws the right conclusions."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from examples import fashion_mnist_data
from tests.puma.tiles import (
    IDEAL,
    QUIET,
    SMOOTH,
    chips_in,
    dense,
    error,
    model_of,
    normal,
    one_dense,
    stack,
    varied,
)
from tests.reference import crossbar as reference
from tests.support import run_python
from tf_sparse_optim import puma
from tf_sparse_optim.puma._hardware import loops
from tf_sparse_optim.puma._layers import seeds

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")

X = np.random.default_rng(0).random((256, 128), np.float32)
NOISY = puma.Crossbar(weight_bits=5, input_bits=6, adc_bits=None, device=puma.Device(0.05, seed=1))
BOTH = pytest.mark.parametrize("design", [NOISY, SMOOTH], ids=["sliced", "tile"])


@pytest.mark.parametrize("design", [puma.Crossbar(input_bits=6), QUIET], ids=type)
def test_no_token_moves_an_earlier_one(path, design):
    chip = puma.convert(model_of(layers.Conv1D(3, 2, padding="causal"), (5, 4)), design)
    first = normal(2, 5, 4)
    second = np.concatenate([first[:, :4], 30 * first[:, 4:]], 1)
    assert_array_equal(chip(first)[:, :4], chip(second)[:, :4])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda **it: layers.Conv2D(20, 3, **it), {"strides": 2, "padding": "same"}),
        (lambda **it: layers.Conv2D(20, (2, 3), **it), {"dilation_rate": 2}),
        (lambda **it: layers.Conv2D(300, 1, **it), {}),
        (lambda **it: layers.Conv2D(3, 1, **it), {"strides": 2}),
        (lambda **it: layers.Conv2D(4, 2, **it), {"groups": 2}),
        (lambda **it: layers.DepthwiseConv2D(3, **it), {"strides": 2, "padding": "same"}),
    ],
)
def test_each_patch_has_its_own_range_as_in_the_loops(path, make, options):
    design = puma.Crossbar(rows=8, weight_bits=4, input_bits=4, adc_bits=3)
    model, x = model_of(make(use_bias=False, **options), (5, 60, 18)), normal(2, 5, 60, 18) ** 3
    oracle = (
        reference.depthwise if "Depthwise" in type(model.layers[1]).__name__ else reference.conv
    )
    chip, expected = (
        puma.convert(model, design),
        oracle(x, model.get_weights()[0], design, **options),
    )
    assert_allclose(chip(x), expected, rtol=1e-6)
    x[0, 0, 0, 0] = np.inf
    found = np.isnan(chip(x))
    assert found[0, 0, 0].all() and not found[1].any() and not found[0, -1, -1].any()


@pytest.mark.medium(but=["native-ReRAM-offset"])
@pytest.mark.parametrize("mapping", ["offset", "unit_column"])
@pytest.mark.parametrize("device", [puma.PCM(), puma.ReRAM("milo2021")], ids=type)
def test_an_offset_has_a_range_that_fits(path, mapping, device):
    chip = puma.convert(one_dense(), puma.AnalogTile(mapping=mapping, device=device))
    row = puma.validate(chip, X, print_fn=None)["d"]
    puma.calibrate(chip, X, verbose=False)
    assert row["clipped"] == 0
    assert row["error"] < 2 * puma.validate(chip, X, print_fn=None)["d"]["error"]


@pytest.mark.medium(but=["native"])
def test_calibrate_fits_the_adc_of_a_tile_as_well_as_a_hand(path):
    model, x, tile = (
        one_dense(32),
        X[:, :32] ** 4,
        puma.AnalogTile(adc_bits=4, device=puma.PCM(seed=0)),
    )
    chip = puma.convert(model, tile)
    puma.calibrate(chip, x, verbose=False)
    by_hand = [varied(tile, input_range=1, output_bound=it) for it in (1.5, 2, 3, 4, 10)]
    errors = [error(puma.convert(model, it)(x), model(x)) for it in by_hand]
    assert error(chip(x), model(x)) < min(1.05 * min(errors), 0.2) and errors[-1] > 0.35


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "design",
    [puma.Crossbar(weight_bits=4, input_bits=4, adc_bits=3), varied(QUIET, adc_bits=4)],
    ids=type,
)
@pytest.mark.slow(but=["native-*-False"])
def test_a_trace_follows_calibrate_or_raises(path, design, jit_compile):
    chip = puma.convert(one_dense(), design)
    inner = tf.function(lambda x: chip(x), jit_compile=jit_compile)
    before, concrete = inner(X), inner.get_concrete_function(X)
    unheard = tf.function(lambda x: inner(x))  # It finds `inner` traced, and never meets the layer.
    unheard(X)
    puma.calibrate(chip, X, verbose=False)
    assert error(inner(X), chip(X)) < 0.01 < error(before, chip(X))
    for old in (concrete, unheard):
        with pytest.raises(RuntimeError, match="chip of `d` has changed"):
            old(tf.constant(X))


@pytest.mark.medium(but=["native-sliced"])
@BOTH
def test_each_training_step_writes_the_cells_anew(path, design):
    layer, x = dense(normal(40, 40), design), tf.eye(40)
    own, kernel, step = (
        layer(x),
        layer.get_weights()[0],
        tf.function(lambda: layer(x, training=True)),
    )
    clean = dense(kernel, varied(design, device=None))(x)
    errors = np.reshape(
        [it - clean for it in (own, step(), step(), layer(x, training=True))], (4, -1)
    )
    assert_allclose(errors.std(1), errors[0].std(), rtol=0.15)
    assert np.abs(np.corrcoef(errors) - np.eye(4)).max() < 0.25
    assert_array_equal(layer(x), own)
    layer.trainable = False  # Nothing is written.
    assert_array_equal(layer(x, training=True), own)


@pytest.mark.parametrize(
    "flaw", [{"stuck_on": 0.1, "stuck_off": 0.1}, {"cell_spread": 0.1}], ids=str
)
@pytest.mark.parametrize("kind", ["plain", "measured", "tile"])
def test_stuck_cells_and_a_fixed_spread_outlast_a_write(path, flaw, kind):
    table = puma.MeasuredDevice([0, 25], [0.025, 0.025], seed=1, **flaw)
    device = puma.Device(1e-3, seed=1, **flaw) if kind == "plain" else table
    layer = dense(
        kernel := normal(20, 20),
        varied(SMOOTH if kind == "tile" else varied(NOISY, weight_bits=13), device=device),
    )
    own, written = layer(tf.eye(20)), layer(tf.eye(20), training=True)
    assert 0 < error(written, own) < 0.03 and error(own, kernel) > 0.2


@pytest.mark.slow
def test_fine_tuning_does_not_cure_the_noise_of_writes():
    model = one_dense(32, 8)
    x = normal(512, 32)
    y, design = (
        model(x),
        varied(NOISY, weight_bits=9, input_bits=8, device=puma.Device(0.03, seed=1)),
    )
    chip = puma.convert(model, design)
    chip.compile(keras.optimizers.SGD(0.3), "mse")
    chip.fit(x, y, epochs=10, verbose=0)
    others = [
        puma.convert(chip, varied(design, device=puma.Device(0.03, seed=it))) for it in range(2, 8)
    ]
    assert error(chip(x), y) > 0.7 * np.mean([error(it(x), y) for it in others])


@pytest.mark.medium(but=["native"])
def test_the_off_current_fills_the_adc(path):
    model, found = one_dense(), {}
    for low, cancel in ((0, False), (174, False), (174, True)):
        design = puma.Crossbar(
            device=puma.MeasuredDevice([low, 175], [0, 0]), cancel_off_current=cancel
        )
        found[low, cancel] = error(puma.convert(model, design)(X[:8]), model(X[:8]))
    assert found[0, False] == found[174, True] < 1e-3 and found[174, False] > 0.9


@pytest.mark.parametrize("changes", [{}, {"mapping": "offset"}, {"column_scales": False}], ids=str)
def test_a_pruned_column_is_0(path, changes):
    kernel = normal(128, 3) / 100 * [1, 0, 1]
    outputs = dense(kernel, puma.AnalogTile(**changes))(X).numpy()
    assert not outputs[:, 1].any() and outputs[:, 0].any()


@pytest.mark.parametrize(("mean", "median"), [(0, 1), (-0.01, (1 + 86_400 / 20) ** 0.01)])
def test_drift_goes_either_way(mean, median):
    device = puma.MeasuredDevice([0, 25], [0, 0], [mean] * 2, [0.02] * 2, time=86_400)
    cells = dense(np.ones((100, 100)), varied(SMOOTH, device=device)).conductances()[0]
    assert np.median(cells) == pytest.approx(25 * median, rel=0.01)


@pytest.mark.medium(but=["native"])
def test_the_default_ir_drop_follows_the_device(path):
    def lost(g_max, **changes):
        tile = varied(IDEAL, device=puma.MeasuredDevice([0, g_max], [0, 0]), **changes)
        return 16 - float(dense(np.ones((16, 1)), tile)(tf.ones([1, 16]))[0, 0])

    default = {"ir_drop": puma.AnalogTile().ir_drop}
    assert lost(25, **default) == lost(25, ir_drop=1.75e-6)
    assert lost(2500, **default) == pytest.approx(100 * lost(25, **default), rel=0.03)
    assert lost(25, ir_drop=1.0) < 16  # Wires take no more than there is.


def test_siemens_are_refused():
    for make in (lambda: puma.PCM(g_max=25e-6), lambda: puma.MeasuredDevice([0, 1e-3], [0, 1e-6])):
        with pytest.raises(ValueError, match="is in microsiemens"):
            make()


class Towers(keras.Model):
    def __init__(self, make):
        super().__init__()
        self.parts = [make(), make()]

    def call(self, x):
        return [part(x) for part in self.parts]


def side_by_side(make):
    inputs = keras.Input([128])
    return keras.Model(inputs, [make()(inputs), make()(inputs)])


@pytest.mark.medium(but=["side_by_side-sliced"])
@BOTH
@pytest.mark.parametrize("build", [Towers, side_by_side])
def test_layers_built_by_hand_have_flaws_of_their_own(design, build):
    def outputs():
        model = build(lambda: puma.Dense(8, kernel_initializer="ones", crossbar=design))
        return np.array(model.predict(X[:4], verbose=0))

    first = outputs()
    assert not np.allclose(first[0], first[1])
    assert_array_equal(outputs(), first)


def test_a_stack_has_them_as_soon_as_it_is_built():
    first, again = (chips_in(stack(*(puma.Dense(2, crossbar=NOISY) for _ in "abc"))) for _ in "12")
    assert first == again and len(set(first)) == 3 and NOISY in first


def test_workers_simulate_one_chip(monkeypatch):
    monkeypatch.setattr(seeds, "on_mirrored_workers", lambda: True)
    design = puma.AnalogTile()
    by_hand = [stack(*(puma.Dense(2, crossbar=design) for _ in "ab")) for _ in "12"]
    for first, second in (by_hand, [puma.convert(it, design) for it in by_hand]):
        assert chips_in(first) == chips_in(second) and len(set(chips_in(first))) == 2


def compiled(model):
    model.compile("sgd", "mse")
    return model


def test_each_chip_of_a_sweep_has_its_own_read_noise(path, seeded):
    model, design = compiled(one_dense(8, 4)), varied(NOISY, device=puma.Device(read_noise=0.05))
    rows = puma.sweep(model, X[:16, :8], model(X[:16, :8]), design, chips=3, verbose=False)
    assert len({row["loss"] for row in rows}) == 3


def test_a_sweep_keeps_overrides_and_digital_layers():
    model = stack(*(layers.Dense(8, name=it) for it in "abc"))
    coarse, y = puma.Crossbar(weight_bits=2), model(X)
    chip = compiled(puma.convert(model, overrides={"a": coarse}, exclude=["c"]))
    (row,) = puma.sweep(chip, X, y, puma.Crossbar(), chips=1, verbose=False)
    assert row["loss"] == pytest.approx(chip.evaluate(X, y, verbose=0)) and row["loss"] > 0.01
    assert row["energy_nj"] == puma.summary(chip, print_fn=None).total["energy_nj"]
    by_hand = compiled(stack(puma.Dense(8, crossbar=coarse), puma.Dense(8)))
    with pytest.raises(ValueError, match="several designs"):
        puma.sweep(by_hand, X, y, puma.Crossbar())


def test_an_excluded_layer_is_digital_again(tmp_path):
    model = stack(layers.Dense(4, name="d"), layers.LSTM(2, name="r"), shape=(3, 2))
    x, aware = normal(2, 3, 2), varied(NOISY, training=puma.HardwareAware())
    digital = puma.convert(puma.convert(model, aware), exclude=["d", "r"])
    assert [type(it) for it in digital.layers] == [layers.Dense, layers.LSTM]
    assert len(digital.weights) == len(model.weights) and not chips_in(digital)
    digital.save(tmp_path / "digital.keras")
    assert_allclose(keras.models.load_model(tmp_path / "digital.keras")(x), model(x), atol=1e-6)
    by_hand = stack(puma.Dense(4, crossbar=NOISY, name="d"))
    assert_allclose(
        puma.convert(by_hand, exclude=["d"])(X), X @ by_hand.get_weights()[0], atol=1e-5
    )


def test_a_sequential_keeps_its_own_train_step():
    class Own(keras.Sequential):
        def train_step(self, data):
            return {"own": tf.constant(1.0)}

    chip = compiled(puma.convert(Own([keras.Input([128]), layers.Dense(2)])))
    assert chip.fit(X, X[:, :2], verbose=0).history["own"] == [1] and chips_in(chip)


def test_validate_shows_a_head_that_a_small_error_has_ruined():
    model = stack(layers.Dense(50, use_bias=False, name="head"), shape=(4, 32))
    model.set_weights([1 + normal(32, 50) / 200])
    x, lines = 1 + normal(16, 4, 32) / 10, []
    chip = puma.convert(model, SMOOTH)
    report = puma.validate(chip, x, batch_size=5, print_fn=lines.append)
    same = np.mean(np.argmax(chip(x), -1) == np.argmax(model(x), -1))
    assert report.outputs == {
        "output": pytest.approx({"error": error(chip(x), model(x)), "agreement": same}, 1e-3)
    }
    assert report["head"]["error"] < 0.03 and same < 0.5 and "Same largest" in lines[0]


@pytest.mark.medium(but=["measured"])
@pytest.mark.parametrize(
    "design",
    [
        varied(SMOOTH, rows=4, mapping="unit_column", column_scales=False),
        varied(SMOOTH, rows=4, cols=3, wires=puma.Wires(50, 50, exact=False)),
        varied(NOISY, rows=4, device=puma.PCM(time=99, seed=1), compensation="global"),
        varied(NOISY, device=puma.Device(0.05, seed=1, cell_spread=0.1)),
    ],
    ids=["tile", "wires", "measured", "plain"],
)
def test_programming_in_blocks_gives_the_same_chip(design, monkeypatch):
    model, x = model_of(layers.Conv1D(20, 2, groups=2), (3, 10)), normal(2, 3, 10)
    whole = puma.convert(model, design)(x)
    monkeypatch.setattr(loops, "_BLOCK_CELLS", 200)
    assert_allclose(puma.convert(model, design)(x), whole, atol=1e-4)


PEAK = """
import tensorflow as tf, tf_sparse_optim as tso
def megabytes(key):
    return next(int(it.split()[1]) for it in open("/proc/self/status") if key in it) / 1024
small, large = (tso.puma.Dense(n, crossbar=tso.puma.AnalogTile()) for n in (600, 3072))
small(tf.ones([1, 600])), large.build((None, 2048))
open("/proc/self/clear_refs", "w").write("5")
before = megabytes("VmRSS")
large(tf.ones([4, 2048]))
print((megabytes("VmHWM") - before) / 24)
"""


@pytest.mark.slow
def test_programming_takes_at_most_six_times_the_kernel(path):
    assert float(run_python("-c", PEAK).stdout.split()[-1]) <= 6


def test_designs_of_earlier_formats_mean_what_they_did():
    table = {
        "kind": "measured",
        "conductance": [1e-6, 3e-5],
        "sigma": [0, 1e-6],
        "drift_std": [1, 1],
    }
    old = puma.Crossbar.from_config({"rows": 64, "device": table})
    assert (old.range_per, old.fill_from, old.cancel_off_current) == ("example", "bottom", True)
    assert (
        old.device.only_decays
        and old.device.repeats_errors
        and old.device.g_max == pytest.approx(30)
    )
    # What format 2 pickled for `PCM(g_max=9.0)`, but for the other fields.
    saved = b"ctf_sparse_optim.puma._crossbar.devices\nPCM\n)\x81}Vg_max\nF9.0\nsb."
    assert pickle.loads(saved) == puma.PCM(g_max=9, repeats_errors=True)
    assert pickle.loads(pickle.dumps(NOISY)) == NOISY


@pytest.mark.parametrize("design", [puma.Crossbar(), puma.Crossbar(input_bits=4, fill_from="top")])
def test_a_depthwise_layer_that_cannot_clip_is_as_the_loops(isa, design):
    model = model_of(layers.DepthwiseConv2D(3, 2, use_bias=False), (5, 7, 37))
    x = normal(2, 5, 7, 37) ** 3
    x[1, :3, :3] = 0
    expected = reference.depthwise(x, model.get_weights()[0], design, strides=2)
    x[0, 0, 0, 5], expected[0, 0, 0] = np.inf, np.nan
    assert_allclose(puma.convert(model, design)(x), expected, rtol=2e-7)


@pytest.mark.slow
@pytest.mark.skipif(not fashion_mnist_data.DEBIAN_DIR.is_dir(), reason="It needs Fashion-MNIST.")
def test_the_default_tiki_taka_keeps_what_convolutions_learn(native):
    images, labels = fashion_mnist_data.load()[1]
    x = np.float32(images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)) / 255)

    def accuracies(rule):
        keras.utils.set_random_seed(0)
        body = layers.Conv2D(8, 3, activation="relu"), layers.Conv2D(16, 3, 2, activation="relu")
        model = stack(*body, layers.Flatten(), layers.Dense(10), shape=x.shape[1:])
        chip = puma.convert(model, puma.AnalogTile(device=None))
        loss = keras.losses.SparseCategoricalCrossentropy(True)
        chip.compile(puma.PulsedTraining(0.1, puma.SoftBounds(), rule, 0), loss, metrics=["acc"])
        return chip.fit(x, labels, 64, 5, verbose=0).history["acc"]

    ours = accuracies(puma.TikiTaka())
    assert ours[-1] > max(0.7, max(ours) - 0.02, max(accuracies(None)) + 0.05)
