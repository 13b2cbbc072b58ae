import numpy as np
from absl.testing import parameterized

import tf_sparse_optim as tso
from tests.optimizers.test_fit import oracle_of_fit
from tests.optimizers.test_wrappers import Dense, wrap
from tests.suite.modes import TestCase, public_classes
from tests.support import KERAS_3, create, fit, keras, recommender, stock

CALLBACKS = {
    "GradientNoise": lambda: tso.callbacks.GradientNoise(seed=1),
    "WriteNoise": lambda: tso.callbacks.WriteNoise(0.1, 1.0, weight_range=2.0, seed=1),
    "SaturationMonitor": tso.callbacks.SaturationMonitor,
    "DeltaCheckpoint": lambda: tso.callbacks.DeltaCheckpoint("saves"),
    "AverageModelCheckpoint": lambda: tso.callbacks.AverageModelCheckpoint(False, "a.keras"),
}


class CallbackTest(TestCase):
    def test_every_public_callback_is_here(self):
        self.assertEqual(public_classes(tso.callbacks, keras.callbacks.Callback), set(CALLBACKS))

    @parameterized.product(name=["GradientNoise", "WriteNoise"], is_ours=[True, False])
    def test_noise_is_the_same_in_fit_and_in_custom_loops(self, name, is_ours):
        def optimizer():
            return create("SparseSGD", {}) if is_ours else stock.SGD(0.05)

        fitted = recommender()
        fitted.compile(optimizer(), "mse")
        fit(fitted, callbacks=[CALLBACKS[name]()])
        self.assertNotAllClose(self.weights(fitted), oracle_of_fit("SparseSGD", {}).weights, 1e-3)
        for mode in ("eager", "function"):
            noise, model, own = CALLBACKS[name](), recommender(), optimizer()
            arguments = model.trainable_variables, own
            self.train(model, own, mode, lambda g, n=noise, a=arguments: n.apply(g, *a))
            self.assertAllClose(self.weights(model), self.weights(fitted), atol=1e-5)

    @parameterized.parameters(True, False)
    def test_saturation_is_logged(self, run_eagerly):
        model, sliced = recommender(), tso.puma.SlicedTraining("sgd", 2, crs_every=None)
        model.compile(sliced, "mse", run_eagerly=run_eagerly)
        logs = fit(model, callbacks=[CALLBACKS["SaturationMonitor"]()]).history
        slices = np.array(sliced.sliced_weights(model.weights[0]).slices)
        [key] = [key for key in logs if key.startswith("saturation") and key.endswith("embeddings")]
        self.assertAllClose(logs[key], [np.isin(slices, (-2, 1)).mean()])

    @parameterized.parameters(True, False)
    def test_the_averages_are_saved(self, run_eagerly):
        expected = oracle_of_fit("SparseAdam", {}, lambda oracle: Dense(oracle, "MovingAverage"))
        model, file = recommender(), f"{self.get_temp_dir()}/a.weights.h5"
        optimizer = wrap("MovingAverage", create("SparseAdam", {}))
        model.compile(optimizer, "mse", run_eagerly=run_eagerly)
        save = tso.callbacks.AverageModelCheckpoint(False, file, save_weights_only=True)
        fit(model, callbacks=[save])
        self.assertAllClose(self.weights(model), expected.oracle.weights, atol=2e-5)
        model.load_weights(file)
        self.assertAllClose(self.weights(model), expected.average, atol=2e-5)

    @parameterized.parameters(True, False)
    def test_a_fit_resumes_from_deltas(self, run_eagerly):
        def fitted(epochs, *callbacks):
            model = recommender(layer=tso.layers.Embedding)
            model.compile(create("SparseAdam", {"exact": True}), "mse", run_eagerly=run_eagerly)
            fit(model, epochs, callbacks=list(callbacks))
            return self.weights(model)

        callback = tso.callbacks.DeltaCheckpoint(
            f"{self.get_temp_dir()}/{run_eagerly}", save_freq=2
        )
        fitted(1, callback)
        self.assertAllClose(fitted(1, callback), fitted(2), rtol=0, atol=0)

    @parameterized.parameters(*CALLBACKS)
    def test_a_session_refuses_it(self, name):
        if KERAS_3:
            self.skipTest("Needs Keras 2.")
        with self.running("session"), self.assertRaisesRegex(RuntimeError, f"{name}.*graph mode"):
            CALLBACKS[name]()
