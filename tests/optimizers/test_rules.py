"""Each rule against the float64 oracle and against Keras 3."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.reference.optimizers import RULES
from tests.support import (
    PLAIN,
    VARIANTS,
    Problem,
    arguments,
    assert_close,
    assert_same,
    cases,
    create,
    keras,
    keras_2_only,
    keras_3_only,
    state,
    stepper,
    stock,
    values,
    variable,
)
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer

pytestmark = pytest.mark.filterwarnings("ignore:LAMB, on")

SHAPES = [(12, 65), (9,), (6, 2, 3), (7, 1), (), (5,), (3, 7)]


def test_every_optimizer_has_an_oracle_and_a_case():
    classes = dict(inspect.getmembers(tso.optimizers, inspect.isclass))
    rules = {name for name, cls in classes.items() if issubclass(cls, SparseOptimizer)}
    assert rules == set(RULES) == {name for name, _ in VARIANTS}


@cases(VARIANTS)
def test_matches_the_oracle(path, name, config):
    problem = Problem(SHAPES, sparse=4)
    variables, oracle = problem.variables(), problem.oracle(name, config)
    optimizer = create(name, config)
    problem.train(8, stepper(optimizer, variables, "eager"), oracle.step)
    assert_close(variables, oracle.weights, 2e-5)
    if not (name == "LAMB" and config):  # Its weight decay moves every row, as in Addons.
        assert_same([v[-1] for v in values(variables[:4])], [w[-1] for w in problem.initial[:4]])
    assert int(optimizer.iterations.numpy()) == 8


@pytest.mark.slow(but=["native-*-", "tensorflow-SparseAdam-"])
@cases(VARIANTS)
def test_float64_is_float64_throughout(path, name, config):
    problem = Problem(dtype=np.float64)
    variables, oracle = problem.variables(), problem.oracle(name, config)
    problem.train(5, stepper(create(name, config), variables, "eager"), oracle.step)
    assert_close(variables, oracle.weights, 1e-11)


@pytest.mark.slow(but=["SparseAdam-*rowwise"])
@cases(
    [
        *(pytest.param(*case, marks=pytest.mark.slow) for case in PLAIN),
        *(VARIANTS[-1], VARIANTS[17], VARIANTS[12], VARIANTS[22]),
    ]
)
def test_under_xla(name, config):
    problem = Problem()
    variables, oracle = problem.variables(), problem.oracle(name, config)
    problem.train(6, stepper(create(name, config), variables, "xla"), oracle.step)
    assert_close(variables, oracle.weights, 2e-5)


@pytest.mark.medium(
    but=[
        "native-SparseAdadelta-epsilon",
        "native-SparseAdamax-",
        "native-SparseRMSprop-centered",
        "native-SparseSGD-",
        "tensorflow-SparseAdagrad-",
        "tensorflow-SparseSGD-",
    ]
)
@keras_3_only
@cases([case for case in VARIANTS if case[0].startswith("Sparse")])
def test_dense_gradients_give_the_numbers_of_keras_3(path, name, config):
    cls = getattr(keras.optimizers, name.removeprefix("Sparse"))
    if config.keys() - inspect.signature(cls).parameters.keys():
        pytest.skip("Keras has no such variant.")
    problem = Problem(sparse=0)
    ours, theirs = problem.variables(), problem.variables()
    optimizer, twin = create(name, config), cls(**arguments(name, config))
    problem.train(6, stepper(optimizer, ours, "eager"), stepper(twin, theirs, "eager"))
    assert_close(ours, values(theirs), 2e-5)
    assert_close(state(optimizer), values(state(twin)), 2e-4)
    assert [v.name for v in state(optimizer)][:6] == [v.name for v in state(twin)][:6]


@keras_3_only
@cases([case for case in PLAIN if case[0].startswith("Sparse")])
def test_defaults_are_those_of_keras_3(name, config):
    theirs = getattr(keras.optimizers, name.removeprefix("Sparse"))().get_config()
    ours = getattr(tso.optimizers, name)().get_config()
    assert {**ours, "name": ""}.items() >= {**theirs, "name": ""}.items()


@keras_2_only
@cases([case for case in VARIANTS if case[0].startswith("Sparse") and case[0] != "SparseAdamW"])
def test_slots_are_those_of_the_legacy_class(name, config):
    cls = getattr(stock, name.removeprefix("Sparse"))
    if config.keys() - inspect.signature(cls).parameters.keys():
        pytest.skip("Keras has no such variant.")
    variables, ours, theirs = Problem().variables(), create(name, config), cls(**config)
    ours.build(variables)
    theirs._create_all_weights(variables)
    assert ours.get_slot_names() == theirs.get_slot_names()
    assert [w.name.split("/")[-1] for w in ours.weights] == [
        w.name.split("/")[-1] for w in theirs.weights
    ]


@pytest.mark.slow(but=["native-*", "tensorflow-SparseAdam-"])
@cases([case for case in PLAIN if case[0] != "LAMB"])  # It sweeps, as in Addons.
def test_idle_rows_and_their_slots_keep_their_bits(path, name, config):
    problem = Problem([(12, 7)])
    variables, optimizer = (
        problem.variables(),
        create(name, {"weight_decay": None if name == "COCOB" else 0.1, **config}),
    )
    step = stepper(optimizer, variables, "eager")
    step([(np.arange(12), problem.normal((12, 7)))])
    tables = [v for v in variables + state(optimizer) if v.shape[:1] == (12,)]
    before = values(tables)
    step([(np.array([[3, 3], [3, 3]]), problem.normal((2, 2, 7)))])
    step([(np.zeros(0, int), problem.normal((0, 7)))])
    assert_same([np.delete(t, 3, 0) for t in values(tables)], [np.delete(t, 3, 0) for t in before])
    assert not np.array_equal(values(variables)[0][3], before[0][3])


@pytest.mark.parametrize(
    ("correction", "step", "size"),
    [("global", 1, 1.0), ("global", 11, 0.48), ("global", 100_000, 3.16), ("per_row", 11, 1.0)],
)
def test_size_of_a_rows_first_step(path, correction, step, size):
    table, optimizer = (
        variable(np.zeros((2, 1), "f")),
        create("SparseAdam", {"bias_correction": correction}),
    )
    optimizer.iterations.assign(step - 1)
    stepper(optimizer, [table], "eager")([([0], [[1.0]])])
    assert -table.numpy()[0, 0] / 0.05 == pytest.approx(size, abs=0.005)


@pytest.mark.slow(
    but=[
        "native-bfloat16-SparseAdam-",
        "native-float16-SparseAdagrad-",
        "tensorflow-float16-SparseSGD-",
    ]
)
@cases(PLAIN)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_variables_have_float32_slots(path, name, config, dtype):
    """Tiny and zero gradients once threw float16 weights from 1 to -25, or made them NaN."""
    problem = Problem([(4, 3)], dtype=tf.as_dtype(dtype).as_numpy_dtype)
    problem.initial = [np.ones_like(problem.initial[0])]
    variables, oracle = problem.variables(), problem.oracle(name, config)
    optimizer = create(name, config)
    gradients = [(np.arange(3), np.array([[1e-4] * 3, [0] * 3, [1] * 3]).astype(problem.dtype))]
    stepper(optimizer, variables, "eager")(gradients)
    oracle.step(gradients)
    assert_close(variables, oracle.weights, 2**-7 if dtype == "bfloat16" else 2**-10)
    assert all(v.dtype == "float32" for v in state(optimizer) if len(v.shape) == 2)


@cases([(name, {"epsilon": 1e-60}) for name in ("SparseAdam", "SparseAdamax", "SparseRMSprop")])
def test_an_epsilon_below_float32_gives_no_nan(path, name, config):
    w = variable(np.ones(3, "f"))
    stepper(create(name, config), [w], "eager")([np.zeros(3, "f")])
    assert_same([w], [np.ones(3)])


def test_ftrl_stays_put_at_a_rate_of_zero(path):
    w = variable(np.ones(3, "f"))
    optimizer = tso.optimizers.SparseFtrl(0.0, l2_regularization_strength=0.1, beta=0.1)
    stepper(optimizer, [w], "eager")([np.ones(3, "f")])
    assert_same([w], [np.ones(3)])


def test_centered_rmsprop_survives_a_constant_gradient(path):
    w = variable(np.ones(64, "f"))
    step = stepper(create("SparseRMSprop", {"centered": True, "rho": 0.3}), [w])
    for _ in range(40):
        step([np.linspace(50, 900, 64, dtype="f")])
    assert np.isfinite(w.numpy()).all()
