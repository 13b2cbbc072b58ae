"""ParameterServerStrategy on real processes. Functions that are not tests run in the chief."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.distribute import tasks, wire
from tests.distribute.servers import SHARDS, cluster, coordinator
from tests.distribute.training import (
    CASES,
    FITS,
    IDS,
    RESUMED,
    Run,
    assert_as_on_one_device,
    cases,
    slots,
    through_deltas,
)
from tests.support import KERAS_3, keras, keras_2_only
from tf_sparse_optim import optimizers as ours


@pytest.fixture(scope="module")
def chief():
    with cluster(workers=1) as task:
        yield task


def train(name, how):
    shards = 1 if CASES[name].by_place else SHARDS
    run = getattr(Run(name, coordinator(shards)), how)()
    assert len(run.model.trainable_weights) == 3 * shards
    assert not hasattr(run.model.train_function, "changers"), "The noise outlived the fit."
    return run.results()


# Keras 2 itself refuses loss scaling here.
_NEED_NORMS = ["LAMB", "NovoGrad", "ConditionalGradient"]
_REFUSED = ["sliced"] if KERAS_3 else ["sliced", "loss_scaling", *_NEED_NORMS]


@keras_2_only
@pytest.mark.parametrize("name", _NEED_NORMS)
def test_a_rule_that_needs_a_norm_refuses_shards(chief, name):
    with pytest.raises(tasks.TaskError, match="is a shard, so .* leaves it whole"):
        chief(train, name, "loop")


@pytest.mark.slow(but=["swa_of_clipping"])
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


def reshard_deltas(name, directory, before, after):
    return through_deltas(name, directory, lambda: coordinator(before), lambda: coordinator(after))


@pytest.mark.medium
@cases("keyed_exact", RESUMED)
def test_deltas_load_with_another_number_of_shards(chief, name, tmp_path):
    found = chief(reshard_deltas, name, tmp_path, SHARDS, 1 if KERAS_3 else 3)
    assert_as_on_one_device(found, name)
    run = Run(name, build=False)
    assert run.checkpoints(tmp_path).restore()
    assert_as_on_one_device(run.loop(4).results(), name)


def edit_keys():
    table = (run := Run("keyed_exact", coordinator()).loop()).model.layers[0]
    assert len(run.model.weights) == 3 * SHARDS + 4 * SHARDS + 1
    return edited(table)


def edited(table):
    table.remove(table.items()[0][:2]), table.assign([-5, -6, -7], np.ones((3, 4)))
    return [*map(np.array, table.items()), table.size(), table.statistics()]


@pytest.mark.medium
def test_keys_are_sharded_and_can_be_edited(chief):
    support.assert_close(chief(edit_keys), edited(Run("keyed_exact").loop().model.layers[0]))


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
@cases("exact ema", ["keyed", "exact", "lean", "ema", "average_of_lookahead"])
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


def traffic(options):
    return wire.bytes_per_step(coordinator().strategy, coordinator(), **options)


@pytest.mark.medium(but=["exact"])
@wire.needs_counters
@pytest.mark.parametrize("options", [{}, {"exact": True}], ids=support.label)
def test_only_touched_rows_travel(chief, options):
    wire.assert_as_documented(chief(traffic, options))


@wire.needs_counters
@keras_2_only
@pytest.mark.slow
def test_the_traffic_of_a_sharded_map_is_as_documented(chief):
    plain, known, new = (chief(traffic, {"new_keys": n}) for n in (None, 0, wire.IDS // 2))
    for_a_key, for_a_new_one = (known - plain) / wire.IDS, (new - known) / (wire.IDS // 2)
    print(f"{for_a_key:.0f} bytes for a key, and {for_a_new_one:.0f} more for a new one")
    assert (for_a_key, for_a_new_one) == pytest.approx((190, 1250), rel=0.15)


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


def change_the_momentum():
    with coordinator().strategy.scope():
        layer, optimizer = tso.layers.Embedding(4, 2), ours.SparseSGD(momentum=0.5, exact=True)
        layer.build()
        optimizer.build(layer.trainable_weights)
    optimizer.momentum = 0.9
    pairs = [
        (tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0])), v) for v in layer.trainable_weights
    ]
    tf.function(lambda: coordinator().strategy.run(optimizer.apply_gradients, (pairs,)))()


def test_exact_mode_refuses_a_change_of_momentum(chief):
    with pytest.raises(tasks.TaskError, match="ValueError: .*cannot follow a change"):
        chief(change_the_momentum)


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


@pytest.mark.medium
def test_a_server_without_the_library_is_named(native):
    with cluster(workers=1, bare=("ps", 1)) as chief:
        with pytest.raises(tasks.TaskError, match="/job:ps/task:1 has not loaded the native lib"):
            chief(train, "SparseAdam", "loop")
        assert_as_on_one_device(chief(train, "tensorflow_path", "loop"), "tensorflow_path")
