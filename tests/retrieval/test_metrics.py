"""The metrics against plain Python and scikit-learn."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.reference.search import at_k
from tests.retrieval.searching import table_of
from tests.support import KERAS_3, keras

NAMES = tso.metrics.__all__
IDS = st.sampled_from([0, 1, 2, 3, 4, -7, 2**62, 2**62 + 1])
QUERY = st.tuples(
    st.lists(IDS, max_size=6),
    st.lists(IDS | st.just(-1), min_size=5, max_size=5),
    st.integers(0, 3),
)


def expected(name, relevant, retrieved, k, weights=None):
    weights = np.ones(len(relevant)) if weights is None else weights
    each = [(at_k(a, b, k)[name], w) for a, b, w in zip(relevant, retrieved, weights) if len(a)]
    return sum(value * w for value, w in each) / (sum(w for _, w in each) or 1)


@hypothesis.given(st.lists(QUERY, min_size=1, max_size=6), st.integers(1, 5))
def test_equal_plain_python_in_every_form(queries, k):
    relevant, retrieved, weights = map(list, zip(*queries))
    ragged = tf.ragged.constant(relevant, tf.int64, 1)
    for name, form in zip(NAMES * 2, [relevant, ragged, ragged.to_tensor(-1), ragged.to_sparse()]):
        metric = getattr(tso.metrics, name)(k)
        metric.update_state(form, retrieved, weights)
        metric.update_state(relevant[:1], np.array(retrieved[:1]))
        both = relevant + relevant[:1], retrieved + retrieved[:1]
        assert float(metric.result()) == pytest.approx(expected(name, *both, k, [*weights, 1]))
        metric.reset_state()
        assert metric.result() == 0


def test_equal_scikit_learn():
    theirs, rng = pytest.importorskip("sklearn.metrics"), np.random.default_rng(0)
    scores, is_relevant = rng.random((50, 30)), rng.random((50, 30)) < 0.3
    ranked, labels = np.argsort(-scores), rng.integers(0, 30, 50)
    relevant, is_top = np.where(is_relevant, np.arange(30), -1), np.argsort(ranked) < 7
    for metric, given, value in [
        (tso.metrics.NDCGAtK(7), relevant, theirs.ndcg_score(is_relevant, scores, k=7)),
        (
            tso.metrics.RecallAtK(7),
            relevant,
            theirs.recall_score(is_relevant, is_top, average="samples"),
        ),
        (
            tso.metrics.HitRateAtK(7),
            labels,
            theirs.top_k_accuracy_score(labels, scores, k=7, labels=range(30)),
        ),
        (
            tso.metrics.MRRAtK(30),
            labels[:, None],
            theirs.label_ranking_average_precision_score(np.eye(30)[labels], scores),
        ),
    ]:
        assert float(metric(given, ranked)) == pytest.approx(value)


RNG = np.random.default_rng(1)
ROWS, QUERIES = (RNG.normal(size=(count, 3)).astype("f") for count in (12, 10))
RELEVANT = [RNG.permutation(12)[: RNG.integers(0, 4)].tolist() for _ in QUERIES]
RANKED = np.argsort(-QUERIES @ ROWS.T)


@pytest.mark.medium(but=["padded"])
@pytest.mark.parametrize("form", ["one", "padded", "ragged", "xla"])
def test_in_compile_and_saved(tmp_path, form):
    queries = keras.Input([3])
    model = keras.Model(queries, tso.layers.TopK(table_of(ROWS), 5)(queries)[1])
    metrics = [getattr(tso.metrics, name)(4) for name in NAMES]
    no_loss = {"loss": lambda _, ids: tf.zeros(tf.shape(ids)[:1])} if KERAS_3 else {}
    model.compile(metrics=metrics, jit_compile=form == "xla", **no_loss)
    relevant = [[i] for i in range(10)] if form == "one" else RELEVANT
    y = tf.ragged.constant(relevant, tf.int64)
    y = {"one": np.arange(10), "ragged": y}.get(form, y.to_tensor(-1))
    data = tf.data.Dataset.from_tensor_slices((QUERIES, y)).batch(4)
    found = model.evaluate(data, return_dict=True, verbose=0)
    for name, metric in zip(NAMES, metrics):
        assert found[metric.name] == pytest.approx(expected(name, relevant, RANKED, 4))
        again = keras.metrics.deserialize(keras.metrics.serialize(metric))
        assert (type(again), again.k, again.name) == (type(metric), 4, metric.name)


def test_replicas_add_up(strategy):
    with strategy.scope():
        metric = tso.metrics.NDCGAtK(4)
    padded = tf.ragged.constant(RELEVANT, tf.int64).to_tensor(-1)
    data = tf.data.Dataset.from_tensor_slices((padded, RANKED)).batch(9)

    @tf.function
    def update(batch):
        strategy.run(metric.update_state, batch)

    for batch in strategy.experimental_distribute_dataset(data):
        update(batch)
    assert float(metric.result()) == pytest.approx(expected("NDCGAtK", RELEVANT, RANKED, 4))


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 goes by the name.")
def test_early_stopping_knows_that_more_is_better():
    stock = keras.metrics.F1Score()
    assert tso.metrics.RecallAtK(3)._direction == getattr(stock, "_direction", "up")


def test_bad_input():
    metric, refused = tso.metrics.RecallAtK(2), tf.errors.InvalidArgumentError
    ids, marks = tf.constant([[7, 2]], tf.int64), np.eye(20, dtype=int)[[7]]
    for error, message, attempt in [
        (ValueError, "`k` must be at least 1", lambda: tso.metrics.MRRAtK(0)),
        (TypeError, "`y_true` must be integers", lambda: metric.update_state([1.0], [[1, 2]])),
        (TypeError, "retrieved ids", lambda: metric.update_state([1], [[0.9, 0.1]])),
        (ValueError, "at least 2 retrieved", lambda: metric.update_state([1], np.array([[1]]))),
        (ValueError, "at least 2 retrieved", lambda: metric.update_state([1], [[1]])),
        (ValueError, "for each query", lambda: metric.update_state([1, 2], [[1, 2]])),
        (TypeError, "retrieved ids", lambda: metric.update_state([1], (tf.ones([1, 2]), ids))),
        (TypeError, "keys_of", lambda: metric.update_state(["tea"], ids)),
        (refused, "`sample_weight`", lambda: metric.update_state([1], ids, [1, 2])),
        (refused, "zeros and ones", lambda: metric.update_state(marks, ids)),
        (refused, "zeros and ones", lambda: metric.update_state(tf.sparse.from_dense(marks), ids)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    assert metric.result() == 0
