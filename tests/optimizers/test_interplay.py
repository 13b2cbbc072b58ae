"""Where two features meet, or someone else touches a variable, the numbers stay the dense ones."""

import signal
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.optimizers.test_exact import table_of
from tests.support import (
    KERAS_3,
    Problem,
    assert_close,
    assert_same,
    create,
    dense,
    keras,
    keras_2_only,
    keras_3_only,
    state,
    stepper,
    stock,
    to_tensorflow,
    values,
    variable,
)
from tf_sparse_optim._host.keras_api import raw

pytestmark = pytest.mark.everywhere

O = tso.optimizers  # noqa: E741
each_mode = pytest.mark.parametrize("mode", ["eager", "function"])


def on_rows(*rows, size=1.0):
    return [[([row], np.float32([[size]]))] for row in rows]


def averaged(optimizer, table):
    getattr(optimizer, "assign_average_vars", optimizer.finalize_variable_values)([table])
    return table.numpy().ravel()


# Stale reads.

READS = {
    "an eager op": lambda table: tf.add(table, 0),
    "a reduction": lambda table: tf.reduce_sum(table, axis=()),
    "a product": lambda table: tf.matmul(table, tf.eye(7, dtype=table.dtype)),
    "a slice": lambda table: table[:],
    "a gather": lambda table: tf.gather(table, tf.range(12)),
    "gather_nd": lambda table: tf.gather_nd(table, tf.range(12)[:, None]),
    "an argument": lambda table: tf.function(lambda given: given + 0)(table),
    "a traced gather": lambda table: tf.function(lambda: tf.gather(table, tf.range(12)))(),
}


@pytest.mark.parametrize("read", READS)
def test_any_read_of_an_exact_table_is_the_dense_one(path, read):
    problem, config = Problem([(12, 7)]), {"exact": True}
    layer, oracle = table_of(problem.initial[0]), problem.oracle("SparseAdam", config)
    problem.train(4, stepper(create("SparseAdam", config), layer.weights, "eager"), oracle.step)
    assert_close([READS[read](raw(layer.embeddings))], oracle.weights)


def test_an_eager_step_in_exact_mode_leaves_idle_rows_behind():
    """What hears every read must not hear a tape, or each step would sweep."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    layer, optimizer = tso.layers.Embedding(3, 1, "ones"), O.SparseSGD(0.5, 0.5, exact=True)
    for row in (1, 2, 2):
        with tf.GradientTape() as tape:
            rows = layer(tf.constant([row]))
        optimizer.apply_gradients(zip(tape.gradient(rows, layer.weights), layer.weights))
    behind = tf.raw_ops.ReadVariableOp(resource=raw(layer.embeddings).handle, dtype=tf.float32)
    assert (behind[1], layer.get_weights()[0][1]) == (0.5, 0.125)


@keras_2_only
def test_a_slot_that_is_asked_for_stays_up_to_date():
    table = variable(np.zeros((2, 1), "f"))
    optimizer = O.Lookahead(inner := O.MovingAverage(O.SparseSGD(1), 0.5), 99)
    step = stepper(optimizer, [table])
    for gradients in on_rows(0, 1, 1, 1, size=-10):
        step(gradients)
    assert (average := inner.get_slot(table, "average")).numpy()[0] == 9.375
    step(gradients)
    assert tf.reduce_sum(average, 1)[0] == 9.6875


# Writes that others miss.

AVERAGES = {
    "use_ema": lambda: O.SparseSGD(1, use_ema=True, ema_momentum=0.9),
    "overwriting": lambda: O.SparseSGD(
        1, use_ema=True, ema_momentum=0.9, ema_overwrite_frequency=4
    ),
    "MovingAverage": lambda: O.MovingAverage(O.SparseSGD(1), 0.9),
    "SWA": lambda: O.SWA(O.SparseSGD(1), 0, 2),
}
WRITERS = {
    "Lookahead": lambda inner: O.Lookahead(inner, 3),
    "VariableClipping": lambda inner: O.VariableClipping(inner, 1.0, {"table": [0]}),
    "SlicedTraining": lambda inner: tso.puma.SlicedTraining(inner, 3, 4, weight_range=4, seed=1),
}


@pytest.mark.filterwarnings("ignore:.*axis 0 sweeps")
@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("writer", WRITERS)
def test_an_inner_average_sees_what_a_wrapper_writes(writer, average):
    results = []
    for is_dense in (False, True):
        table = variable(np.ones((3, 1), "f"), "table")
        optimizer = WRITERS[writer](inner := AVERAGES[average]())
        for gradients in on_rows(0, *[1] * 6):
            stepper(optimizer, [table], "eager")(
                dense(gradients, [table.numpy()]) if is_dense else gradients
            )
        results.append(averaged(inner, table))
    assert_close(*results)
    if (writer, average) == ("Lookahead", "use_ema"):
        assert results[0][0] == pytest.approx(0.20476, abs=1e-5)


WRITES = {
    "assign": lambda table: table.assign(np.full((3, 1), 5, "f")),
    "traced": lambda table: tf.function(lambda: table.assign_add(tf.fill([3, 1], 5.0)))(),
    "scatter": lambda table: raw(table).scatter_max(tf.IndexedSlices(5.0, tf.range(3))),
    "a slice": lambda table: raw(table)[:].assign(tf.fill([3, 1], 5.0)),
    "ours": lambda table: tso.ops.scatter_update(table, [0, 1, 2], 5.0),
    "an optimizer": lambda table: stepper(O.SparseSGD(1), [table])([np.full((3, 1), -5, "f")]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_an_average_sees_what_a_user_writes(write, is_reloaded, tmp_path):
    table, optimizer = variable(np.zeros((3, 1), "f")), AVERAGES["use_ema"]()
    for gradients in on_rows(*[0] * 5, size=0):
        stepper(optimizer, [table], "eager")(gradients)
    if is_reloaded:
        saved = tf.train.Checkpoint(optimizer=optimizer, table=table).write(tmp_path / "c")
        table, optimizer = variable(np.ones((3, 1), "f")), AVERAGES["use_ema"]()
        optimizer.build([table])
        tf.train.Checkpoint(optimizer=optimizer, table=table).read(saved)
    WRITES[write](table)
    stepper(optimizer, [table])(gradients)
    assert_close([averaged(optimizer, table)], [[0.5] * 3])


def test_an_older_trace_of_another_optimizer_is_followed_with_a_warning():
    table, optimizer = variable(np.zeros((3, 1), "f")), AVERAGES["MovingAverage"]()
    (older := stepper(O.SparseSGD(1), [table]))(*on_rows(1, size=0))
    stepper(optimizer, [table], "eager")(*on_rows(0, size=0))
    with pytest.warns(UserWarning, match="traced before the optimizer was built"):
        older(*on_rows(1, size=-5))
    stepper(optimizer, [table], "eager")(*on_rows(0, size=0))
    assert_close([averaged(optimizer, table)], [[0, 0.5, 0]])


# Changed hyperparameters.

CHANGES = [
    ("SparseAdam", {}, "beta_1", 0.5),
    ("SparseAdam", {}, "beta_2", 0.9),
    ("SparseAdamW", {"weight_decay": 0.1}, "weight_decay", 2.0),
    ("SparseSGD", {"momentum": 0.9, "nesterov": True}, "momentum", 0.3),
    ("SparseSGD", {"momentum": 0.9}, "momentum", 0.0),
    ("SparseRMSprop", {"momentum": 0.5}, "rho", 0.5),
]


@pytest.mark.parametrize(("name", "config", "setting", "value"), CHANGES)
@pytest.mark.parametrize("exact", [False, True])
@each_mode
@pytest.mark.sampled
def test_a_change_between_steps_does_as_in_the_host(
    path, name, config, setting, value, exact, mode
):
    problem, config = Problem([(12, 7)]), {**config, "exact": exact}
    layer, oracle = table_of(problem.initial[0]), problem.oracle(name, config)
    step = stepper(optimizer := create(name, config), layer.weights, mode)
    problem.train(4, step, oracle.step)
    if KERAS_3 and mode == "function":
        with pytest.warns(UserWarning, match=f"`{setting}` is fixed in the steps that are traced"):
            setattr(optimizer, setting, value)
        problem.train(2, step, oracle.step)
        step = stepper(optimizer, layer.weights, mode)
    else:
        setattr(optimizer, setting, value)
    oracle.config[setting] = value
    problem.train(4, step, oracle.step)
    assert_close(layer.weights, oracle.weights)
    assert optimizer.get_config()[setting] == getattr(optimizer, setting) == value


def test_decay_may_begin_late_in_exact_mode():
    layer, optimizer = table_of(np.ones((2, 1), "f")), O.SparseSGD(1.0, exact=True)
    for optimizer.weight_decay in (None, 0.5):
        stepper(optimizer, layer.weights, "eager")(*on_rows(0, size=0))
    assert_same(layer.weights, [[[0.5], [0.5]]])


@keras_3_only
def test_nadam_keeps_its_product_when_beta_1_changes():
    problem, optimizers = Problem(sparse=0), [create("SparseNadam", {}), stock.Nadam(0.05)]
    variables = [problem.variables() for _ in optimizers]
    for beta in (0.9, 0.5):
        for optimizer in optimizers:
            optimizer.beta_1 = beta
        problem.train(3, *(stepper(*pair, "eager") for pair in zip(optimizers, variables)))
    assert_close(variables[0], values(variables[1]))


@keras_2_only
@pytest.mark.parametrize("how", ["set_value", "assign", "in the graph", "through a wrapper"])
def test_the_ways_of_keras_2_to_set_a_hyperparameter(how):
    w, inner = variable(np.zeros(1, "f")), O.SparseSGD(1.0, 0.5)
    (step := stepper(optimizer := O.SWA(inner), [w]))([np.ones(1, "f")])
    {
        "set_value": lambda: keras.backend.set_value(inner.momentum, 0.25),
        "assign": lambda: inner.momentum.assign(0.25),
        "in the graph": tf.function(lambda: inner.momentum.assign(tf.constant(0.25))),
        "through a wrapper": lambda: setattr(optimizer, "momentum", 0.25),
    }[how]()
    step([np.ones(1, "f")])
    assert (w.numpy(), inner.get_config()["momentum"]) == (-2.25, 0.25)


@pytest.mark.filterwarnings("ignore:.*can change at any time")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", ["variable", "function"])
def test_a_hyperparameter_may_be_a_variable_or_a_function(path, kind, exact):
    problem, beta = Problem([(12, 7)]), tf.Variable(0.75)
    layer = table_of(problem.initial[0])
    oracle = problem.oracle("LazyAdam", {"beta_1": 0.75, "exact": exact})
    optimizer = O.LazyAdam(0.05, beta if kind == "variable" else lambda: beta, exact=exact)
    problem.train(3, step := stepper(optimizer, layer.weights), oracle.step)
    beta.assign(0.25), oracle.config.update(beta_1=0.25)
    problem.train(3, step, oracle.step)
    assert_close(layer.weights, oracle.weights)
    assert optimizer.get_config()["beta_1"] == 0.25
    assert not any(held is beta for held in state(optimizer))


@pytest.mark.parametrize(
    ("setting", "value"), [("momentum", 0.5), ("use_ema", True), ("momentum", 2)]
)
def test_a_change_that_cannot_work_is_refused(setting, value):
    optimizer = O.SparseSGD()
    optimizer.build([variable(np.ones(1, "f"))])
    with pytest.raises(ValueError, match=setting):
        setattr(optimizer, setting, value)
    assert not getattr(optimizer, setting)


# A variable absent from a call.

PERIODIC = {
    "accumulation": (lambda: O.SparseSGD(1, gradient_accumulation_steps=2), -1),
    "Lookahead": (lambda: O.Lookahead(O.SparseSGD(1), 2), -1),
    "overwriting": (lambda: O.SparseSGD(1, use_ema=True, ema_overwrite_frequency=2), -2),
    "clipped": (lambda: O.VariableClipping(PERIODIC["accumulation"][0](), 0.5, {"b": []}), -0.5),
}


@pytest.mark.parametrize("kind", PERIODIC)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.filterwarnings("ignore:.*under XLA")
@pytest.mark.sampled
def test_a_periodic_step_reaches_a_variable_that_its_call_leaves_out(path, kind, shape, mode):
    a, b = variable(np.zeros(1, "f"), "a"), variable(np.zeros(shape, "f"), "b")
    make, expected = PERIODIC[kind]
    (optimizer := make()).build([a, b])
    gradient = ([0], np.float32([[2]])) if len(shape) == 2 else np.full(shape, 2, "f")
    stepper(optimizer, [a, b], mode)([np.ones(1, "f"), gradient])
    for _ in range(3):
        stepper(optimizer, [a], mode)([np.ones(1, "f")])
        assert_close([b], [expected])


@keras_2_only
def test_a_trace_that_knows_too_few_variables_warns():
    a, b, gradients = variable(np.zeros(1, "f")), variable(np.zeros(1, "f")), [np.ones(1, "f")]
    (first := stepper(optimizer := PERIODIC["accumulation"][0](), [a]))(gradients)
    stepper(optimizer, [b])(gradients)
    with pytest.warns(UserWarning, match="optimizer.build"):
        first(gradients)


# State from elsewhere.


def continue_from(theirs, ours, hand_over, problem):
    variables = problem.variables(), problem.variables()
    problem.train(3, stepper(theirs, variables[0], "eager"))
    ours.build(variables[1])
    hand_over()
    for source, target in zip(*variables):
        target.assign(source)
    problem.train(4, *(stepper(*pair, "eager") for pair in zip((theirs, ours), variables)))
    for pair in zip((theirs, ours), variables):
        pair[0].finalize_variable_values(pair[1])
    assert_close(variables[1], values(variables[0]), 2e-5)


@keras_3_only
@pytest.mark.parametrize(
    "options",
    [
        {"use_ema": True},
        {"use_ema": True, "ema_overwrite_frequency": 5},
        {"gradient_accumulation_steps": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("through", ["set_weights", "a file"])
def test_state_of_stock_keras_3_goes_on_as_there(options, through):
    theirs, ours, store = stock.SGD(0.1, 0.5, **options), O.SparseSGD(0.1, 0.5, **options), {}
    hand_over = {
        "set_weights": lambda: ours.set_weights(values(state(theirs))),
        "a file": lambda: (theirs.save_own_variables(store), ours.load_own_variables(store)),
    }
    continue_from(theirs, ours, hand_over[through], Problem(sparse=0))


@keras_3_only
def test_a_stock_sum_reaches_rows_that_the_last_call_leaves_out():
    table, options = variable(np.zeros((2, 1), "f")), {"gradient_accumulation_steps": 2}
    theirs, ours = stock.SGD(1.0, **options), O.SparseSGD(1.0, **options)
    stepper(theirs, [table], "eager")([np.float32([[2], [0]])])
    ours.build([table]), ours.set_weights(values(state(theirs)))
    stepper(ours, [table])(*on_rows(1))
    assert_same([table], [[[-1], [-0.5]]])


@keras_2_only
@pytest.mark.parametrize("shapes", [[(4, 3), (4, 3)], [(4, 3), (5,)]], ids=str)
def test_state_of_keras_2s_default_adam_goes_on_as_there(shapes):
    theirs, ours = keras.optimizers.Adam(0.05, jit_compile=False), O.SparseAdam(0.05)
    continue_from(
        theirs, ours, lambda: ours.set_weights(values(theirs.variables)), Problem(shapes, 0)
    )


def test_state_of_another_shape_changes_nothing():
    problem, optimizer = Problem(), O.SparseAdam()
    optimizer.build(problem.variables())
    before = values(state(optimizer))
    with pytest.raises(ValueError, match="got|wrong shapes"):
        optimizer.set_weights([*(w + 1 for w in before[:-1]), np.ones(9, "f")])
    assert_same(state(optimizer), before)


# Subclasses.


class Doubling(O.SparseAdam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(tf.math.scalar_mul(2.0, gradient), variable, learning_rate)

    def _resource_apply_dense(self, grad, var, apply_state=None):
        return super()._resource_apply_dense(2 * grad, var, apply_state)

    def _resource_apply_sparse(self, grad, var, indices):
        return O.SparseAdam._resource_apply_sparse(self, 2 * grad, var, indices)


@pytest.mark.filterwarnings("ignore:.*update of its own")
@pytest.mark.parametrize("more", [{}, {"exact": True}, {"use_ema": True}], ids=str)
@each_mode
def test_an_override_of_the_update_is_called_once_under_all_options(path, more, mode):
    problem, config = Problem(), {"epsilon": 0.5, "weight_decay": 0.2, **more}
    variables, oracle = (
        problem.variables(),
        problem.oracle("SparseAdam", {**config, "clipvalue": 1, "loss_scale_factor": 0.5}),
    )
    optimizer = Doubling(0.05, clipvalue=0.5, **config)
    problem.train(4, stepper(optimizer, variables, mode), oracle.step)
    optimizer.finalize_variable_values(variables)
    assert_close(variables, oracle.average if "use_ema" in more else oracle.weights)


@each_mode
def test_addons_decoupled_weight_decay_extends_ours(mode):
    addons = pytest.importorskip("tensorflow_addons").optimizers
    extend = addons.extend_with_decoupled_weight_decay
    extended = [extend(O.SparseAdagrad), extend(stock.Adagrad)]
    w = variable(np.ones(1, "f"))
    stepper(extend(O.LazyAdam)(weight_decay=0.5, learning_rate=0), [w], mode)([np.ones(1, "f")])
    assert_same([w], [[0.5]])
    variables = [(problem := Problem()).variables() for _ in extended]
    problem.train(4, *(stepper(cls(0.1), each, mode) for cls, each in zip(extended, variables)))
    assert_close(variables[0], values(variables[1]))


# Half a step.


def test_a_refused_exact_step_writes_nothing(path):
    problem, optimizer = Problem(), O.SparseAdamW(0.1, 0.5, exact=True)
    variables = [table_of(problem.initial[0]).embeddings, problem.variables()[1]]
    problem.train(2, step := stepper(optimizer, variables))
    optimizer.learning_rate = 2.0
    before = values(variables + state(optimizer))
    with pytest.raises(tf.errors.InvalidArgumentError, match="weight_decay < 1"):
        problem.train(1, step)
    assert_same(variables + state(optimizer), before)


@pytest.mark.parametrize("during", ["a read", "a lookup", "a step"])
def test_ctrl_c_between_two_writes_repeats_and_loses_nothing(during, monkeypatch, request):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    problem, config = Problem([(12, 7)]), {"exact": True, "weight_decay": 0.5}
    layer, oracle = table_of(problem.initial[0]), problem.oracle("SparseAdam", config)
    problem.train(
        3, step := stepper(create("SparseAdam", config), layer.weights, "eager"), oracle.step
    )
    scatter = tf.raw_ops.ResourceScatterUpdate

    def interrupted(**arguments):
        monkeypatch.setattr(tf.raw_ops, "ResourceScatterUpdate", scatter)
        scatter(**arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(tf.raw_ops, "ResourceScatterUpdate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        {
            "a read": layer.get_weights,
            "a lookup": lambda: layer(tf.range(12)),
            "a step": lambda: problem.train(1, oracle.step, step),
        }[during]()
    assert_close(layer.weights, oracle.weights)


# Exports, and Keras's own variables.


@pytest.mark.filterwarnings("ignore:.*an exported step")
@pytest.mark.parametrize("config", [{}, {"exact": True}, {"use_ema": True}], ids=str)
def test_an_exported_training_step_holds_stock_ops(native, config, tmp_path):
    module, problem = tf.Module(), Problem([(12, 7)])
    module.table, module.optimizer = (
        table_of(problem.initial[0]).embeddings,
        create("SparseAdam", config),
    )
    module.optimizer.build([module.table])
    module.held = [raw(v) for v in (module.table, *state(module.optimizer))]
    [gradient], oracle = problem.gradients(), problem.oracle("SparseAdam", config)

    @tf.function(input_signature=[], autograph=False)
    def step():
        module.optimizer.apply_gradients([(to_tensorflow(gradient), module.table)])
        return raw(module.table).read_value()

    module.step = step
    step()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Keras 2 loads no")
        tf.saved_model.save(module, str(tmp_path))
    assert b"Tso" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    oracle.step([gradient]), oracle.step([gradient])
    assert_close([loaded.step()], oracle.weights)


@keras_3_only
@pytest.mark.parametrize("wrap", [lambda same: same, O.Lookahead])
def test_a_float8_scale_under_accumulation_is_the_stock_one(wrap):
    seen = []
    for optimizer in (stock.SGD, lambda **options: wrap(O.SparseSGD(**options))):
        w, scale = variable(np.zeros(2, "f")), variable(np.ones(2, "f"))
        scale.overwrite_with_gradient = True
        step = stepper(optimizer(gradient_accumulation_steps=2), [w, scale])
        for value in ([5, 1], [2, 3], [0.5, 4], [0.25, 2]):
            step([np.ones(2, "f"), np.float32(value)])
            seen.append(scale.numpy())
    assert_same(seen[4:], seen[:4])


@keras_3_only
def test_format_1_had_no_accumulator_for_a_float8_scale():
    w, scale = variable(np.zeros(2, "f")), variable(np.ones(2, "f"))
    scale.overwrite_with_gradient = True
    (optimizer := O.SparseSGD(gradient_accumulation_steps=2)).build([w, scale])
    saved = [np.ones(v.shape, v.dtype) for v in state(optimizer)[:-1]]
    optimizer.load_own_variables({str(i): value for i, value in enumerate(saved)})
    assert_same(state(optimizer), [*saved, np.zeros(2)])
