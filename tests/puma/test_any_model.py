"""`convert` on models that are more than a graph of layers, with all that a chip must then do."""

import dataclasses
import gc
import random
import weakref
import zlib

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tf_sparse_optim as tso
from tf_sparse_optim import puma
from tf_sparse_optim._host.keras_api import raw

keras = tf.keras
layers = keras.layers

pytestmark = pytest.mark.filterwarnings("ignore:These layers stay digital")

X = np.random.default_rng(0).standard_normal((8, 3, 4), np.float32)
Y = X[:, 0, :2]
FINE = puma.Crossbar(adc_bits=None, weight_bits=24, input_bits=24)
NOISY = puma.Crossbar(weight_bits=5, input_bits=5, device=puma.Device(0.05, seed=3))


class Block(layers.Layer):
    """It creates its layers late, and puts one in a container that it already holds."""

    def build(self, shape):
        self.attention = layers.MultiHeadAttention(2, 2, name="attention")
        self.parts = {}
        self.parts["inner"] = layers.Dense(4, name="inner")

    def call(self, x):
        return self.parts["inner"](x + self.attention(x, x))


class Network(keras.Model):
    def __init__(self, units=2, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Block(name="block")]
        self.again = self.blocks[0]
        self.rnn = layers.GRU(3, name="rnn")
        self.head = keras.Sequential([layers.Dense(units, name="head")])

    def call(self, x):
        return self.head(self.rnn(self.again(self.blocks[0](x))))


def network():
    model = Network()
    model(X)
    return model


def graph():
    inputs = keras.Input(X.shape[1:])
    x = layers.TimeDistributed(layers.Dense(4))(layers.Conv1D(4, 2)(inputs))
    x = layers.MultiHeadAttention(2, 2)(x, x)
    return keras.Model(inputs, layers.Bidirectional(layers.LSTM(1))(x))


def recurrent():
    return keras.Sequential([keras.Input(X.shape[1:]), layers.SimpleRNN(2)])


def designs(chip):
    found = chip._flatten_layers()
    return [it for layer in found for it in getattr(layer, "crossbars", {}).values()]


def test_a_subclassed_model_is_copied_whole():
    model = network()
    model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
    model.fit(X, Y, verbose=0)
    expected = model(X)
    chip = puma.convert(model, FINE)
    assert isinstance(chip, Network) and chip.again is chip.blocks[0] is not model.again
    assert getattr(chip, "optimizer", None) is None and not chip.metrics
    assert_allclose(chip(X), expected, atol=1e-5)
    report = puma.summary(chip, X, cost=puma.Cost(), print_fn=None)
    attention = {f"block/attention/{it}" for it in ("query", "key", "value", "attention_output")}
    assert set(report) == {*attention, "block/inner", "rnn/kernel", "rnn/recurrent_kernel", "head"}
    assert report.digital_weight_share == 0
    chip.compile("sgd", "mse", run_eagerly=True)
    assert set(chip.fit(X, Y, verbose=0).history) == {"loss"}
    assert not np.allclose(chip(X), expected, atol=1e-4)
    assert_array_equal(model(X), expected)
    assert not designs(model) and type(model) is Network


def test_a_copy_holds_on_to_nothing_of_the_original():
    model = graph()
    model.compile("sgd", "mse")
    chip, expected = puma.convert(model, FINE), model(X)
    old = [weakref.ref(raw(it)) for it in model.weights]
    assert not {id(it()) for it in old} & {id(raw(it)) for it in chip.weights}
    model.set_weights([0 * it for it in model.get_weights()])
    del model
    gc.collect()
    assert_allclose(chip(X), expected, atol=1e-5)


class Awkward(keras.Model):
    """It has no config, and reaches its layers in every way but the plain one."""

    def __init__(self, dense, scale):
        super().__init__()
        self.dense, self.scale = dense, scale
        self.by_closure = lambda x: dense(x) * scale
        self.by_method = dense.__call__
        self.by_function = tf.function(lambda x: dense(x))

    @tf.function
    def traced(self, x):
        return self.dense(x)

    def call(self, x):
        return self.by_closure(x) + self.by_method(x) + self.by_function(x) + self.traced(x)


@pytest.mark.parametrize("in_place", [False, True])
def test_closures_and_traces_follow_the_layer(in_place):
    model = Awkward(layers.Dense(2), tf.Variable(2.0))
    model.dense.build(X.shape)
    before = model.predict(X, verbose=0)
    chip = puma.convert(model, NOISY, in_place=in_place)
    assert (chip is model) == in_place
    assert_allclose(chip.predict(X, verbose=0), 5 * chip.dense(X), atol=1e-5)
    assert not np.allclose(chip(X), before, atol=1e-2)
    chip.scale.assign(7.0)
    assert_allclose(chip(X), 10 * chip.dense(X), atol=1e-5)
    assert in_place or np.allclose(model(X), before, atol=1e-6)


def test_layers_in_nested_containers():
    class Nested(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = {"deep": [(layers.Dense(4), {3: layers.Dense(2)})]}

        def call(self, x):
            first, more = self.parts["deep"][0]
            return more[3](first(x))

    expected = (model := Nested())(X)
    chip = puma.convert(model, FINE)
    assert len(designs(chip)) == 2 and not designs(model)
    model.set_weights([0 * it for it in model.get_weights()])
    assert_allclose(chip(X), expected, atol=1e-5)


def test_a_call_that_is_set_on_a_layer_never_hides_the_chip():
    same, other = layers.Dense(4, name="same"), layers.Dense(2, name="other")
    model = keras.Sequential([keras.Input([3, 4]), same, other])
    same.call = same.call  # As Keras 2 leaves it after writing a SavedModel.
    other.call = lambda inputs, **_: inputs[..., :2]
    with pytest.warns(UserWarning, match=r"stay digital: other \(Dense\)"):
        chip = puma.convert(model, NOISY)
    assert not np.allclose(chip(X), model(X), atol=1e-2)


def test_a_cell_that_changes_a_step_of_the_stock_call_stays_digital():
    class Forgetful(layers.LSTMCell):
        def _compute_carry_and_output_fused(self, z, carry):
            return super()._compute_carry_and_output_fused(z, 0 * carry)

    model = keras.Sequential([keras.Input([3, 4]), layers.RNN(Forgetful(2), name="rnn")])
    with pytest.warns(UserWarning, match=r"stay digital: rnn \(Forgetful\)"):
        assert_array_equal(puma.convert(model)(X), model(X))


def test_an_error_leaves_a_model_as_it_was():
    model = keras.Sequential([keras.Input([2]), layers.Dense(40000), layers.Dense(1)])
    with pytest.raises(ValueError, match="40000 inputs"):
        puma.convert(model, dataclasses.replace(FINE, adc_bits=8), in_place=True)
    assert not designs(model)


def test_what_cannot_be_copied_is_converted_in_place():
    model = network()
    model.serve = tf.function(lambda x: x).get_concrete_function(X)
    with pytest.raises(ValueError, match="cannot be copied.*in_place=True"):
        puma.convert(model)
    assert len(designs(puma.convert(model, in_place=True))) == 8


def test_a_graph_is_copied_without_its_traces_and_stays_tied():
    shared, inputs = layers.Dense(4), keras.Input([3, 4])
    model = keras.Model(inputs, layers.TimeDistributed(shared)(shared(inputs)))
    model.serve = tf.function(lambda x: model(x)).get_concrete_function(X)
    chip = puma.convert(model, FINE)
    assert len(designs(chip)) == 1 and len(chip.weights) == 2 and not hasattr(chip, "serve")
    assert_allclose(chip(X), model(X), atol=1e-5)


def test_a_graph_that_computes_with_a_trace_is_refused():
    sealed = tf.function(lambda x: x).get_concrete_function(X)
    model = keras.Sequential(
        [keras.Input([3, 4]), layers.Dense(4), layers.Lambda(lambda x: x, (3, 4))]
    )
    model.layers[1].function = sealed
    with pytest.raises(ValueError, match="cannot be copied.*in_place=True"):
        puma.convert(model)


def test_a_digital_layer_is_unchanged_in_every_way():
    relu = layers.ReLU(activity_regularizer=keras.regularizers.L1(0.5))
    dense = layers.Dense(
        1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L1(1.0)
    )
    model = keras.Sequential([keras.Input([2]), relu, dense])
    relu.note = ["set by hand"]
    chip = puma.convert(model)
    model.set_weights([0 * it for it in model.get_weights()])
    chip(np.ones((1, 2)))
    assert sorted(map(float, chip.losses)) == [1, 2]
    assert chip.layers[0].note == relu.note and chip.layers[0].note is not relu.note


def test_a_subclass_of_a_graph_stays_one():
    class Trained(keras.Model):
        def __init__(self):
            inputs = keras.Input([3, 4])
            super().__init__(inputs, layers.Dense(2)(inputs))

        def train_step(self, data):
            raise AssertionError

    class Scaled(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            return 10 * super().call(inputs)

    chip = puma.convert(Trained())
    assert isinstance(chip, Trained) and designs(chip)
    scaled = Scaled([keras.Input([3, 4]), layers.Dense(2)])
    assert_allclose(puma.convert(scaled, FINE)(X), scaled(X), atol=1e-4)


def test_kernels_are_numbered_in_order_whatever_is_excluded():
    members = [layers.Conv1D(4, 1, name="new"), layers.Dense(4), layers.GRU(4), layers.Dense(2)]
    model = keras.Sequential([keras.Input([3, 4]), *members])
    for chip in (puma.convert(model, NOISY), puma.convert(puma.convert(model), NOISY)):
        conv, first, rnn, second = chip.layers
        ordered = [conv.crossbar, first.crossbar, *rnn.cell.crossbars.values(), second.crossbar]
        assert [it.device.seed for it in ordered] == [zlib.crc32(b"3/%d" % n) for n in range(5)]
    old = puma.convert(model, NOISY, exclude=["new", rnn.name])
    assert {*designs(old)} == {first.crossbar, second.crossbar}
    assert type(old.layers[2]) is layers.GRU


def test_a_device_without_a_seed_draws_one_for_each_kernel():
    model = keras.Sequential([keras.Input([4]), layers.Dense(3), layers.Dense(2)])
    drawn = []
    for _ in range(2):
        random.seed(1)
        drawn.append(designs(puma.convert(model, puma.Crossbar(device=puma.Device(0.1)))))
    assert drawn[0] == drawn[1] and len(set(drawn[0])) == 2


@pytest.mark.medium
def test_names_reach_into_layers():
    coarse = puma.Crossbar(adc_bits=3)
    chip = puma.convert(
        network(), overrides={"block": coarse}, exclude=["block/attention/key", "rnn"]
    )
    report = puma.validate(chip, X, print_fn=None)
    assert sorted(it.adc_bits for it in designs(chip)) == [3, 3, 3, 3, 8]
    assert "block/attention/key" not in report and "block/attention/query" in report


@pytest.mark.medium
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sliced", "xla", "mixed", "mirrored"])
def test_every_kernel_learns(mode, request):
    keras.mixed_precision.set_global_policy("mixed_float16" if mode == "mixed" else "float32")
    model = graph()
    strategy = request.getfixturevalue("strategy") if mode == "mirrored" else None
    with (strategy or tf.distribute.get_strategy()).scope():
        chip, optimizer = puma.convert(model), tso.optimizers.SparseAdam(0.02)
        optimizer = puma.SlicedTraining(optimizer, seed=0) if mode == "sliced" else optimizer
        chip.compile(optimizer, "mse", jit_compile=mode == "xla", run_eagerly=False)
    losses = chip.fit(X, np.tanh(Y) / 2, epochs=25, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    kernels = [(new, old) for new, old in zip(chip.weights, model.weights) if "kernel" in old.name]
    assert len(kernels) == 10
    for new, old in kernels:
        assert not np.allclose(new.numpy(), old.numpy(), atol=1e-3)
        if mode == "sliced":
            assert_array_equal(optimizer.sliced_weights(new).read(), new.numpy())


@pytest.mark.slow(but=["True"])
@pytest.mark.parametrize("tables_first", [False, True])
def test_exact_tables_train_beside_the_chip(tables_first):
    table = layers.Embedding(9, 4)
    model = keras.Sequential([keras.Input([3], dtype="int32"), table, layers.SimpleRNN(2)])
    chip = puma.convert(tso.tables.convert(model) if tables_first else model, FINE)
    ids = np.random.default_rng(0).integers(0, 9, (8, 3))
    for it in (tso.tables.convert(model), chip if tables_first else tso.tables.convert(chip)):
        it.compile(tso.optimizers.SparseAdam(0.05, exact=True), "mse", run_eagerly=True)
        it.fit(ids, Y, 2, shuffle=False, verbose=0)
    assert_allclose(chip(ids), model(ids), atol=1e-3)
    grown = tso.tables.resize(chip, {table.name: 12})
    assert_array_equal(grown(ids), chip(ids))
    with pytest.raises(ValueError, match="cannot express"):
        tso.tables.to_stock(chip)
