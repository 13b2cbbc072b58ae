"""MultiWorkerMirroredStrategy on two processes. Functions that are not tests run in those."""

import contextlib
import functools
import os
import signal

import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.distribute import tasks, wire
from tests.distribute.training import (
    CASES,
    FITS,
    IDS,
    RESUMED,
    TARGETS,
    Run,
    assert_as_on_one_device,
    cases,
    through_deltas,
)

strategy = functools.cache(tf.distribute.MultiWorkerMirroredStrategy)


def join():
    strategy()


@contextlib.contextmanager
def two_workers():
    cluster = tasks.addresses(worker=2)
    with tasks.Task(cluster, "worker", 0) as first, tasks.Task(cluster, "worker", 1) as second:
        tasks.results([first.begin(join), second.begin(join)])
        yield [first, second]


@pytest.fixture(scope="module")
def workers():
    with two_workers() as both:
        yield both


def on_all(workers, function, *arguments):
    return tasks.results([worker.begin(function, *arguments) for worker in workers])


def train(name, how):
    [results] = getattr(Run(name, strategy()), how)().results()
    return results


@pytest.mark.slow(but=["keyed"])
@cases("stock_embedding keyed", CASES)
def test_a_custom_loop_equals_one_device(workers, name):
    assert_as_on_one_device(on_all(workers, train, name, "loop"), name)


def resume_from_deltas(name, directory):
    return through_deltas(name, directory, strategy, strategy)[0]


@pytest.mark.medium
@cases("keyed_exact", RESUMED)
def test_the_chief_saves_deltas_for_all(workers, name, tmp_path):
    assert_as_on_one_device(on_all(workers, resume_from_deltas, name, tmp_path), name)
    assert len(os.listdir(tmp_path)) == 4


@support.keras_2_only
@cases("write_noise", FITS)
def test_fit_equals_one_device(workers, name):
    assert_as_on_one_device(on_all(workers, train, name, "fit"), name, "fit")


def fit_with_stock_sgd():
    with strategy().scope():
        model = support.recommender(rows=31)
        model.compile("sgd", "mse")
    model.fit(IDS, TARGETS, verbose=0)


@support.keras_3_only
def test_fit_is_refused_while_keras_3_cannot_run_it(workers):
    with pytest.raises(
        tasks.TaskError, match="MultiWorkerStrategy, write a custom loop.*TF_USE_LEGACY_KERAS=1"
    ):
        on_all(workers, train, "SparseAdam", "fit")
    with pytest.raises(tasks.TaskError, match="PerReplica"):
        on_all(workers, fit_with_stock_sgd)


def build_a_bfloat16_table():
    with strategy().scope():
        tso.layers.Embedding(4, 2, dtype="bfloat16").build()


def test_a_bfloat16_table_is_refused(workers):
    with pytest.raises(tasks.TaskError, match="ValueError: .*Use a float32 table"):
        on_all(workers, build_a_bfloat16_table)


def traffic():
    return wire.bytes_per_step(strategy())


@wire.needs_counters
def test_only_touched_rows_travel(workers):
    wire.assert_as_documented(on_all(workers, traffic)[0])


def train_until_killed(directory):
    run, index = Run("exact", strategy()), strategy().cluster_resolver.task_id
    run.loop(0, 3).checkpoint.write(f"{directory}/{index}/step")
    run.loop(3, 5)
    if index == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def resume(directory):
    run = Run("exact", strategy(), build=False)
    run.checkpoint.read(f"{directory}/0/step")
    [results] = run.loop(start=int(run.optimizer.iterations.numpy())).results()
    return results


@pytest.mark.medium
def test_a_killed_worker_resumes_to_the_unbroken_weights(tmp_path):
    with two_workers() as (first, second):
        first.begin(train_until_killed, tmp_path)
        with pytest.raises(EOFError):
            second(train_until_killed, tmp_path)
    with two_workers() as restarted:
        assert_as_on_one_device(on_all(restarted, resume, tmp_path), "exact")
