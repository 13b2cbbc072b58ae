"""The options of every optimizer, against the oracle."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import (
    PLAIN,
    Problem,
    arguments,
    assert_close,
    assert_same,
    cases,
    create,
    dense,
    keras,
    keras_3_only,
    label,
    state,
    stepper,
    stored,
    values,
    variable,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*under XLA")

SCHEDULE = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)
OPTIONS = [
    {"clipnorm": 0.5},
    {"clipvalue": 0.3},
    {"global_clipnorm": 0.7},
    {"weight_decay": 0.5, "learning_rate": SCHEDULE},
    {"loss_scale_factor": 8.0, "clipnorm": 0.5},
    {"gradient_accumulation_steps": 3, "global_clipnorm": 0.7, "weight_decay": 0.1},
    {"use_ema": True, "ema_momentum": 0.8},
    {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3},
    {"use_ema": True, "ema_overwrite_frequency": 2, "gradient_accumulation_steps": 2},
]


def check_option(config, mode, name="SparseSGD"):
    problem = Problem()
    config = {"momentum": 0.5, **config} if name == "SparseSGD" else config
    variables, oracle = problem.variables(), problem.oracle(name, config)
    optimizer = create(name, config)
    problem.train(13, stepper(optimizer, variables, mode), oracle.step)
    assert_close(variables, oracle.weights)
    assert int(np.asarray(optimizer.iterations)) == oracle.steps
    optimizer.finalize_variable_values(variables)
    assert_close(variables, oracle.average if config.get("use_ema") else oracle.weights)


@pytest.mark.medium(but=["native-eager-clipnorm", "native-eager-clipvalue"])
@pytest.mark.slow(but=["native-eager-*", "tensorflow-function-gradient_accumulation_steps*"])
@pytest.mark.parametrize("config", OPTIONS, ids=label)
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_option(path, config, mode):
    check_option(config, mode)


@pytest.mark.slow(but=["gradient_accumulation_steps*"])
@pytest.mark.parametrize("config", OPTIONS[2::3], ids=label)
def test_option_under_xla(config):
    check_option(config, "xla", "SparseAdam")


@keras_3_only
@pytest.mark.parametrize("config", OPTIONS, ids=label)
def test_the_oracle_means_what_keras_3_does(config):
    problem = Problem(sparse=0)
    variables, oracle = problem.variables(), problem.oracle("SparseAdam", config)
    optimizer = keras.optimizers.Adam(**arguments("Adam", config))
    problem.train(7, stepper(optimizer, variables, "eager"), oracle.step)
    assert_close(variables, oracle.weights, 2e-5)


@pytest.mark.slow(but=["native-SparseAdam*-", "native-SparseSGD-", "tensorflow-SparseAdagrad-"])
@cases([case for case in PLAIN if case[0] != "COCOB"])  # It has neither.
def test_weight_decay_follows_the_schedule_and_the_exclusions(path, name, config):
    rate = next(iter(arguments(name, {})))
    config = {**config, "weight_decay": 0.5, rate: SCHEDULE}
    problem = Problem([(6, 2), (6, 2), (3,)], sparse=2)
    variables, oracle = problem.variables(), problem.oracle(name, config)
    optimizer = create(name, config)
    optimizer.exclude_from_weight_decay([variables[1]], ["v2"])
    oracle.undecayed = {1, 2}
    problem.train(4, stepper(optimizer, variables, "eager"), oracle.step)
    assert_close(variables, oracle.weights, 2e-5)


def test_kinds_of_gradient_may_alternate_while_accumulating(path):
    problem, config = Problem(), {"gradient_accumulation_steps": 2}
    variables, oracle = problem.variables(), problem.oracle("SparseAdam", config)
    step = stepper(create("SparseAdam", config), variables, "eager")
    for is_dense in (True, False, False, True, False, False):
        gradients = problem.gradients()
        gradients = dense(gradients, problem.initial) if is_dense else gradients
        step(gradients)
        oracle.step(gradients)
    assert_close(variables, oracle.weights)


@pytest.mark.slow(but=["native-function-global_clipnorm", "tensorflow-xla-"])
@pytest.mark.parametrize("clip", [{}, {"global_clipnorm": 1.0}, {"clipvalue": 0.5}], ids=label)
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_skip_nonfinite(path, clip, mode):
    problem = Problem()
    config = {"skip_nonfinite": True, "weight_decay": 0.1, "bias_correction": "per_row", **clip}
    variables, oracle = problem.variables(), problem.oracle("SparseAdam", config)
    optimizer = create("SparseAdam", config)
    step = stepper(optimizer, variables, mode)
    for bad in (np.nan, 0.0, np.inf, -np.inf):
        gradients = problem.gradients()
        gradients[0][1][2, 3] = gradients[1][4] = bad
        step(gradients)
        oracle.step(gradients)
    assert_close(variables, oracle.weights)
    assert int(optimizer.skipped_rows) == oracle.skipped == 6


@pytest.mark.slow(but=["native-SparseAdam-", "tensorflow-SparseFtrl-"])
@cases(PLAIN)
def test_reset_slots_clears_nans(path, name, config):
    problem = Problem()
    config = {**config, "use_ema": True, "gradient_accumulation_steps": 2}
    variables, optimizer, fresh = problem.variables(), create(name, config), create(name, config)
    fresh.build(variables)
    step = stepper(optimizer, variables, "eager")
    for _ in range(3):
        step([(np.array([1, 2]), np.full((2, 7), np.nan, "f")), np.full(5, np.nan, "f")])
    optimizer.reset_slots(variables[0], rows=[1, 1])
    tables = [(a, b) for a, b in zip(stored(optimizer), stored(fresh)) if a.shape == (12, 7)]
    assert_same([a[1] for a, _ in tables], [b[1] for _, b in tables])
    assert any(np.isnan(a[2]).all() for a, _ in tables)
    optimizer.reset_slots()
    slots = [(a, b) for a, b in zip(stored(optimizer), stored(fresh)) if len(a.shape)]
    assert_same([a for a, _ in slots], [b for _, b in slots])


@pytest.mark.medium(but=["native-function"])
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_a_row_wise_constraint_leaves_idle_rows(path, mode):
    problem = Problem([(12, 7)])
    table = variable(problem.initial[0], constraint=keras.constraints.MaxNorm(1.0, axis=1))
    oracle = problem.oracle("SparseAdam", {})
    oracle.constraints[0] = lambda w: w / np.maximum(np.linalg.norm(w, axis=1, keepdims=True), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        problem.train(4, stepper(create("SparseAdam", {}), [table], mode), oracle.step)
    assert_close([table], oracle.weights)


def test_any_other_constraint_sweeps_and_says_so_once():
    problem = Problem([(12, 7)])
    table = variable(problem.initial[0], "table", keras.constraints.MaxNorm(1.0))
    with pytest.warns(UserWarning, match=r"'table'.*MaxNorm\(axis=1\)") as caught:
        problem.train(3, stepper(create("SparseAdam", {}), [table], "eager"))
    assert len(caught) == 1
    assert np.linalg.norm(table.numpy(), axis=0).max() == pytest.approx(1, abs=1e-5)
    assert (table.numpy()[-1] != problem.initial[0][-1]).all()


def test_a_variable_listed_twice_gets_the_sum(path):
    problem = Problem([(12, 7), (12, 7), (12, 7)], sparse=2)
    for count in (2, 3):
        [table], oracle = problem.variables()[:1], problem.oracle("SparseAdam", {})
        gradients = problem.gradients()[:count]
        stepper(create("SparseAdam", {}), [table] * count, "eager")(gradients)
        oracle.step([sum(dense(gradients, problem.initial)), None, None])
        assert_close([table], oracle.weights[:1])


@pytest.mark.medium(but=["native-function"])
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_bfloat16_keeps_steps_that_are_below_its_last_place(path, mode):
    table = variable(np.ones((3, 4096)).astype(tf.bfloat16.as_numpy_dtype))
    step = stepper(tso.optimizers.SparseSGD(1e-4), [table], mode)
    for _ in range(100):
        step([([1], np.ones((1, 4096), "f"))])
    means = table.numpy().astype(float).mean(axis=1)
    np.testing.assert_allclose(means, [1, 0.99, 1], atol=3e-4)


@pytest.mark.slow(but=["lookahead"])
@pytest.mark.parametrize("kind", ["lookahead", "overwrite"])
def test_periodic_writes_keep_small_steps_of_bfloat16_too(kind):
    moved = []
    for dtype in (np.float32, tf.bfloat16.as_numpy_dtype):
        table = variable(np.ones((2, 8192)).astype(dtype))
        optimizer = {
            "lookahead": lambda: tso.optimizers.Lookahead(tso.optimizers.SparseSGD(1e-4), 5, 0.3),
            "overwrite": lambda: tso.optimizers.SparseSGD(
                1e-4, use_ema=True, ema_momentum=0.9, ema_overwrite_frequency=5
            ),
        }[kind]()
        step = stepper(optimizer, [table])
        for _ in range(100):
            step([([1], np.ones((1, 8192), "f"))])
        moved.append(1 - table.numpy().astype(float).mean(axis=1))
    np.testing.assert_allclose(moved[1], moved[0], rtol=0.05)


def test_bfloat16_slots_follow_a_slow_average(path):
    """Rounded to nearest, a second moment with beta_2 = 0.999 would stall far below its mean."""
    w, optimizer = (
        variable(np.zeros((2, 2048), "f")),
        tso.optimizers.SparseAdam(slot_dtype="bfloat16"),
    )
    step = stepper(optimizer, [w])
    for _ in range(700):
        step([([0], np.ones((1, 2048), "f"))])
    assert state(optimizer)[-1].dtype == "bfloat16"
    assert state(optimizer)[-1].numpy()[0].astype(float).mean() == pytest.approx(
        1 - 0.999**700, 0.01
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_both_paths_round_alike(native, monkeypatch, dtype):
    results = []
    for switch in "10":
        monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", switch)
        problem = Problem([(12, 65), (40, 33)], dtype=tf.as_dtype(dtype).as_numpy_dtype)
        variables = problem.variables()
        optimizer = tso.optimizers.SparseSGD(0.25, 0.5, slot_dtype="bfloat16")
        problem.train(5, stepper(optimizer, variables, "eager"))
        results.append([v.astype("f") for v in values(variables + state(optimizer))])
    assert_same(*results)


@pytest.mark.parametrize(
    ("name", "config", "share"),
    [
        ("SparseAdam", {}, 2.0),
        ("SparseAdagrad", {"rowwise": True}, 1 / 64),
        ("SparseAdam", {"rowwise": True, "slot_dtype": "bfloat16"}, 0.5 + 1 / 64),
    ],
    ids=label,
)
def test_size_of_the_state(name, config, share):
    table, optimizer = variable(np.zeros((100, 64), "f")), create(name, config)
    optimizer.build([table])
    assert sum(v.nbytes for v in values(state(optimizer)) if v.shape) == share * 100 * 64 * 4
