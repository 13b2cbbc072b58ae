"""ParameterServerStrategy on real processes. Functions that are not tests run in the chief."""

import contextlib
import functools
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.distribute import tasks, wire
from tests.distribute.training import (
    CASES,
    FITS,
    IDS,
    Run,
    assert_as_on_one_device,
    cases,
    on_path,
    slots,
)
from tests.support import KERAS_3, keras, keras_2_only
from tf_sparse_optim import optimizers as ours

pytestmark = pytest.mark.cluster

SHARDS = 1 if KERAS_3 else 2  # Keras 3 has no sharded variables.
_kept = {}


@functools.cache
def _coordinator():
    def partitioner(shape, dtype):
        return [min(_kept["shards"], shape[0])] + [1] * (len(shape) - 1)

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver, None if KERAS_3 else partitioner)
    return tf.distribute.coordinator.ClusterCoordinator(strategy)


def coordinator(shards=SHARDS):
    """The chief's one coordinator, under which new variables get so many shards."""
    _kept["shards"] = shards
    return _coordinator()


@contextlib.contextmanager
def cluster(workers, bare=None):
    """A chief, with two servers and these workers. The task `bare` does not import the package."""
    addresses = tasks.addresses(chief=1, worker=workers, ps=2)
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(tasks.Task(addresses, job, i)).begin(tasks.serve, (job, i) != bare)
            for job in ("ps", "worker")
            for i in range(len(addresses[job]))
        ]
        chief = stack.enter_context(tasks.Task(addresses, "chief"))
        tasks.results(started)
        yield chief


@pytest.fixture(scope="module")
def chief():
    with cluster(workers=1) as task:
        yield task


@pytest.fixture(scope="module")
def chief_of_two():
    with cluster(workers=2) as task:
        yield task


def train(name, how):
    shards = 1 if CASES[name].by_place else SHARDS
    run = getattr(Run(name, coordinator(shards)), how)()
    assert len(run.model.trainable_weights) == 3 * shards
    assert not hasattr(run.model.train_function, "changers"), "The noise outlived the fit."
    return run.results()


# Keras 2 itself refuses loss scaling here.
_REFUSED = ["sliced"] if KERAS_3 else ["sliced", "loss_scaling"]


@cases(
    "exact_tensorflow_path swa_of_clipping crossbar",
    [name for name in CASES if name not in _REFUSED],
)
def test_a_custom_loop_equals_the_unsharded_run(chief, name):
    assert_as_on_one_device(chief(train, name, "loop"), name)


@keras_2_only
@cases("gradient_noise ema", FITS)
def test_fit_equals_the_unsharded_run(chief, name):
    assert_as_on_one_device(chief(train, name, "fit"), name, "fit")


def reshard(name, path):
    run = Run(name, coordinator(2)).loop(0, 3)
    run.checkpoint.write(path)
    run.loop(3, 6).checkpoint.read(path)  # Exact mode now owes steps that never happened.
    rewound = run.loop(3).results()
    run = Run(name, coordinator(3), build=False)
    run.checkpoint.read(path).assert_consumed()
    assert len(run.tables[0].variables) == 3
    return rewound, slots(run), run.loop(3).results()


@keras_2_only
@cases("exact", ["exact", "lean", "ema", "average_of_lookahead"])
def test_a_checkpoint_of_two_shards_loads_with_three(chief, name, tmp_path):
    rewound, loaded, resumed = chief(reshard, name, str(tmp_path / "step"))
    assert len(loaded) >= 2
    support.assert_close(loaded, slots(Run(name).loop(0, 3)))
    assert_as_on_one_device(rewound, name)
    assert_as_on_one_device(resumed, name)


def tend(is_sharded):
    run = Run("average_of_lookahead", coordinator() if is_sharded else None).loop(0, 2)
    run.optimizer.assign_average_vars(run.tables)
    run.optimizer.reset_slots(run.tables[0], IDS[:4])
    return [*support.values(run.tables), *slots(run)]


@keras_2_only
def test_averages_and_resets_take_a_sharded_table(chief):
    support.assert_close(chief(tend, True), tend(False))


def scatter_from_the_chief():
    with coordinator().strategy.scope():
        table = support.variable(np.ones([4, 2], "f"))
    tso.ops.scatter_add(table, [3, 0, 3], 2.0)
    tso.ops.scatter_update(table, [1], [[7.0, 8.0]])
    return table.numpy().tolist()


def test_the_chief_scatters_eagerly(chief):
    assert chief(scatter_from_the_chief) == [[3, 3], [7, 8], [1, 1], [5, 5]]


ROWS, WIDTH, ROUNDS = 64, 512, 25
RACERS = {
    "fused": lambda: ours.SparseSGD(1.0),
    "tensorflow_path": lambda: ours.SparseSGD(1.0),
    "accumulation": lambda: ours.SparseSGD(2.0, gradient_accumulation_steps=2),
    "wrappers": lambda: ours.Lookahead(
        ours.VariableClipping(ours.SparseSGD(1.0), 1e9, {"table": [1]}), 2, slow_step_size=1
    ),
}


def burst(step):
    """A function that calls `step(i, *arguments)` for ROUNDS values of `i`, without a pause."""

    @tf.function(autograph=False)
    def steps(*arguments):
        def body(i):
            coordinator().strategy.run(step, (i, *arguments))
            return [i + 1]

        tf.while_loop(lambda i: i < ROUNDS, body, [0])

    return steps


def race(name):
    """Both workers add 1 to all of a table and of a dense variable, as fast as they can."""
    cluster = coordinator()
    with cluster.strategy.scope():
        held = [support.variable(np.zeros([ROWS, WIDTH], "f"), n) for n in ("table", "dense")]
        tables, dense = (getattr(variable, "variables", [variable]) for variable in held)
        optimizer = RACERS[name]()
        optimizer.build([*tables, *dense])

    @tf.autograph.experimental.do_not_convert
    def add_one(_):
        pairs = [(tf.IndexedSlices(-tf.ones(v.shape), tf.range(v.shape[0])), v) for v in tables]
        optimizer.apply_gradients(pairs + [(-tf.ones(v.shape), v) for v in dense])

    steps = burst(add_one)
    with on_path(native=name != "tensorflow_path"):
        for _ in range(4):
            cluster.schedule(steps)
    cluster.join()
    return support.values(held)


@pytest.mark.parametrize("name", RACERS)
def test_two_workers_lose_no_update(chief_of_two, name):
    np.testing.assert_array_equal(chief_of_two(race, name), 4 * ROUNDS)


def race_in_exact_mode(native):
    """Each step adds 1 to a fifth of the rows, once momentum has run out, whatever their order."""
    cluster = coordinator()
    with cluster.strategy.scope():
        layer = tso.layers.Embedding(ROWS, WIDTH, "zeros")
        layer.build()
        optimizer = ours.SparseSGD(0.5, momentum=0.5, exact=True)
        optimizer.build(layer.trainable_weights)

    @tf.autograph.experimental.do_not_convert
    def step(i, size):
        with tf.GradientTape() as tape:
            loss = -size * tf.reduce_sum(layer(tf.range(i % 5, ROWS, 5)))
        variables = layer.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    steps = burst(step)
    with on_path(native):
        for sizes in ([1.0] * 4, [0.0]):
            for size in sizes:
                cluster.schedule(steps, (tf.constant(size),))
            cluster.join()
        return layer.embeddings.numpy()


@pytest.mark.parametrize("native", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_two_workers_lose_no_update_in_exact_mode(chief_of_two, native):
    np.testing.assert_allclose(chief_of_two(race_in_exact_mode, native), 4 * ROUNDS / 5, rtol=1e-5)


def stall_during_a_turn():
    """Returns once a worker is stuck in its turn. Only the first to get there sticks."""
    cluster = coordinator()

    def stall(weights):
        is_first = arrivals.assign_add(1) == 1
        return tf.while_loop(lambda _: is_first, lambda w: [w + 0.0], [weights])[0]

    with cluster.strategy.scope():
        arrivals, weights = tf.Variable(0), tf.Variable(0.0, constraint=stall)
        optimizer = ours.SparseSGD(1.0)
        optimizer.build([weights])

    def step():
        cluster.strategy.run(lambda: optimizer.apply_gradients([(tf.constant(-1.0), weights)]))

    cluster.schedule(tf.function(step, autograph=False))
    while arrivals.numpy() == 0:
        time.sleep(0.05)
    _kept["arrivals"] = arrivals


def count_arrivals():
    coordinator().join()
    return _kept["arrivals"].numpy()


def test_a_worker_that_dies_gives_up_its_turn():
    addresses = tasks.addresses(chief=1, worker=1, ps=1)
    with tasks.Task(addresses, "ps") as server, tasks.Task(addresses, "chief") as chief:
        with tasks.Task(addresses, "worker") as killed:
            tasks.results([server.begin(tasks.serve), killed.begin(tasks.serve)])
            chief(stall_during_a_turn)
        with tasks.Task(addresses, "worker") as restarted:
            restarted(tasks.serve)
            assert chief(count_arrivals) == 2


def traffic(options):
    return wire.bytes_per_step(coordinator().strategy, coordinator(), **options)


@wire.needs_counters
@pytest.mark.parametrize("options", [{}, {"exact": True}], ids=support.label)
def test_only_touched_rows_travel(chief, options):
    wire.assert_as_documented(chief(traffic, options))


def noise_on_shards():
    with coordinator().strategy.scope():
        table, optimizer = tf.Variable(tf.zeros([200, 50])), ours.SparseSGD(1.0)
    noise, shards = tso.callbacks.GradientNoise(eta=4, seed=0), table.variables

    @tf.autograph.experimental.do_not_convert
    def step():
        zeros = [tf.IndexedSlices(tf.zeros([198, 50]), tf.range(198) % 99)] * 2
        optimizer.apply_gradients(zip(noise.apply(zeros, shards, optimizer), shards))

    coordinator().schedule(tf.function(lambda: coordinator().strategy.run(step), autograph=False))
    coordinator().join()
    return np.array(support.values(shards))


@keras_2_only
def test_each_shard_draws_its_own_noise_once(chief):
    noise = chief(noise_on_shards)
    np.testing.assert_allclose(noise[:, :99].var(axis=(1, 2)), 4, rtol=0.08)
    assert abs(np.corrcoef(noise.reshape(2, -1))[0, 1]) < 0.06
    assert not noise[:, 99].any()


def attempt(what):
    with coordinator().strategy.scope():
        constraint = keras.constraints.MaxNorm(axis=0) if what == "constraint" else None
        table = tf.Variable(tf.ones([4, 2]), name="table", constraint=constraint)
        optimizer = {
            "constraint": ours.SparseSGD,
            "single_rate": lambda: ours.VariationalSGD(1, 1, use_single_learning_rate=True),
            "norm": lambda: ours.VariableClipping(ours.SparseSGD(), 1.0, {"table": [0]}),
            "sliced": lambda: tso.puma.SlicedTraining("sgd"),
        }[what]()
        optimizer.apply_gradients([(tf.ones([2, 2]), shard) for shard in table.variables])


@keras_2_only
@pytest.mark.parametrize(
    ("what", "cure"),
    [
        ("constraint", "`axis=1`"),
        ("single_rate", "use_single_learning_rate=False"),
        ("norm", "Use axis 1"),
        ("sliced", "MultiWorkerMirroredStrategy"),
    ],
)
def test_what_needs_a_whole_table_refuses_a_shard(chief, what, cure):
    with pytest.raises(tasks.TaskError, match=f"ValueError: .*{cure}"):
        chief(attempt, what)


def trace_for_two_gpus():
    """Tracing needs no GPU: it is enough that the strategy has counted two on each worker."""
    strategy = coordinator().strategy
    with strategy.scope():
        weights, optimizer = tf.Variable(0.0), ours.SparseSGD()
        optimizer.build([weights])

    def step():
        strategy.run(lambda: optimizer.apply_gradients([(tf.constant(1.0), weights)]))

    gpus = ["/device:GPU:0", "/device:GPU:1"]
    with mock.patch.multiple(strategy.extended, _num_gpus_per_worker=2, _compute_devices=gpus):
        tf.function(step, autograph=False).get_concrete_function()


def test_a_worker_with_several_gpus_is_refused(chief):
    with pytest.raises(tasks.TaskError, match="ValueError: .*one worker for each GPU"):
        chief(trace_for_two_gpus)


def create_under_a_partitioner(create):
    extended = coordinator().strategy.extended
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    with (
        mock.patch.object(extended, "_variable_partitioner", partitioner),
        coordinator().strategy.scope(),
    ):
        support.recommender(layer=tso.layers.Embedding) if create == "table" else ours.SparseSGD()


@support.keras_3_only
def test_keras_3_is_told_to_use_keras_2_for_fit_and_for_shards(chief):
    with pytest.raises(tasks.TaskError, match="`fit` does not run.*TF_USE_LEGACY_KERAS=1"):
        chief(train, "SparseAdam", "fit")
    for create in ("table", "optimizer"):
        with pytest.raises(tasks.TaskError, match="sharded variables.*TF_USE_LEGACY_KERAS=1"):
            chief(create_under_a_partitioner, create)


def test_a_server_without_the_library_is_named(native):
    with cluster(workers=1, bare=("ps", 1)) as chief:
        with pytest.raises(tasks.TaskError, match="/job:ps/task:1 has not loaded the native lib"):
            chief(train, "SparseAdam", "loop")
        assert_as_on_one_device(chief(train, "tensorflow_path", "loop"), "tensorflow_path")
