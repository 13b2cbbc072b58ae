import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from tests.puma.test_pulses import FLAWLESS
from tests.puma.tiles import IDEAL, varied
from tests.suite.modes import TestCase, each_mode
from tests.suite.test_layers import FINE, multiplying
from tests.support import KERAS_3, create, fit, keras, ratings
from tf_sparse_optim import layers, puma, tables

RATE = {"learning_rate": 1e-3}
PCM = varied(IDEAL, device=puma.PCM(read_scale=0, seed=1))

# A design, and an optimizer with state of its own on the chip.
TRAINED = {
    "aware": (varied(PCM, training=puma.HardwareAware(noise=0)), lambda: create("SparseAdam", {})),
    "pulsed": (PCM, lambda: puma.PulsedTraining(1e-3, puma.SoftBounds(), puma.TikiTaka(1), 1)),
    "sliced": (FINE, lambda: puma.SlicedTraining(create("SparseAdam", {}), crs_every=5, seed=1)),
}


@pytest.mark.filterwarnings("ignore:These layers stay digital")
class ChipTest(TestCase):
    def float_weights(self):
        self.train(twin := multiplying(keras.layers.Dense), create("SparseSGD", RATE), "eager")
        return self.weights(twin)

    @each_mode(["AnalogTile"])
    def test_an_ideal_tile_trains_as_floats_do(self, _, mode):
        expected = self.float_weights()
        with self.running(mode):
            model = multiplying(puma.Dense, crossbar=IDEAL)
            self.train(model, create("SparseSGD", RATE), mode)
            self.assertAllClose(self.weights(model), expected, atol=1e-5)

    @each_mode(["PulsedTraining"])
    def test_fine_pulses_train_as_floats_do(self, _, mode):
        expected, device = self.float_weights(), varied(FLAWLESS, step=2**-18)
        with self.running(mode):
            if mode == "session":
                with self.assertRaisesRegex(RuntimeError, "PulsedTraining.*graph mode"):
                    puma.PulsedTraining(1e-3, device)
                return
            model = multiplying(puma.Dense, crossbar=IDEAL)
            self.train(model, puma.PulsedTraining(1e-3, device, seed=0, slots=8000), mode)
            self.assertAllClose(self.weights(model), expected, atol=1e-3)

    @parameterized.parameters(FINE, IDEAL)
    def test_convert_reaches_attention_and_recurrence(self, design):
        inputs = keras.Input([3, 4])
        hidden = keras.layers.Conv1D(4, 2)(keras.layers.MultiHeadAttention(2, 2)(inputs, inputs))
        model = keras.Model(inputs, keras.layers.LSTM(2)(hidden))
        chip, x = puma.convert(model, design), np.random.rand(2, 3, 4).astype("float32")
        self.assertEqual(puma.summary(chip).digital_weight_share, 0)
        self.assertAllClose(chip(x), model(x), atol=1e-5)

    @pytest.mark.skipif(KERAS_3, reason="Keras 3 has no graph mode.")
    def test_models_are_converted_after_a_graph_has_used_our_layers(self):
        with tf.Graph().as_default():
            puma.Dense(1), layers.Embedding(4, 2)
        stock = [keras.layers.Embedding(4, 2), keras.layers.Conv1D(1, 2)]
        model, ids = keras.Sequential([keras.Input([3]), *stock]), np.float32([[0, 3, 1]])
        expected = model(ids)
        self.assertAllClose(puma.convert(model, FINE)(ids), expected, atol=1e-5)
        self.assertAllEqual(tables.convert(model)(ids), expected)

    @pytest.mark.skipif(KERAS_3, reason="Keras 3 has no graph mode.")
    def test_a_graph_makes_stock_layers_after_a_subclass_was_converted(self):
        class Own(keras.layers.Dense):
            pass

        model, x = keras.Sequential([keras.Input([3]), Own(1)]), np.float32([[0, 3, 1]])
        chip = puma.convert(model, FINE)
        for create_layer in (lambda: puma.Conv2D(1, 1), lambda: keras.layers.Dense(1)):
            with tf.Graph().as_default():
                create_layer()
        keras.layers.Dense(1)  # Keras needs this to call any Dense eagerly again.
        self.assertAllClose(chip(x), model(x), atol=1e-5)

    @parameterized.parameters(*TRAINED)
    def test_a_chip_resumes_from_deltas(self, name):
        def compiled():
            model = multiplying(puma.Dense, crossbar=TRAINED[name][0])
            model.compile(TRAINED[name][1](), "mse")
            return model, tables.Checkpoints(model, f"{self.get_temp_dir()}/{name}")

        (model, saves), (resumed, later), x = compiled(), compiled(), np.float32(ratings()[0])
        for _ in range(2):
            fit(model)
            saves.save()
        self.assertNotAllClose(resumed(x), model(x))  # It is programmed with the old weights.
        later.restore()
        self.assertAllEqual(resumed(x), model(x))
        fit(model), fit(resumed)
        self.assertAllClose(resumed.get_weights(), model.get_weights(), 0, 0)
