"""Each kind of layer that `convert` reaches, against the loops and against the stock layer."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import TiedHead
from tests.reference import crossbar as reference
from tests.support import KERAS_3
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")

FINE = puma.Crossbar(adc_bits=None, weight_bits=24, input_bits=24)
CLIPPING = puma.Crossbar(rows=5, weight_bits=4, input_bits=4, adc_bits=2, range_per="example")
DESIGNS = {
    "clipping": CLIPPING,
    "noisy": dataclasses.replace(CLIPPING, device=puma.Device(0.2, stuck_on=0.1, seed=1)),
    "reordered": dataclasses.replace(CLIPPING, row_order="channels_first", fill_from="top"),
    "per vector": dataclasses.replace(CLIPPING, range_per="vector", dac_bits=2),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model_of(layer, shape, **call):
    inputs = keras.Input(shape)
    model = keras.Model(inputs, layer(inputs, **call))
    model.set_weights([normal(*w.shape, seed=1) / 2 for w in model.get_weights()])
    return model


def simply(oracle, **options):
    def expected(x, weights, layer):
        return oracle(x, weights[0], layer.crossbar, **options).astype(np.float32) + weights[1]

    return expected


def sliding(name, oracle, shape, *sizes, **options):
    known = {key: value for key, value in options.items() if key != "depth_multiplier"}
    return lambda: getattr(layers, name)(*sizes, **options), shape, simply(oracle, **known)


def separable(x, weights, layer):
    first, second = layer.crossbars.values()
    between = reference.depthwise(x, weights[0], first, padding="same").astype(np.float32)
    return reference.conv(between, weights[1], second).astype(np.float32) + weights[2]


def to_heads(x, kernel, crossbar):
    return reference.dense(x, kernel.reshape(7, 6), crossbar).reshape(2, 3, 2, 3)


def from_heads(x, kernel, crossbar):
    return reference.dense(x.reshape(2, 3, 8), kernel.reshape(8, 5), crossbar)


def by_head(x, kernel, crossbar):
    return reference.grouped(x, kernel, crossbar).reshape(2, 3, 2, 4).swapaxes(1, 2)


def einsum(equation, sizes, bias_axes):
    return lambda: layers.EinsumDense(equation, sizes, bias_axes=bias_axes)


@keras.utils.register_keras_serializable("tests")
def clamp(x):
    """Exact in NumPy and in TensorFlow, which `tanh` is not."""
    return (tf.clip_by_value if tf.is_tensor(x) else np.clip)(x, -1, 1)


def recurrent(name, **options):
    gates = {} if name == "SimpleRNN" else {"recurrent_activation": clamp}

    def expected(x, weights, layer):
        return reference.recurrent(name, x, weights, layer.cell.crossbars, clamp, clamp, **options)

    cls = getattr(layers, name)
    return lambda: cls(6, clamp, return_sequences=True, **gates, **options), (3, 7), expected


def both_ways(x, weights, layer):
    def one_way(x, weights, rnn):
        return reference.recurrent("SimpleRNN", x, weights, rnn.cell.crossbars, clamp, clamp)[:, -1]

    forward = one_way(x, weights[:3], layer.forward_layer)
    return np.hstack([forward, one_way(x[:, ::-1], weights[3:], layer.backward_layer)])


def each_frame(x, weights, layer):
    return simply(reference.conv)(x.reshape(4, 5, 3), weights, layer.layer).reshape(2, 2, 3, 2)


def conv_lstm(x, weights, layer):
    first, second = layer.cell.crossbars.values()
    h = c = np.zeros((2, 2, 3), np.float32)
    for step in x.swapaxes(0, 1):
        given = reference.conv(step, weights[0], first, strides=2).astype(np.float32)
        held = reference.conv(h, weights[1], second, padding="same").astype(np.float32)
        i, f, g, o = np.split(clamp(given + held + weights[2]), 4, -1)
        c = f * c + i * g
        h = o * clamp(c)
    return h


conv, depthwise, transposed = reference.conv, reference.depthwise, reference.transposed
# How to make the layer, the shape of an example, and the oracle.
KINDS = {
    "to heads": (einsum("abc,cde->abde", (None, 2, 3), "de"), (3, 7), simply(to_heads)),
    "from heads": (einsum("abcd,cde->abe", (None, 5), "e"), (3, 2, 4), simply(from_heads)),
    "by head": (einsum("abhc,hcd->ahbd", (2, 3, 4), "d"), (3, 2, 6), simply(by_head)),
    "elided": (einsum("...c,cd->...d", 4, "d"), (2, 2, 6), simply(reference.dense)),
    "1D": sliding("Conv1D", conv, (7, 4), 4, 3, padding="causal", dilation_rate=2),
    "1D grouped": sliding("Conv1D", conv, (8, 4), 4, 2, strides=3, groups=2),
    "2D": sliding("Conv2D", conv, (4, 5, 3), 3, (2, 3), strides=2, padding="same"),
    "3D": sliding("Conv3D", conv, (3, 4, 5, 2), 3, 2, strides=(1, 2, 3), padding="same"),
    "depthwise 1D": sliding("DepthwiseConv1D", depthwise, (8, 3), 6, depth_multiplier=2),
    "depthwise": sliding("DepthwiseConv2D", depthwise, (5, 4, 19), 3, strides=2, padding="same"),
    "separable 1D": (lambda: layers.SeparableConv1D(3, 4, padding="same"), (5, 6), separable),
    "separable": (lambda: layers.SeparableConv2D(3, 3, padding="same"), (3, 4, 6), separable),
    "transposed 1D": sliding("Conv1DTranspose", transposed, (4, 5), 2, 3, strides=2),
    "transposed": sliding("Conv2DTranspose", transposed, (2, 3, 4), 2, (3, 2), strides=(2, 1)),
    "transposed 3D": sliding("Conv3DTranspose", transposed, (2, 1, 2, 5), 2, 2, strides=2),
    "SimpleRNN": recurrent("SimpleRNN"),
    "LSTM": recurrent("LSTM"),
    "GRU": recurrent("GRU"),
    "GRU reset before": recurrent("GRU", reset_after=False),
    "ConvLSTM": (
        lambda: layers.ConvLSTM1D(3, 3, 2, activation=clamp, recurrent_activation=clamp),
        (2, 5, 4),
        conv_lstm,
    ),
    "Bidirectional": (lambda: layers.Bidirectional(layers.SimpleRNN(6, clamp)), (3, 7), both_ways),
    "TimeDistributed": (lambda: layers.TimeDistributed(layers.Conv1D(2, 3)), (2, 5, 3), each_frame),
}


def assert_equals_the_loops(kind, design):
    make, shape, oracle = KINDS[kind]
    model, x = model_of(make(), shape), normal(2, *shape)
    chip = puma.convert(model, design)
    assert_array_equal(chip(x), oracle(x, model.get_weights(), chip.layers[-1]))
    return chip, model, x


@pytest.mark.slow(
    but=[
        "native-?D",
        "native-depthwise",
        "native-transposed",
        "native-LSTM",
        "native-by head",
        "tensorflow-separable",
    ]
)
@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_loops_with_a_clipping_adc(path, kind):
    chip, model, x = assert_equals_the_loops(kind, CLIPPING)
    if path == "native":
        unclipped = puma.convert(model, dataclasses.replace(CLIPPING, adc_bits=None))
        assert not np.array_equal(chip(x), unclipped(x))


@pytest.mark.slow(but=["native-2D-noisy", "tensorflow-GRU-reordered"])
@pytest.mark.parametrize("design", list(DESIGNS)[1:])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_the_loops_on_other_designs(path, kind, design):
    assert_equals_the_loops(kind, DESIGNS[design])


@pytest.mark.medium(but=["avx2-design1"])
@pytest.mark.slow(but=["*-design1"])
@pytest.mark.parametrize(
    "design",
    [
        puma.Crossbar(),
        puma.Crossbar(rows=4, adc_bits=3, adc_step=3, dac_bits=3),
        puma.Crossbar(7, 7, 24, 24, 16, 12, adc_bits=20),
        puma.Crossbar(cell_bits=4, adc_bits=None, device=puma.Device(0.1, seed=1), fill_from="top"),
    ],
)
def test_the_native_depthwise_kernel(isa, design):
    assert_equals_the_loops("depthwise", design)


def test_both_paths_agree_on_images_that_take_several_tasks(native, monkeypatch):
    depthwise = layers.DepthwiseConv2D((3, 2), dilation_rate=(2, 1), padding="same")
    model = model_of(keras.Sequential([depthwise, layers.Conv2D(3, 1)]), (90, 50, 35))
    chip, x = puma.convert(model, CLIPPING), normal(2, 90, 50, 35)
    expected = chip(x)
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    assert_array_equal(chip(x), expected)


def test_depthwise_read_noise_is_that_of_any_column(native):
    """With two columns a group it takes the general kernel, whose noise test_device.py checks."""
    device = puma.Device(read_noise=0.05)
    design = puma.Crossbar(weight_bits=5, input_bits=4, adc_bits=None, device=device)

    def outputs(multiplier):
        layer = layers.DepthwiseConv1D(9, depth_multiplier=multiplier, depthwise_initializer="ones")
        chip = puma.convert(keras.Sequential([keras.Input([1008, 40]), layer]), design)
        return chip(np.ones((1, 1008, 40))).numpy()[0].astype(float)

    own, general = outputs(1), outputs(2)
    assert own.std() == pytest.approx(general.std(), rel=0.03)
    assert own.mean() == pytest.approx(general.mean(), abs=0.03 * general.std())
    for other in (np.roll(own, 1, 0), np.roll(own, 1, 1), np.roll(own, 16, 1)):
        assert abs(np.corrcoef(own.ravel(), other.ravel())[0, 1]) < 0.03


def outputs_and_gradients(model, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = model(x, training=True)
        loss = tf.reduce_sum(outputs * normal(*outputs.shape))
    return [outputs, *map(tf.convert_to_tensor, tape.gradient(loss, [x, *model.trainable_weights]))]


# In Keras 2 the gradient of a grouped convolution needs XLA, which takes seconds.
@pytest.mark.slow(but=["2D", "separable", "transposed", "GRU"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "1D grouped"])
def test_a_fine_chip_has_the_stock_outputs_and_gradients(kind):
    make, shape, _ = KINDS[kind]
    model, x = model_of(make(), shape), normal(2, *shape)
    chip = puma.convert(model, FINE)
    for ours, stock in zip(*(outputs_and_gradients(it, x) for it in (chip, model)), strict=True):
        assert_allclose(ours, stock, atol=1e-4)
    assert puma.summary(chip, print_fn=None).digital_weight_share == 0


@pytest.mark.slow(but=["options1-3-same", "options3-2-valid", "options5-4-same"])
@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(
    "options",
    [{}, {"strides": 2}, {"strides": 3}, {"dilation_rate": 2}]
    + [{"strides": 3, "output_padding": extra} for extra in (0, 1, 2)],
)
def test_a_transposed_convolution_has_the_stock_geometry(padding, size, options):
    x = normal(2, 4, 5, 2)
    try:
        model = model_of(layers.Conv2DTranspose(3, size, padding=padding, **options), x.shape[1:])
        expected = model(x)
    except (ValueError, tf.errors.OpError):
        pytest.skip("The stock layer refuses these.")
    assert_allclose(puma.convert(model, FINE)(x), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Conv1D", "Conv3D", "SeparableConv2D", "Conv2DTranspose"])
def test_channels_first(name):
    x, cls = normal(2, *[3] * int(name.split("D")[0][-1]), 4), getattr(layers, name)
    swapped = np.moveaxis(x, -1, 1)
    last = puma.convert(model_of(cls(5, 2), x.shape[1:]), CLIPPING)
    first = keras.Sequential(
        [keras.Input(swapped.shape[1:]), cls(5, 2, data_format="channels_first")]
    )
    first.set_weights(last.get_weights())
    assert_array_equal(puma.convert(first, CLIPPING)(swapped), np.moveaxis(last(x), -1, 1))


@pytest.mark.slow(but=["LSTM"])
@pytest.mark.parametrize("name", ["SimpleRNN", "LSTM", "GRU"])
def test_dropout_and_masks_in_a_cell(name):
    rnn = getattr(layers, name)(5, dropout=0.3, recurrent_dropout=0.3, go_backwards=True)
    model, x = model_of(keras.Sequential([layers.Masking(), rnn]), (4, 6)), normal(8, 4, 6)
    x[:4, 2:] = 0
    chip = puma.convert(model, FINE)
    assert_allclose(chip(x), model(x), atol=1e-5)
    assert np.abs(chip(x, training=True) - chip(x)).mean() > 0.02
    if KERAS_3:  # The state of its random numbers is a variable, which was copied.
        assert_allclose(
            puma.convert(model, FINE)(x, training=True), model(x, training=True), atol=1e-5
        )


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="This Keras has none.")
@pytest.mark.parametrize("options", [{}, {"tie_weights": False, "logit_soft_cap": 2.0}])
def test_a_tied_head(path, options, tmp_path):
    table, ids = layers.ReversibleEmbedding(9, 7, **options), keras.Input([3], dtype="int32")
    model, x = keras.Model(ids, table(table(ids), reverse=True)), np.array([[0, 8, 2], [3, 3, 1]])
    model.set_weights([normal(*w.shape) for w in model.get_weights()])
    assert_allclose(puma.convert(model, FINE)(x), model(x), atol=1e-5)
    chip, weights = puma.convert(model, CLIPPING), model.get_weights()
    if not options:
        expected = reference.dense(weights[0][x], weights[0].T, CLIPPING)
        assert_array_equal(chip(x), expected.astype(np.float32))
    assert len(chip.weights) == len(weights)
    chip.save(tmp_path / "chip.keras")
    assert_array_equal(keras.models.load_model(tmp_path / "chip.keras")(x), chip(x))


def test_a_head_tied_by_hand(path):
    table, ids = layers.Embedding(9, 7), keras.Input([3], dtype="int32")
    model, x = keras.Model(ids, TiedHead(table)(table(ids))), np.array([[0, 8, 2], [3, 3, 1]])
    (rows,) = puma.convert(model).get_weights()
    expected = reference.dense(rows[x], rows.T, CLIPPING)
    assert_array_equal(puma.convert(model, CLIPPING)(x), expected.astype(np.float32))

    def gradient(it):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(it(x) * normal(2, 3, 9))
        return tf.convert_to_tensor(tape.gradient(loss, it.trainable_weights)[0])

    assert_allclose(gradient(puma.convert(model, FINE)), gradient(model), atol=1e-5)


class Standardized(layers.Conv2D):
    def call(self, inputs):
        return self.convolution_op(inputs, self.kernel - tf.reduce_mean(self.kernel)) + self.bias


class Hooked(layers.Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel - tf.reduce_mean(kernel))


class Elsewhere(layers.Conv2D):
    def call(self, inputs):
        return tf.nn.conv2d(inputs, self.kernel, 1, "VALID")


@pytest.mark.parametrize("cls", [Standardized, Hooked])
def test_a_subclass_multiplies_by_the_kernel_that_it_makes(cls):
    model, x = model_of(cls(3, 2), (4, 4, 3)), normal(2, 4, 4, 3)
    kernel, bias = model.get_weights()
    chip = puma.convert(model, CLIPPING)
    expected = reference.conv(x, kernel - tf.reduce_mean(kernel).numpy(), CLIPPING)
    assert_array_equal(chip(x), expected.astype(np.float32) + bias)
    assert isinstance(chip.layers[-1], cls)


def test_a_subclass_with_a_product_of_its_own_is_named():
    model = model_of(Elsewhere(3, 2, name="own"), (4, 4, 3))
    with pytest.warns(UserWarning, match=r"stay digital: own \(Elsewhere\)"):
        puma.convert(model)


def test_with_a_range_per_vector_no_token_changes_an_earlier_one(path):
    inputs = keras.Input([6, 8])
    x = layers.Conv1D(8, 2, padding="causal")(inputs)
    x = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    model, first = keras.Model(inputs, layers.Dense(3)(x)), normal(2, 6, 8)
    second = np.concatenate([first[:, :4], 30 * first[:, 4:]], 1)
    for range_per, is_causal in (("vector", True), ("example", False)):
        chip = puma.convert(model, puma.Crossbar(input_bits=6, range_per=range_per))
        assert np.array_equal(chip(first)[:, :4], chip(second)[:, :4]) == is_causal


@pytest.mark.parametrize("kind", ["3D", "2D"])
def test_a_bad_input_that_no_patch_covers_still_spoils_its_example(path, kind):
    rank = int(kind[0])
    model = model_of(getattr(layers, f"Conv{kind}")(2, 2, 3), (3,) * rank + (2,))
    x = normal(2, *model.input_shape[1:])
    x[1].flat[-1] = np.inf
    outputs = puma.convert(model, DESIGNS["reordered"])(x).numpy()
    assert np.isfinite(outputs[0]).all() and np.isnan(outputs[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_traced_saved_and_exported(kind, jit_compile, tmp_path):
    make, shape, _ = KINDS[kind]
    chip, x = puma.convert(model_of(make(), shape), DESIGNS["noisy"]), normal(2, *shape)
    spec = tf.TensorSpec([None, None if kind != "by head" else shape[0], *shape[1:]])
    traced = tf.function(lambda x: chip(x), [spec], jit_compile=jit_compile)
    assert_allclose(traced(x), chip(x), atol=1e-6)
    if not jit_compile:
        chip.save(tmp_path / "chip.keras")
        loaded = keras.models.load_model(tmp_path / "chip.keras")
        assert_array_equal(loaded(x), chip(x))
        chip.export(str(tmp_path / "export"))
        exported = tf.saved_model.load(str(tmp_path / "export"))
        assert_allclose(exported.serve(x), chip(x), atol=1e-6)
