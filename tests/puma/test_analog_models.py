"""Analog tiles in whole models: every kind of layer, the tools, saving, XLA and staleness."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import IDEAL, QUIET, SMOOTH, YEAR, dense, model_of, normal, uniform, varied
from tests.support import KERAS_3
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")

AWARE = puma.HardwareAware(ramp_steps=2)
WIRED = varied(SMOOTH, rows=4, cols=2, wires=puma.Wires(200, 300))
SLICED = puma.Crossbar(weight_bits=5, input_bits=6, device=puma.PCM(seed=1), compensation="global")


class SelfAttention(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.attention = layers.MultiHeadAttention(2, 2)

    def call(self, x):
        return self.attention(x, x)


KINDS = {
    "grouped": (lambda: layers.Conv2D(4, 2, groups=2, padding="same"), (3, 3, 4)),
    "volume": (lambda: layers.Conv3D(2, 2), (2, 3, 3, 2)),
    "separable": (lambda: layers.SeparableConv1D(3, 2, depth_multiplier=2), (4, 2)),
    "transposed": (lambda: layers.Conv2DTranspose(3, 2, 2), (2, 2, 2)),
    "einsum": (lambda: layers.EinsumDense("abc,dcb->abd", (2, 3)), (2, 4)),
    "attention": (SelfAttention, (3, 4)),
    "lstm": (lambda: layers.LSTM(2), (3, 2)),
    "gru": (lambda: layers.GRU(2, reset_after=False), (3, 2)),
}


def on_chip(model):
    return [it for it in model._flatten_layers() if hasattr(it, "effective_kernel")]


@pytest.mark.slow(but=["native-*channels_first*-grouped", "tensorflow-*unit_column*-lstm"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "changes",
    [{"row_order": "channels_first"}, {"mapping": "unit_column", "range_per": "vector"}],
    ids=str,
)
def test_a_layer_is_the_stock_one_with_its_effective_kernel(path, kind, changes):
    model, x = model_of(KINDS[kind][0](), KINDS[kind][1]), normal(2, *KINDS[kind][1])
    chip = puma.convert(model, varied(SMOOTH, rows=3, **changes))
    assert np.abs(chip(x) - model(x)).max() > 1e-3
    weights = {id(w): w.numpy() for w in chip.weights}
    for layer in on_chip(chip):
        for name in layer.crossbars:  # A GRU's two recurrent kernels each change their own part.
            variable = layer._variable_of(name)
            weights[id(variable)] += layer.effective_kernel(name).numpy() - variable.numpy()
    model.set_weights(list(weights.values()))
    assert_allclose(chip(x), model(x), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "attention"])
@pytest.mark.parametrize("design", [QUIET, varied(SLICED, training=AWARE)], ids=type)
def test_other_kinds_train(kind, design):
    model, x = model_of(KINDS[kind][0](), KINDS[kind][1]), normal(8, *KINDS[kind][1])
    chip = puma.convert(model, design)
    chip.compile(keras.optimizers.SGD(0.2), "mse")
    losses = chip.fit(x, 0 * model(x) + 0.5, batch_size=2, epochs=6, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow(but=["sliced"])
@pytest.mark.parametrize(
    ("design", "jit_compile"),
    [(WIRED, False), (WIRED, True), (SLICED, False)],
    ids=["", "xla", "sliced"],
)
def test_a_trace_follows_new_weights_and_times(design, jit_compile):
    layer, x = dense(normal(6, 3), design), normal(2, 6)
    traced = tf.function(lambda: layer(x), jit_compile=jit_compile)
    seen = [traced().numpy()]
    for kernel, time in [(normal(6, 3, seed=1), 0), (None, YEAR), (None, 0)]:
        puma.set_time(layer, time) if kernel is None else layer.set_weights([kernel])
        seen.append(traced().numpy())
        assert_allclose(seen[-1], dense(layer.get_weights()[0], layer.crossbar)(x), atol=1e-5)
    assert not np.allclose(seen[1], seen[2])
    assert_array_equal(seen[1], seen[3])


def test_a_chip_is_programmed_once(monkeypatch):
    solved, usual = tf.Variable(0), puma.Wires.effective
    monkeypatch.setattr(puma.Wires, "effective", lambda *it: (solved.assign_add(1), usual(*it))[1])
    layer, x = dense(normal(3, 2), varied(WIRED, compensation=None)), normal(2, 3)
    for call in (layer, layer, tf.function(layer)):
        call(x)
    assert solved.numpy() == 1
    layer.kernel.assign(normal(3, 2, seed=1))
    layer(x), layer(x)
    assert solved.numpy() == 2


def trained(design):
    conv, hidden = layers.Conv1D(3, 2), layers.Dense(2, kernel_constraint=puma.ClipSigma(2))
    chip = puma.convert(keras.Sequential([keras.Input([3, 2]), conv, hidden]), design)
    chip(normal(4, 3, 2), training=True)
    puma.set_time(chip, 3600)
    return chip, 3 * normal(4, 3, 2)


@pytest.mark.medium(but=["h5-Crossbar"])
@pytest.mark.slow(but=["keras-AnalogTile", "h5-Crossbar"])
@pytest.mark.parametrize("design", [varied(WIRED, training=AWARE), SLICED], ids=type)
@pytest.mark.parametrize("way", ["keras", "h5", "export", "pickle" if KERAS_3 else "tf"])
def test_it_is_saved_as_the_same_chip(design, way, tmp_path):
    chip, x = trained(varied(design, device=puma.PCM()))
    expected, file = chip(x), str(tmp_path / f"chip.{way}")
    if way == "export":
        chip.export(file)
        held = tf.saved_model.load(file)
        assert_allclose(held.serve(x), expected, atol=1e-5)
        assert b"TsoAnalog" not in (tmp_path / "chip.export/saved_model.pb").read_bytes()
        return
    if way != "pickle":
        chip.save(file)
    loaded = pickle.loads(pickle.dumps(chip)) if way == "pickle" else keras.models.load_model(file)
    assert_array_equal(loaded(x), expected)
    for it in (chip, loaded):
        puma.set_time(it, YEAR)
    assert_array_equal(loaded(x), chip(x))
    for it in (chip, loaded):
        it(x, training=True)
    assert_array_equal(loaded.get_weights()[-1], chip.get_weights()[-1])  # The count of steps.


@pytest.mark.parametrize(
    "design", [puma.AnalogTile(), puma.Crossbar(device=puma.Device(0.01))], ids=type
)
@pytest.mark.parametrize("way", ["xla", "mirrored", "mixed_bfloat16"])
@pytest.mark.slow
def test_aware_training_with_other_features(design, way, strategy):
    keras.mixed_precision.set_global_policy(way if "mixed" in way else "float32")
    with (strategy if way == "mirrored" else tf.distribute.get_strategy()).scope():
        chip = puma.convert(model_of(layers.Dense(2), (3,)), varied(design, training=AWARE))
        chip.compile(keras.optimizers.SGD(0.3), "mse", jit_compile=way == "xla")
    x = normal(32, 3)
    losses = chip.fit(x, x[:, :2], epochs=12, verbose=0).history["loss"]
    assert max(losses[-1], chip.evaluate(x, x[:, :2], verbose=0)) < losses[0] / 10
    assert chip.get_weights()[-1] == 12


@pytest.mark.parametrize("mapping", ["offset", "unit_column"])
def test_calibrate_sets_the_bound_of_an_offset(mapping):
    model, x = model_of(layers.Dense(4, name="d"), (200,)), np.abs(uniform(64, 200))
    tile = varied(QUIET, mapping=mapping, device=None, adc_bits=12)
    chip = puma.convert(model, tile)
    before = puma.validate(chip, x, print_fn=None)["d"]
    puma.calibrate(chip, x, verbose=False)
    after, fitted = puma.validate(chip, x, print_fn=None)["d"], chip.get_layer("d").crossbar
    assert before["clipped"] == after["clipped"] == 0
    assert after["error"] < 0.02 < before["error"] < 0.05
    assert 50 < fitted.output_bound < 75 and fitted.input_range == pytest.approx(1, abs=0.01)
    moved = puma.convert(chip, varied(tile, device=puma.PCM())).get_layer("d").crossbar
    assert (moved.output_bound, moved.input_range) == (fitted.output_bound, fitted.input_range)
    for other in (varied(tile, rows=50), varied(tile, device=puma.ReRAM("milo2021"))):
        with pytest.raises(ValueError, match="`d` was calibrated for another design"):
            puma.convert(chip, other)(x)


@pytest.mark.slow
def test_the_tools_on_a_sliced_chip_of_measured_cells():
    model, x = model_of(layers.Dense(4, name="d"), (100,)), np.abs(uniform(16, 100))
    chip = puma.convert(model, varied(SLICED, adc_bits=4))
    before = puma.validate(chip, x, print_fn=None)["d"]
    puma.calibrate(chip, x, verbose=False)
    after = puma.validate(chip, x, print_fn=None)["d"]
    assert after["clipped"] < before["clipped"] and after["error"] < before["error"]


@pytest.mark.medium
def test_sweep_is_convert_and_evaluate():
    model, x = model_of(layers.Dense(2), (6,)), normal(8, 6)
    model.compile("sgd", "mse", metrics=["mae"])
    y, designs = model(x).numpy(), {"pcm": SMOOTH, "ideal": IDEAL}
    rows = puma.sweep(model, x, y, designs, times=[1, YEAR], chips=2, verbose=False)
    plain = {"plain": puma.Crossbar(device=puma.Device(0.05, seed=4))}
    rows += puma.sweep(model, x, y, plain, chips=2, verbose=False)
    assert len(rows) == 10 and len({row["mae"] for row in rows}) == 7
    for row in rows:
        design = {**designs, **plain}[row["design"]]
        if design.device:
            time = {"time": row["time"]} if design is SMOOTH else {}
            design = varied(design, device=varied(design.device, seed=row["seed"], **time))
        wanted = np.abs(puma.convert(model, design)(x) - y).mean()
        assert row["mae"] == pytest.approx(wanted, abs=1e-6)
    for change, cause in [
        ({"times": [-1]}, "`times`"),
        ({"chips": 0}, "`chips`"),
        ({"times": [1]}, "`age`"),
    ]:
        with pytest.raises(ValueError, match=cause):
            puma.sweep(model, x, y, plain, **change)
    with pytest.raises(ValueError, match="must be compiled"):
        puma.sweep(puma.convert(model), x, y, plain)


@pytest.mark.slow
def test_the_plot_shows_mean_and_spread():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    model, x = model_of(layers.Dense(2), (6,)), normal(8, 6)
    model.compile("sgd", "mse")
    rows = puma.sweep(model, x, model(x), SMOOTH, times=[1, YEAR], chips=3, calibration=x)
    losses = np.reshape([row["loss"] for row in rows], (3, 2))
    axes = rows.plot(axes=figure.subplots())
    assert_allclose(axes.lines[0].get_ydata(), losses.mean(0))
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose(band.max(), (losses.mean(0) + losses.std(0)).max())
    del rows[::2]
    assert_allclose(
        rows.plot("loss", figure.subplots()).lines[0].get_ydata()[0], losses[:, 1].mean()
    )
