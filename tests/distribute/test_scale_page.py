"""What the manual says of memory and of the examples of clusters."""

import math
import re

import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.distribute import tasks

PAGE = (support.ROOT / "docs/memory.md").read_text()
LINES = re.findall(r"^\| (`.*\)`) \| ([\dd +]+) \| (\d+) \|$", PAGE, re.MULTILINE)
SIZES = [(call, *sizes) for calls, *sizes in LINES for call in re.findall("`(.*?)`", calls)]
ROWS = 1237  # No other variable has so many.


def bytes_per_row(call, width):
    """Of all variables that building creates, those that `optimizer.variables` omits included."""
    table, created = tso.layers.Embedding(ROWS, width), []
    table.build()

    def record(create, **arguments):
        created.append(create(**arguments))
        return created[-1]

    with tf.variable_creator_scope(record):
        eval(call, dict(vars(tso.optimizers))).build(table.trainable_weights)
    return sum(math.prod(v.shape[1:]) * v.dtype.size for v in created if v.shape[:1] == [ROWS])


@pytest.mark.parametrize(("call", "formula", "at_64"), SIZES)
def test_bytes_per_row(call, formula, at_64):
    for width in (5, 64):
        assert bytes_per_row(call, width) == eval(formula.replace("d", f"*{width}"))
    assert bytes_per_row(call, 64) == int(at_64)


def test_every_optimizer_is_listed():
    listed = {call.split("(")[0] for call, *_ in SIZES}
    others = {name for name in tso.optimizers.__all__ if name.endswith("LearningRate")}
    assert listed == set(tso.optimizers.__all__) - {"load_addons_checkpoint", *others}


def run_example(*flags):
    # Reading the output to its end also waits for every process that the example has started.
    return support.run_python("-m", "examples.distributed_movielens", *flags, timeout=550).stdout


@support.keras_3_only
@pytest.mark.slow
def test_the_example_trains_shards_and_stops_its_cluster(tmp_path):
    pytest.importorskip("tf_keras")
    tasks.require_private_network()
    flags = ["--buckets=65536", "--width=4", "--epochs=1", "--learning_rate=0.01"]
    with tasks.Task() as task:
        report = task(run_example, *flags, f"--checkpoint={tmp_path}/model")
    assert set(re.findall(r"crosses/embeddings/part_.*/job:ps.*task:(\d)", report)) == {"0", "1"}
    error, baseline = map(float, re.findall(r"\d\.\d{3}", report.split("Test RMSE")[1])[:2])
    assert error < 0.95 < baseline and (tmp_path / "model.index").exists()


def run_workers():
    return support.run_python("-m", "examples.cluster_ranking", "--epochs=1", timeout=550).stdout


@support.keras_3_only
@pytest.mark.slow
def test_the_example_splits_a_table_and_serves_it_in_one_process():
    tasks.require_private_network()
    with tasks.Task() as task:
        report = task(run_workers)
    error, baseline = map(float, re.findall(r"\d\.\d{3}", report.split("test RMSE")[1])[:2])
    assert re.search("movies +split by row", report) and error < 0.95 < baseline
