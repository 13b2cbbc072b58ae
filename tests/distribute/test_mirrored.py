"""MirroredStrategy on two CPU devices of this process."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.distribute.training import (
    CASES,
    FITS,
    RESUMED,
    Run,
    assert_as_on_one_device,
    cases,
    through_deltas,
)
from tf_sparse_optim._host.keras_api import raw


@pytest.mark.slow(but=["exact_bags"])
@cases("loss_scaling exact_bags exact_twice", CASES)
def test_a_custom_loop_equals_one_device(strategy, name):
    replicas = Run(name, strategy).loop().results()
    assert len(replicas) == 2
    assert_as_on_one_device(replicas, name)


@cases("gradient_noise", FITS)
def test_fit_equals_one_device(strategy, name):
    assert_as_on_one_device(Run(name, strategy).fit().results(), name, "fit")


@pytest.mark.slow
@cases("keyed_exact", RESUMED)
def test_deltas_resume_on_every_replica(strategy, name, tmp_path):
    assert_as_on_one_device(through_deltas(name, tmp_path, *[lambda: strategy] * 2), name)


def test_the_maps_of_replicas_stay_equal(strategy):
    run = Run("keyed", strategy).loop()
    table = run.model.layers[0]
    table.remove(table.items()[0][:2]), table.assign([-5, -6, -7], np.ones((3, 4)))
    run.loop()
    assert table.statistics().evicted > 10
    for weight in table.weights:
        support.assert_same(*([copy.numpy()] for copy in raw(weight).values))


def test_eager_steps_equal_one_device(strategy):
    run = Run("exact", strategy, build=False)
    run.step = run.step.python_function
    assert_as_on_one_device(run.loop().results(), "exact")


def test_going_back_to_a_checkpoint_forgets_what_exact_mode_owed(strategy, tmp_path):
    run = Run("exact", strategy).loop(0, 3)
    saved = run.checkpoint.write(str(tmp_path / "step"))
    run.loop(3, 6).checkpoint.read(saved)
    assert_as_on_one_device(run.loop(3).results(), "exact")


def test_a_stock_optimizer_takes_over_from_exact_mode(strategy):
    def trained(under):
        run = Run("exact", under).loop(0, 3)
        with run.strategy.scope():
            run.optimizer = support.stock.SGD(0.1)
        run.step = tf.function(lambda t: run.strategy.run(run._step, (t,)), autograph=False)
        return [weight.numpy() for weight in run.loop(3).tables]

    support.assert_close(trained(strategy), trained(None), 1e-5)


def test_a_bfloat16_table_rounds_as_on_one_device(strategy):
    def trained(scope, copies):
        with scope.scope():
            layer = tso.layers.Embedding(4, 64, "ones", dtype="bfloat16")
            layer.build()
            optimizer = tso.optimizers.SparseSGD(1e-3)
            optimizer.build(layer.weights)

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(tf.constant([1, 3] * copies)))
            optimizer.apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights))

        tf.function(lambda: scope.run(step), autograph=False)()
        return [copy.numpy() for copy in scope.experimental_local_results(raw(layer.embeddings))]

    [expected] = trained(tf.distribute.get_strategy(), 2)
    assert 0 < (expected[1] != 1).sum() < 64
    support.assert_same(trained(strategy, 1), [expected] * 2)


def test_a_step_outside_run_is_refused(strategy):
    with strategy.scope():
        weights, optimizer = support.variable([1.0]), tso.optimizers.SparseSGD()
    with pytest.raises(RuntimeError, match="inside `strategy.run`"):
        optimizer.apply_gradients([(tf.ones([1]), weights)])
    assert weights.numpy() == 1


def test_a_variable_from_outside_the_scope_is_refused(strategy):
    weights = support.variable([1.0])
    with strategy.scope():
        optimizer = tso.optimizers.SparseSGD()
    with pytest.raises(ValueError, match="no copy on each replica.*scope"):
        strategy.run(lambda: optimizer.apply_gradients([(tf.ones([1]), weights)]))
    assert weights.numpy() == 1
