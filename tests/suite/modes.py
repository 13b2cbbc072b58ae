"""The ways in which users run a step."""

import contextlib
import inspect
import itertools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests.support import KERAS_3, fit, ratings

MODES = ("eager", "function", "fit") + (() if KERAS_3 else ("session",))


def public_classes(module, base):
    found = inspect.getmembers(module, inspect.isclass)
    return {name for name, cls in found if issubclass(cls, base)}


def each_mode(names):
    pairs = itertools.product(names, MODES)
    return parameterized.named_parameters((f"_{name}_{mode}", name, mode) for name, mode in pairs)


class TestCase(tf.test.TestCase, parameterized.TestCase):
    @contextlib.contextmanager
    def running(self, mode):
        """Create models inside this. `self.evaluate` then works in every mode."""
        if mode != "session":
            yield
            return
        with tf.Graph().as_default() as graph, self.session(graph):
            yield

    def train(self, model, optimizer, mode, change=lambda gradients: gradients):
        """One epoch on `ratings()`, as `fit(model)` runs it."""
        if mode == "fit":
            model.compile(optimizer, "mse")
            fit(model)
            return

        def step(ids, labels):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(ids, training=True) - labels))
            gradients = change(tape.gradient(loss, model.trainable_variables))
            op = optimizer.apply_gradients(zip(gradients, model.trainable_variables))
            return op if mode == "session" else None

        batches = list(zip(*(np.split(part, 6) for part in ratings())))
        if mode == "session":
            feeds = [tf.compat.v1.placeholder(part.dtype, part.shape) for part in batches[0]]
            train_op = step(*feeds)
            self.evaluate(tf.compat.v1.global_variables_initializer())
            for batch in batches:
                train_op.run(dict(zip(feeds, batch)))
            return
        step = tf.function(step, autograph=False) if mode == "function" else step
        for batch in batches:
            step(*map(tf.constant, batch))

    def weights(self, model):
        return self.evaluate([tf.convert_to_tensor(w) for w in model.trainable_variables])
