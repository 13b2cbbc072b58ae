"""Workers that race or die on parameter servers. Functions that are not tests run in the chief."""

import time

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.distribute import tasks
from tests.distribute.servers import cluster, coordinator
from tests.distribute.training import on_path
from tf_sparse_optim import optimizers as ours

ROWS, WIDTH, ROUNDS = 64, 512, 25
_kept = {}
RACERS = {
    "fused": lambda: ours.SparseSGD(1.0),
    "tensorflow_path": lambda: ours.SparseSGD(1.0),
    "accumulation": lambda: ours.SparseSGD(2.0, gradient_accumulation_steps=2),
    "wrappers": lambda: ours.Lookahead(
        ours.VariableClipping(ours.SparseSGD(1.0), 1e9, {"table": [1]}), 2, slow_step_size=1
    ),
}


@pytest.fixture(scope="module")
def chief_of_two():
    with cluster(workers=2) as task:
        yield task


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
    dispatcher = coordinator()
    with dispatcher.strategy.scope():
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
            dispatcher.schedule(steps)
    dispatcher.join()
    return support.values(held)


@pytest.mark.medium
@pytest.mark.parametrize("name", RACERS)
def test_two_workers_lose_no_update(chief_of_two, name):
    np.testing.assert_array_equal(chief_of_two(race, name), 4 * ROUNDS)


def finish_while(look):
    """Has the chief look, again and again, until the workers are done."""
    while not coordinator().done():
        look()
        time.sleep(0.02)


def race_in_exact_mode(native):
    """Each step adds 1 to a fifth of the rows, once momentum has run out, whatever their order."""
    dispatcher = coordinator()
    with dispatcher.strategy.scope():
        layer = tso.layers.Embedding(ROWS, WIDTH, "zeros")
        layer.build()
        optimizer = ours.SparseSGD(0.5, momentum=0.5, exact=True)
        optimizer.build(layer.trainable_weights)

    @tf.autograph.experimental.do_not_convert
    def step(i, size):
        with tf.GradientTape() as tape:
            loss = -size * sum(tf.reduce_sum(layer(tf.range(i % 5 + j, ROWS, 10))) for j in (0, 5))
        variables = layer.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    steps = burst(step)
    with on_path(native):
        for sizes in ([1.0] * 4, [0.0]):
            for size in sizes:
                dispatcher.schedule(steps, (tf.constant(size),))
            finish_while(layer.get_weights)
        return layer.embeddings.numpy()


@pytest.mark.medium
@pytest.mark.parametrize("native", [True, False])
def test_two_workers_lose_no_update_in_exact_mode(chief_of_two, native):
    np.testing.assert_allclose(chief_of_two(race_in_exact_mode, native), 4 * ROUNDS / 5, rtol=1e-5)


def race_with_an_average():
    dispatcher = coordinator(shards=1)
    with dispatcher.strategy.scope():
        table = tf.Variable(tf.zeros([ROWS, WIDTH]))
        optimizer = ours.SWA(ours.SparseSGD(1.0), average_period=1)
        optimizer.build([table])

    def add_one(_):
        slices = tf.IndexedSlices(-tf.ones(table.shape), tf.range(ROWS))
        optimizer.apply_gradients([(slices, table)])

    steps = burst(tf.autograph.experimental.do_not_convert(add_one))
    for _ in range(2):
        dispatcher.schedule(steps)
    finish_while(optimizer.catch_up)
    optimizer.swap_weights()
    return table.numpy()


@pytest.mark.medium
def test_catching_up_during_steps_leaves_an_average_right(chief_of_two):
    np.testing.assert_allclose(chief_of_two(race_with_an_average), ROUNDS + 0.5, rtol=1e-5)


def race_with_noise():
    dispatcher, noise = coordinator(shards=1), tso.callbacks.GradientNoise(1, 0, seed=0)
    with dispatcher.strategy.scope():
        weights, optimizer = tf.Variable(tf.zeros([ROWS, WIDTH])), ours.SparseSGD(1.0)
        optimizer.build([weights])

    def add_noise(_):
        [noisy] = noise.apply([tf.zeros(weights.shape)], [weights], optimizer)
        optimizer.apply_gradients([(noisy, weights)])

    steps = burst(tf.autograph.experimental.do_not_convert(add_noise))
    for _ in range(4):
        dispatcher.schedule(steps)
    dispatcher.join()
    return weights.numpy().var()


def test_workers_draw_noise_of_their_own(chief_of_two):
    assert chief_of_two(race_with_noise) == pytest.approx(4 * ROUNDS, rel=0.05)  # Six sigma.


def stall_during_a_turn():
    """Returns once a worker is stuck in its turn. Only the first to get there sticks."""
    dispatcher = coordinator()

    def stall(weights):
        is_first = arrivals.assign_add(1) == 1
        return tf.while_loop(lambda _: is_first, lambda w: [w + 0.0], [weights])[0]

    with dispatcher.strategy.scope():
        arrivals, weights = tf.Variable(0), tf.Variable(0.0, constraint=stall)
        optimizer = ours.SparseSGD(1.0)
        optimizer.build([weights])

    def step():
        dispatcher.strategy.run(lambda: optimizer.apply_gradients([(tf.constant(-1.0), weights)]))

    dispatcher.schedule(tf.function(step, autograph=False))
    while arrivals.numpy() == 0:
        time.sleep(0.05)
    _kept["arrivals"] = arrivals


def count_arrivals():
    coordinator().join()
    return _kept["arrivals"].numpy()


@pytest.mark.medium
def test_a_worker_that_dies_gives_up_its_turn():
    addresses = tasks.addresses(chief=1, worker=1, ps=1)
    with tasks.Task(addresses, "ps") as server, tasks.Task(addresses, "chief") as chief:
        with tasks.Task(addresses, "worker") as killed:
            tasks.results([server.begin(tasks.serve), killed.begin(tasks.serve)])
            chief(stall_during_a_turn)
        with tasks.Task(addresses, "worker") as restarted:
            restarted(tasks.serve)
            assert chief(count_arrivals) == 2


def race_for_keys():
    """Each step adds 1 to the rows of 8 keys that stay, and of 8 that nobody has seen before."""
    dispatcher = coordinator()
    with dispatcher.strategy.scope():
        (table := tso.layers.KeyedEmbedding(300, 2, "zeros")).build()
        (optimizer := ours.SparseSGD(1.0)).build(weights := table.trainable_weights)

    @tf.autograph.experimental.do_not_convert
    def step(i, first):
        old = tf.range(8, dtype=tf.int64)
        with tf.GradientTape() as tape:
            keys = tf.concat([old, old + first + 8 * tf.cast(i, tf.int64)], 0)
            loss = -tf.reduce_sum(table(keys, training=True))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    steps = burst(step)
    for first in range(1000, 5000, 1000):
        dispatcher.schedule(steps, (tf.constant(first, tf.int64),))
    dispatcher.join()
    return *map(np.array, table.items()), table.statistics()


@pytest.mark.slow
def test_two_workers_admit_each_key_once(chief_of_two):
    keys, rows, statistics = chief_of_two(race_for_keys)
    assert len(set(keys)) == 300 and statistics == (8 + 32 * ROUNDS, 8 + 32 * ROUNDS - 300, 0)
    np.testing.assert_array_equal(rows.T, [np.where(keys < 8, 4 * ROUNDS, 1)] * 2)
