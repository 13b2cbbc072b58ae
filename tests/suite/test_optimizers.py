import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import tf_sparse_optim as tso
from tests.optimizers.test_fit import oracle_of_fit
from tests.optimizers.test_wrappers import WRAPPERS, Dense, wrap
from tests.suite.modes import TestCase, each_mode, public_classes
from tests.support import KERAS_3, PLAIN, create, fit, keras, ratings, recommender, stock

RULES = dict(PLAIN)
OPTIONS = {
    "clipping": {"global_clipnorm": 0.5, "weight_decay": 0.1, "skip_nonfinite": True},
    "accumulation": {"gradient_accumulation_steps": 2},
    "exact": {"exact": True, "weight_decay": 0.1},
}


@pytest.mark.filterwarnings("ignore:.*between a session's runs")
class OptimizerTest(TestCase):
    def test_every_public_optimizer_is_here(self):
        self.assertEqual(public_classes(tso.optimizers, stock.Optimizer), {*RULES, *WRAPPERS})
        self.assertEqual(
            public_classes(tso.puma, stock.Optimizer), {"PulsedTraining", "SlicedTraining"}
        )

    def check(self, name, config, mode):
        expected = oracle_of_fit(name, config)
        with self.running(mode):
            model, optimizer = recommender(layer=tso.layers.Embedding), create(name, config)
            self.train(model, optimizer, mode)
            self.assertAllClose(self.weights(model), expected.weights, atol=2e-5)
            self.assertEqual(self.evaluate(tf.identity(optimizer.iterations)), expected.steps)

    @each_mode(RULES)
    def test_rule(self, name, mode):
        self.check(name, RULES[name], mode)

    @each_mode(OPTIONS)
    def test_option(self, name, mode):
        self.check("SparseAdam", OPTIONS[name], mode)

    @each_mode(WRAPPERS)
    def test_wrapper(self, name, mode):
        expected = oracle_of_fit("SparseAdam", {}, lambda oracle: Dense(oracle, name))
        with self.running(mode):
            model, optimizer = recommender(), wrap(name, create("SparseAdam", {}))
            self.train(model, optimizer, mode)
            self.assertAllClose(self.weights(model), expected.oracle.weights, atol=2e-5)
            if hasattr(optimizer, "assign_average_vars"):
                self.evaluate(optimizer.assign_average_vars(model.trainable_variables))
                self.assertAllClose(self.weights(model), expected.average, atol=2e-5)

    @each_mode(["SlicedTraining"])
    def test_fine_slices_train_as_floats_do(self, name, mode):
        expected = oracle_of_fit("SparseSGD", {})
        with self.running(mode):
            model, inner = recommender(), create("SparseSGD", {})
            self.train(model, tso.puma.SlicedTraining(inner, 20, 32, 8, crs_every=2), mode)
            self.assertAllClose(self.weights(model), expected.weights, atol=2e-5)

    @parameterized.parameters(True, False)
    def test_fit_ends_on_the_average(self, jit_compile):
        config, model = {"use_ema": True, "ema_momentum": 0.8}, recommender()
        model.compile(create("SparseSGD", config), "mse", jit_compile=jit_compile)
        fit(model)
        self.assertAllClose(self.weights(model), oracle_of_fit("SparseSGD", config).average)

    def test_a_wrapper_around_a_stock_optimizer(self):
        expected = oracle_of_fit("SparseSGD", {}, lambda oracle: Dense(oracle, "Lookahead"))
        self.train(model := recommender(), wrap("Lookahead", stock.SGD(0.05)), "fit")
        self.assertAllClose(self.weights(model), expected.oracle.weights)

    def test_loss_scaling(self):
        expected = oracle_of_fit("SparseSGD", {})
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = recommender(layer=tso.layers.Embedding)
        self.train(model, tso.optimizers.MovingAverage(create("SparseSGD", {})), "fit")
        self.assertAllClose(self.weights(model), expected.weights, atol=1e-3)

    def test_saving_and_resuming(self):
        model = recommender(layer=tso.layers.Embedding)
        self.train(model, wrap("Lookahead", create("SparseAdam", {"use_ema": KERAS_3})), "fit")
        model.save(file := f"{self.get_temp_dir()}/model.{'keras' if KERAS_3 else 'h5'}")
        loaded = keras.models.load_model(file)
        fit(model), fit(loaded)
        self.assertAllClose(self.weights(loaded), self.weights(model), 0, 0)

    def test_replicas(self):
        config = {"exact": True, "epsilon": 1e-12}  # Keras 3.3 sums the replicas' mean losses.
        with self.strategy.scope():
            model = recommender(layer=tso.layers.Embedding)
            self.train(model, create("SparseAdam", config), "fit")
        expected = oracle_of_fit("SparseAdam", config)
        self.assertAllClose(model.get_weights(), expected.weights, atol=2e-5)

    @pytest.fixture(autouse=True)
    def _share_the_strategy(self, strategy):
        self.strategy = strategy

    def test_the_step_is_native(self):
        if not tso.native.available():
            self.skipTest(tso.native.status())
        table, optimizer = tf.Variable(tf.ones([4, 2])), tso.optimizers.SparseSGD(1.0)
        earlier = table.read_value()

        @tf.function
        def step():
            optimizer.apply_gradients([(tf.IndexedSlices(tf.ones([2, 2]), [3, 3]), table)])

        step()
        self.assertIn("TsoApply", [op.type for op in step.get_concrete_function().graph.operations])
        self.assertAllEqual(table[:, 0], [1, 1, 1, -1])
        self.assertAllEqual(earlier, np.ones((4, 2)))

    def test_a_bad_id_is_named(self):
        model = recommender(layer=tso.layers.Embedding)
        model.compile(create("SparseAdam", {}), "mse")
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, r"embeddings.*\[0, 30\)"):
            model.train_on_batch(*ratings(rows=1000))
