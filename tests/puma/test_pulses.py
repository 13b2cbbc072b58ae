"""Pulsed updates: of one matrix, and of a converted model."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import IDEAL, TiedHead, model_of, normal, uniform, varied
from tests.support import KERAS_3
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")

EXACT = dict.fromkeys(["step_spread", "asymmetry_spread", "bound_spread", "pulse_noise"], 0)
FLAWLESS, SOFT = puma.ConstantStep(**EXACT), puma.SoftBounds(**EXACT)


def after(device, shape, x, error, rate, **options):
    weights = puma.PulsedWeights(np.zeros(shape), device, seed=0, **options)
    weights.add_outer(x, error, rate)
    return weights.read().numpy()


@pytest.mark.medium(but=["native"])
def test_the_mean_and_the_deviation_of_one_update(path):
    """Cells on the diagonal share no line."""
    x, error = np.full((1, 1000), 0.5), np.full((1, 1000), 0.2)
    weights, changes = puma.PulsedWeights(np.zeros((1000, 1000)), FLAWLESS, seed=0), []
    for _ in range(4):
        before = weights.read().numpy()
        weights.add_outer(x, error, 0.01)
        changes.append(weights.read().numpy() - before)
    diagonals = np.diagonal(changes, 0, 1, 2)
    assert_allclose([diagonals.mean(), diagonals.std()], [-0.001, 0.000984], rtol=0.05)
    assert abs(np.corrcoef(diagonals[:2])[0, 1]) < 0.1
    assert np.std(changes[0].mean(1)) > 3e-4  # A row's cells share its draws.


@pytest.mark.slow(but=["native-30"])
@pytest.mark.parametrize("slots", [30, 100])
def test_soft_bounds_and_hard_ones(path, slots):
    x, error = np.tile([1, -1, 0], (600 // slots, 1)), np.tile([-1, 0], (600 // slots, 1))
    signs = np.outer([1, -1, 0], [1, 0])
    assert_allclose(after(SOFT, (3, 2), x, error, 1, slots=slots), 0.37946 * signs, atol=1e-5)
    narrow = varied(FLAWLESS, bound=0.5)
    assert_array_equal(after(narrow, (3, 2), x, error, 1, slots=slots), 0.5 * signs)
    assert not after(SOFT, (3, 2), 0 * x, error, 1).any()


def test_every_instruction_set_pulses_alike(isa, monkeypatch):
    operands = puma.SoftBounds(), (40, 33), normal(130, 40), normal(130, 33), 0.01
    found = after(*operands, rule=puma.TikiTaka(1))
    monkeypatch.setenv("TF_SPARSE_OPTIM_ISA", "baseline")
    assert found.any()
    assert_array_equal(found, after(*operands, rule=puma.TikiTaka(1)))


@pytest.mark.medium(but=["native"])
def test_each_spread(path):
    def pulse(sign=1, rate=1, **flaws):
        ones = np.ones((1, 100))
        return after(varied(FLAWLESS, **flaws), (100, 100), ones, -sign * ones, rate, slots=1)

    for flaw in ("step_spread", "pulse_noise", "asymmetry_spread"):
        up, down = pulse(**{flaw: 0.2}), pulse(-1, **{flaw: 0.2})
        assert_allclose([up.mean(), up.std()], [0.001, 0.0002], rtol=0.03)
        assert_allclose(
            up - down if flaw[0] == "a" else up + down, 0.002 * (flaw[0] == "a"), atol=1e-9
        )
    with pytest.warns(UserWarning, match="10000 weights.*beyond the device's `bound`"):
        high = puma.PulsedWeights(np.full((100, 100), 9), puma.SoftBounds()).read().numpy()
    assert_allclose([high.mean(), high.std()], [0.6, 0.18], rtol=0.03)


def test_tiki_taka_step_by_step(path):
    """Every line fires in every slot, so the rule can be followed by hand."""
    signs = np.sign(normal(60, 5) + 0.5)
    x, error, rule = signs[:, :3], signs[:, 3:], puma.TikiTaka(every=2)
    weights = puma.PulsedWeights(np.zeros((3, 2)), FLAWLESS, rule, slots=4)
    for part in np.split(np.arange(60), [7, 8]):
        weights.add_outer(x[part], error[part], 0.0173)
    w, fast, buffer = np.zeros((3, 3, 2))
    for count in range(1, 61):
        fast -= 0.004 * np.outer(x[count - 1], error[count - 1])
        if count % 2 == 0:
            row = (count // 2 - 1) % 3
            buffer[row] += 0.0173 * fast[row]
            w += 0.001 * np.sign(buffer) * (abs(buffer) >= 0.001)
            buffer[abs(buffer) >= 0.001] = 0
    assert w.any()
    assert_allclose(weights.read(), w, atol=1e-7)


@pytest.mark.parametrize(
    ("device", "version", "expected"),
    [
        ("ConstantStep", 0, 1.0),
        ("SoftBounds", 0, 0.33),
        ("SoftBounds", 1, 0.87),
        ("SoftBounds", 2, 0.8),
    ],
)
@pytest.mark.parametrize(
    ("way", "seeds"),
    [
        ("1", 1),
        pytest.param("1", 3, marks=pytest.mark.slow),
        pytest.param("0", 3, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_soft_bounds_spoil_sgd_and_tiki_taka_recovers(
    native, monkeypatch, device, version, expected, way, seeds
):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", way)

    def share(seed):
        target, x, z = 0.3 * uniform(8, 8, seed=seed), uniform(8000, 1, 8), normal(8000, 1, 8)
        rule = puma.TikiTaka(version, fast_lr=0.01) if version else None
        cells = getattr(puma, device)(bound_spread=0)
        weights = puma.PulsedWeights(np.zeros((8, 8)), cells, rule, seed=seed)

        def step(_, example):
            weights.add_outer(example[0], example[0] @ (weights.read() - target) + example[1], 0.01)
            return weights.read()

        history = tf.function(lambda: tf.scan(step, (x, z), weights.read()), autograph=False)()
        return np.sum(history.numpy()[4000:].mean(0) * target) / np.sum(target**2)

    assert np.mean([share(seed) for seed in range(seeds)]) == pytest.approx(expected, abs=0.07)


def test_weights_resume_and_refuse_nan(path, tmp_path):
    first, second = (
        puma.PulsedWeights(np.zeros((3, 2)), puma.SoftBounds(), puma.TikiTaka(1)) for _ in "12"
    )
    operands = normal(5, 3), normal(5, 2), 0.1
    first.add_outer(*operands)
    tf.train.Checkpoint(second).restore(tf.train.Checkpoint(first).save(str(tmp_path / "w")))
    for bad in [(np.nan * operands[0], *operands[1:]), (*operands[:2], -1)]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
            first.add_outer(*bad)
    with pytest.raises(ValueError, match="`error` must have shape"):
        first.add_outer(normal(5, 3), normal(4, 2), 0.1)
    first.add_outer(*operands), second.add_outer(*operands)
    assert_array_equal(first.read(), second.read())


KINDS = {
    "dense": (lambda: layers.Dense(3), (2, 4)),
    "grouped": (lambda: layers.Conv2D(4, 2, groups=2), (3, 3, 4)),
    "separable": (lambda: layers.SeparableConv1D(3, 2, depth_multiplier=2), (4, 2)),
    "transposed": (lambda: layers.Conv2DTranspose(3, 2, 2), (2, 2, 2)),
    "einsum": (lambda: layers.EinsumDense("abc,dcb->abd", (2, 3), bias_axes="d"), (2, 4)),
}


def one_step(model, optimizer, x, **options):
    before = model.get_weights()
    model.compile(optimizer, "mse", **options)
    model.train_on_batch(x, normal(len(x), *model.output_shape[1:], seed=5))
    return [new - old for new, old in zip(model.get_weights(), before)]


@pytest.mark.medium(but=["native-AnalogTile-dense"])
@pytest.mark.slow(but=["native-AnalogTile-dense", "tensorflow-Crossbar-transposed"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "design", [varied(IDEAL, row_order="channels_first"), puma.Crossbar(adc_bits=None)], ids=type
)
def test_fine_pulses_amount_to_sgd(path, kind, design):
    model, x = model_of(KINDS[kind][0](), KINDS[kind][1]), normal(3, *KINDS[kind][1])
    device = varied(FLAWLESS, step=2**-18, bound=2)  # float32 adds it exactly.
    pulsed = puma.PulsedTraining(0.01, device, seed=0, slots=4000)
    found = one_step(puma.convert(model, design), pulsed, x)
    for change, wanted in zip(found, one_step(model, keras.optimizers.SGD(0.01), x)):
        assert_allclose(
            change, wanted, atol=0.12 * np.abs(wanted).max() if change.ndim > 1 else 1e-6
        )
        if change.ndim > 1:
            assert_allclose(change * 2**18, np.rint(change * 2**18), atol=0.05)
            assert np.abs(change - wanted).max() > 1e-6


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_resumes(tmp_path, jit_compile):
    model, x = model_of(layers.Dense(2), (3,)), normal(8, 3)
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    chip = puma.convert(model, IDEAL)
    optimizer = puma.PulsedTraining(rate, puma.SoftBounds(bound=2), puma.TikiTaka(1))
    assert one_step(chip, optimizer, x, jit_compile=jit_compile)[0].any()
    chip.save(file := str(tmp_path / ("chip.keras" if KERAS_3 else "chip.h5")))
    loaded = keras.models.load_model(file)
    loaded.jit_compile = jit_compile
    for it in (chip, loaded):
        it.train_on_batch(x, normal(8, 2))
    assert_array_equal(chip.get_weights()[0], loaded.get_weights()[0])


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: layers.Dense(2, kernel_regularizer="l2"), "kernel regularizer"),
        (lambda: layers.Dense(2, kernel_constraint=puma.ClipSigma()), "constraint"),
        (lambda: layers.SimpleRNN(2), "recurrent cell"),
        (None, "needs a converted model"),
    ],
)
def test_what_cannot_be_pulsed_is_refused(layer, cause):
    model = model_of(layer() if layer else layers.Dense(2), (2, 3))
    chip = puma.convert(model, IDEAL) if layer else model
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=cause):
        one_step(chip, puma.PulsedTraining(0.1, varied(FLAWLESS, bound=2)), normal(4, 2, 3))
    assert_array_equal(chip.get_weights()[0], model.get_weights()[0])


def test_a_computed_kernel_is_refused_and_hinders_no_other_model():
    table, ids = layers.Embedding(9, 7), keras.Input([3], dtype="int32")
    tied = puma.convert(keras.Model(ids, TiedHead(table)(table(ids))), IDEAL)
    with pytest.raises(ValueError, match="whose kernel is computed"):
        one_step(tied, puma.PulsedTraining(0.1, FLAWLESS), np.array([[0, 8, 2]]))
    other = puma.convert(model_of(layers.Dense(2), (3,)), IDEAL)
    pulsed = puma.PulsedTraining(0.1, varied(FLAWLESS, bound=2))
    assert one_step(other, pulsed, normal(8, 3))[0].any()


def test_a_custom_loop_with_a_shared_layer():
    layer = puma.Dense(1, use_bias=False, kernel_initializer="zeros", crossbar=IDEAL)
    optimizer, x = puma.PulsedTraining(1.0, FLAWLESS), tf.ones([3, 1])
    for apply in (False, True):  # The first gradient is dropped.
        with tf.GradientTape() as tape:
            loss = layer(x) + layer(x)
        pairs = [*zip(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)]
        if apply:
            optimizer.apply_gradients(pairs)
    assert_allclose(layer.get_weights()[0], [[-6 * 0.031]], rtol=1e-5)
    with pytest.raises(ValueError, match="did not get the inputs and errors"):
        optimizer.apply_gradients(pairs)
