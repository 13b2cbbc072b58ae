"""The wrappers, against dense NumPy versions of them."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import (
    KERAS_3,
    Problem,
    assert_close,
    assert_same,
    create,
    fit,
    keras,
    keras_2_only,
    recommender,
    stepper,
    stock,
    stored,
    variable,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*sweeps the")

WRAPPERS = {
    "MovingAverage": {"average_decay": 0.8, "start_step": 2, "dynamic_decay": True},
    "SWA": {"start_averaging": 2, "average_period": 3},
    "Lookahead": {"sync_period": 3, "slow_step_size": 0.4},
    "VariableClipping": {"max_norm": 1.5, "axes": {"v0|embeddings": [-1]}},
}
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def wrap(wrapper, inner):
    return getattr(tso.optimizers, wrapper)(inner, **WRAPPERS[wrapper])


class Dense:
    """Wrappers, from the inside out, that act on every row of an oracle."""

    def __init__(self, oracle, *wrappers):
        self.oracle, self.wrappers, self.snapshots = oracle, wrappers, []
        self.slow, self.average = ([w.copy() for w in oracle.weights] for _ in range(2))
        self.clipped = oracle.weights[0].copy()

    def step(self, gradients):
        oracle, step = self.oracle, self.oracle.steps
        oracle.step(gradients)
        for wrapper in self.wrappers:
            if oracle.steps > step or wrapper == "VariableClipping":
                getattr(self, wrapper)(oracle.weights, step)

    def MovingAverage(self, weights, step):
        decay = 0 if step < 2 else min(0.8, (1 + step - 2) / (10 + step - 2))
        self.average = [decay * a + (1 - decay) * w for a, w in zip(self.average, weights)]

    def SWA(self, weights, step):
        if step >= 2 and (step - 2) % 3 == 0:
            self.snapshots.append([w.copy() for w in weights])
            self.average = [np.mean(each, axis=0) for each in zip(*self.snapshots)]

    def Lookahead(self, weights, step):
        for w, slow in zip(weights, self.slow):
            if (step + 1) % 3 == 0:
                w[:] = slow[:] = slow + 0.4 * (w - slow)

    def VariableClipping(self, weights, step):
        w, moved = weights[0], (weights[0] != self.clipped).any(axis=1)
        w[moved] /= np.maximum(np.linalg.norm(w[moved], axis=1, keepdims=True) / 1.5, 1)
        self.clipped = w.copy()


def check(optimizer, name, config, wrappers, mode, sparse=1):
    problem = Problem(sparse=sparse)
    variables, reference = problem.variables(), Dense(problem.oracle(name, config), *wrappers)
    for wrapper in wrappers:
        optimizer = wrap(wrapper, optimizer)
    problem.train(14, stepper(optimizer, variables, mode), reference.step)
    assert_close(variables, reference.oracle.weights, 2e-5)
    assert int(np.asarray(optimizer.iterations)) == reference.oracle.steps
    if hasattr(optimizer, "swap_weights"):
        optimizer.swap_weights()
        assert_close(variables, reference.average, 2e-5)
        optimizer.swap_weights()
        assert_close(variables, reference.oracle.weights, 2e-5)
        optimizer.assign_average_vars(variables)
        assert_close(variables, reference.average, 2e-5)


@pytest.mark.medium(but=["native-function-VariableClipping"])
@pytest.mark.slow(but=["native-function-*", "tensorflow-eager-Lookahead"])
@each_wrapper
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_around_ours(path, wrapper, mode):
    check(create("SparseAdam", {}), "SparseAdam", {}, [wrapper], mode)


@pytest.mark.slow(but=["MovingAverage"])
@each_wrapper
def test_under_xla(wrapper):
    check(create("SparseAdam", {}), "SparseAdam", {}, [wrapper], "xla")


@pytest.mark.medium(but=["VariableClipping"])
@each_wrapper
def test_around_a_lazy_stock_optimizer(wrapper):
    check(stock.SGD(0.05), "SparseSGD", {}, [wrapper], "function")


@pytest.mark.medium(but=["Lookahead"])
@pytest.mark.parametrize("wrapper", ["MovingAverage", "Lookahead"])
def test_around_optimizers_that_move_every_row(wrapper):
    config = {"exact": True, "epsilon": 1e-3}
    check(create("SparseAdam", config), "SparseAdam", config, [wrapper], "function")
    check(stock.Adam(0.05, epsilon=1e-3), "SparseAdam", config, [wrapper], "function", sparse=0)


@pytest.mark.parametrize(
    ("wrappers", "mode"),
    [
        (["Lookahead", "MovingAverage"], "function"),
        (["Lookahead", "SWA"], "xla"),
        (["MovingAverage", "VariableClipping"], "eager"),
    ],
)
@pytest.mark.slow
def test_nested_around_accumulation(wrappers, mode):
    config = {"gradient_accumulation_steps": 2}
    if "VariableClipping" in wrappers:
        wrappers, config = wrappers[::-1], {}
    check(create("SparseAdam", config), "SparseAdam", config, wrappers, mode)


@pytest.mark.slow(but=["MovingAverage"])
@pytest.mark.parametrize("kind", ["MovingAverage", "use_ema"])
def test_the_average_is_the_dense_one_after_a_thousand_steps(kind):
    problem, config = Problem([(300, 3)], ids=3), {"use_ema": kind == "use_ema"}
    [table], optimizer = problem.variables(), create("SparseAdam", config)
    if kind == "MovingAverage":
        optimizer = tso.optimizers.MovingAverage(optimizer)
    step, average = stepper(optimizer, [table]), problem.initial[0].astype(float)
    for index in range(1000):
        step(problem.gradients())
        average += (1 if index == 0 and kind == "use_ema" else 0.01) * (table.numpy() - average)
    getattr(optimizer, "assign_average_vars", optimizer.finalize_variable_values)([table])
    assert_close([table], [average], 5e-6)


def test_num_updates_may_be_a_variable():
    count, w = tf.Variable(0), variable(np.float32(0))
    optimizer = tso.optimizers.MovingAverage(tso.optimizers.SparseSGD(1.0), num_updates=count)
    step = stepper(optimizer, [w])
    step([np.float32(-1)])
    count.assign(8)
    step([np.float32(-1)])
    optimizer.assign_average_vars([w])
    assert float(w.numpy()) == pytest.approx(0.5 * 0.9 + 0.5 * 2)
    assert optimizer.get_config()["num_updates"] == 8


@pytest.mark.medium(but=["SGD-MovingAverage"])
@pytest.mark.slow(but=["SparseSGD-Lookahead", "SGD-MovingAverage"])
@each_wrapper
@pytest.mark.parametrize("inner", [tso.optimizers.SparseSGD, stock.SGD])
def test_the_learning_rate_reaches_through(wrapper, inner):
    inner = inner(0.1)
    model = recommender()
    model.compile(tso.optimizers.SWA(wrap(wrapper, inner)), "mse")
    fit(model, 2, callbacks=[keras.callbacks.LearningRateScheduler(lambda _, lr: float(lr) / 2)])
    assert float(inner.learning_rate.numpy()) == pytest.approx(0.025)
    assert int(model.optimizer.iterations.numpy()) == int(inner.iterations.numpy()) == 12


@each_wrapper
def test_a_variable_may_get_its_first_gradient_late(wrapper):
    problem = Problem()
    variables, reference = problem.variables(), Dense(problem.oracle("SparseSGD", {}), wrapper)
    optimizer = wrap(wrapper, create("SparseSGD", {}))
    if KERAS_3:
        optimizer.build(variables)
    for _ in range(4):
        gradient = problem.gradients()[0]
        stepper(optimizer, variables[:1], "eager")([gradient])
        reference.step([gradient, None])
    problem.train(5, stepper(optimizer, variables, "eager"), reference.step)
    assert_close(variables, reference.oracle.weights)
    if hasattr(optimizer, "swap_weights"):
        optimizer.swap_weights()
        assert_close(variables, reference.average)


def test_clipping_over_axis_0_and_a_pattern_without_a_match():
    table = variable(np.full((4, 1), 1.0, "f"), "table")
    gradients = [([0], np.zeros((1, 1), "f"))]
    with pytest.raises(ValueError, match="'tabel'.*matches none"):
        stepper(tso.optimizers.VariableClipping("sgd", 1, {"tabel": 0}), [table], "eager")(
            gradients
        )
    with pytest.warns(UserWarning, match="axis 0 sweeps"):
        stepper(tso.optimizers.VariableClipping("sgd", 1, {"table": 0}), [table], "eager")(
            gradients
        )
    assert_same([table], [np.full((4, 1), 0.5)])


def test_reset_slots_reaches_through():
    problem = Problem()
    variables, optimizer = (
        problem.variables(),
        wrap("Lookahead", wrap("SWA", create("SparseAdam", {}))),
    )
    problem.train(4, stepper(optimizer, variables, "eager"))
    optimizer.reset_slots()
    assert not any(v.any() for v in stored(optimizer) if v.shape)


@keras_2_only
def test_a_non_legacy_optimizer_is_refused_with_its_twin():
    with pytest.raises(TypeError, match=r"legacy\.RMSprop"):
        tso.optimizers.Lookahead(keras.optimizers.RMSprop())
