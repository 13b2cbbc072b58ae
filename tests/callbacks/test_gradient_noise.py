"""`GradientNoise`: its variance, and that it leaves nothing behind."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import assert_close, keras, stock, variable

WIDTH = 4000
OPTIMIZERS = {
    "ours": lambda: tso.optimizers.SparseSGD(1.0),
    "stock": lambda: stock.SGD(1.0),
    "default": lambda: keras.optimizers.SGD(1.0),  # In Keras 2, the third kind.
    "wrapped": lambda: tso.optimizers.MovingAverage(stock.SGD(1.0)),
    "scaled": lambda: tso.optimizers.SparseSGD(1.0, loss_scale_factor=64.0),
}
IDS = np.array([[1], [1], [1], [3]], np.int32)


def no_loss(_, y):
    """In float32: Keras 2 multiplies a fixed and a dynamic loss scale, which overflows float16."""
    return 0 * tf.reduce_mean(tf.cast(y, tf.float32), [1, 2])


def still_model(kind, **options):
    """Its gradients are zero, so what moves it is the noise."""
    ids = keras.Input((1,), dtype="int32")
    model = keras.Model(ids, keras.layers.Embedding(5, WIDTH, "zeros")(ids))
    model.compile(OPTIMIZERS[kind](), no_loss, **options)
    return model


def moved_by(model, *callbacks):
    before = model.get_weights()[0]
    model.fit(IDS, np.zeros(4), 4, verbose=0, shuffle=False, callbacks=list(callbacks))
    return model.get_weights()[0] - before


def assert_variance(moves, variance):
    assert not moves[[0, 2, 4]].any()
    np.testing.assert_allclose(moves[[1, 3]].var(axis=1), variance, rtol=0.1)
    assert abs(np.corrcoef(moves[[1, 3]])[0, 1]) < 0.08


@pytest.mark.medium(but=["plain-ours"])
@pytest.mark.slow(but=["plain-ours", "mixed_float16-stock"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("setting", ["plain", "xla", "mixed_float16"])
def test_variance_per_distinct_row(kind, setting):
    if setting == "mixed_float16":
        keras.mixed_precision.set_global_policy(setting)
    model, noise = (
        still_model(kind, jit_compile=setting == "xla"),
        tso.callbacks.GradientNoise(0.04, 1.0, 1),
    )
    assert not moved_by(model).any()
    second, third = moved_by(model, noise), moved_by(model, noise)
    assert_variance(second, 0.04 / 2)
    assert_variance(third, 0.04 / 3)
    assert abs(np.corrcoef(second[1], third[1])[0, 1]) < 0.08
    assert not moved_by(model).any()


def test_a_seed_gives_the_same_noise_in_fit_and_in_a_loop():
    in_fit = [moved_by(still_model("ours"), tso.callbacks.GradientNoise(seed=s)) for s in (1, 2)]
    for kind in ("stock", "scaled"):
        table, optimizer = variable(np.zeros((5, WIDTH), "f")), OPTIMIZERS[kind]()
        gradient = tf.IndexedSlices(tf.zeros([4, WIDTH]), IDS[:, 0])
        noise = tso.callbacks.GradientNoise(seed=1)
        noisy, missing = noise.apply([gradient, None], [table, variable(np.float32(0))], optimizer)
        optimizer.apply_gradients([(noisy, table)])
        assert missing is None
        assert_close([table], in_fit[:1], 1e-7)
    assert not np.allclose(*in_fit)


def test_two_callbacks_add_up():
    noises = [tso.callbacks.GradientNoise(0.5, seed=seed) for seed in (1, 2)]
    assert_variance(moved_by(still_model("stock"), *noises), 1.0)


@pytest.mark.medium(but=["on_train_batch_end-ours"])
@pytest.mark.slow(but=["on_train_batch_end-ours", "None-stock"])
@pytest.mark.parametrize("kind", ["ours", "stock"])
@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end", None])
def test_a_fit_that_fails_leaves_no_trace(kind, hook):
    def fail(*args, **kwargs):
        raise KeyboardInterrupt

    model, noise = still_model(kind), tso.callbacks.GradientNoise()
    moved_by(model)
    attributes = set(vars(model.optimizer))
    with pytest.raises((KeyboardInterrupt, tf.errors.InvalidArgumentError)):
        if hook:
            moved_by(model, noise, keras.callbacks.LambdaCallback(**{hook: fail}))
        else:
            model.fit(IDS + 100, np.zeros(4), verbose=0, callbacks=[noise])
    assert set(vars(model.optimizer)) == attributes
    assert not moved_by(model).any()


def test_a_train_step_that_it_cannot_reach_is_an_error():
    class Own(keras.Model):
        def call(self, x):
            return x

        def train_step(self, data):
            return {"loss": tf.constant(0.0)}

    model = Own()
    model.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match="saw no gradients"):
        model.fit(
            np.ones((2, 1)), np.ones((2, 1)), verbose=0, callbacks=[tso.callbacks.GradientNoise()]
        )
