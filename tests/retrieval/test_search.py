"""`TopK`'s arithmetic against a float64 search."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.reference import search as oracle
from tests.retrieval.searching import assert_best, keyed_of, table_of
from tests.support import assert_same
from tf_sparse_optim._table import search
from tf_sparse_optim.layers import TopK

KINDS = ("normal", "norms", "near ties", "duplicates", "spikes", "negative", "rising")


def vectors(rng, kind, count, width):
    x = rng.normal(size=(count, width))
    if kind == "norms":
        x *= 10 ** rng.uniform(-15, 15, (count, 1)) * (rng.random((count, 1)) > 0.05)
    elif kind == "near ties":
        x = x[0] + 1e-4 * x
    elif kind == "duplicates":
        x = x[rng.integers(0, min(count, 7), count)]
    elif kind == "spikes":  # One element takes the whole range of the codes.
        x[:, 0] = 300
    elif kind == "negative":
        x = -np.abs(x)
    elif kind == "rising":
        x = np.abs(x) * np.arange(1, count + 1)[:, None]
    return x.astype(np.float32)


@st.composite
def searches(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    width = int(rng.choice([rng.integers(1, 258), rng.integers(1, 9), 1, 64, 257]))
    count, batch = rng.choice([1, 5, 130, 700, 2500]), rng.choice([1, 5, 7, 17, 70])
    rows, queries = (vectors(rng, rng.choice(KINDS), n, width) for n in (count, batch))
    ids = rng.integers(-(2**63), 2**63, count) if rng.random() < 0.3 else None
    score, k = str(rng.choice(search.SCORES)), int(rng.choice([1, 3, 20, 150]))
    known = np.arange(count) if ids is None else ids
    best = oracle.top_k(oracle.scores_of(queries, rows, score)[0], known, 6)[1]
    excluded = [own[rng.random(6) < 0.5] for own in best] if rng.random() < 0.5 else None
    return queries, rows, k, ids, score, excluded


def check(queries, rows, k, ids, score, excluded):
    table = table_of(rows) if ids is None else keyed_of(ids, rows)
    exclude = excluded and tf.ragged.constant([each.tolist() for each in excluded], tf.int64, 1)
    found = TopK(table, k, score=score)(tf.constant(queries), exclude=exclude)
    assert_best(found, queries, rows, k, ids, score, excluded)


@pytest.mark.medium(but=["baseline"])
@hypothesis.settings(max_examples=2 * hypothesis.settings().max_examples)
@hypothesis.given(searches())
def test_the_kernel_equals_a_float64_search(isa, case):
    check(*case)


@pytest.mark.medium(but=["native"])
@hypothesis.given(searches())
def test_small_blocks_equal_a_float64_search(path, monkeypatch, case):
    monkeypatch.setattr(search, "_ELEMENTS", 300 * case[1].shape[1])
    monkeypatch.setattr(search, "_KEYS", 300)
    check(*case)


@pytest.mark.slow(but=["*-1"])
@pytest.mark.parametrize("first", range(1, 8))
def test_every_width(isa, first):
    rng = np.random.default_rng(0)
    for width in range(first, 258, 7):
        rows, queries = (rng.integers(-9, 9, (n, width)).astype("f") for n in (200, 7))
        expected = oracle.top_k(queries @ rows.T, np.arange(200), 2)
        assert_same(TopK(table_of(rows), 2)(queries), expected)


def test_errors_of_the_codes_that_all_point_one_way_hide_nothing(isa):
    """Row 500 is the best only by what rounding takes from each of its elements."""
    rows, queries = np.zeros((600, 65), "f"), np.ones((8, 65), "f")
    rows[:, 0], queries[:, 0] = 127, 0
    rows[:200, 1:32], rows[500, 1:] = 1, 0.499
    assert (TopK(table_of(rows), 1)(queries)[1].numpy() == 500).all()
    rows, queries = np.zeros((600, 65), "f"), np.full((8, 65), 0.499, "f")
    queries[:, 0], rows[:200, 0], rows[500, 1:] = 127, 31 / 127, 1
    assert (TopK(table_of(rows), 1)(queries)[1].numpy() == 500).all()


@pytest.mark.parametrize("score", search.SCORES)
def test_the_bits_depend_on_no_instruction_set_thread_count_or_batch(native, monkeypatch, score):
    rng = np.random.default_rng(1)
    layer = TopK(table_of(vectors(rng, "near ties", 30_000, 37)), 9, score=score)
    expected = layer(queries := vectors(rng, "normal", 70, 37))
    for isa, threads, batch in [("baseline", 3, 70), ("avx2", 8, 9), ("avx512", 5, 1), ("", 1, 70)]:
        monkeypatch.setenv("TF_SPARSE_OPTIM_ISA", isa)
        monkeypatch.setattr(search, "threads", lambda count=threads: count)
        assert_same(layer(queries[:batch]), [each[:batch] for each in expected])


@pytest.mark.medium(but=["native-dot-9"])
@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("score", search.SCORES)
def test_ties_go_to_the_lower_id_or_key(path, batch, score):
    rng = np.random.default_rng(2)
    keys, rows = rng.permutation(np.arange(-2500, 2500) * 2**51 + 7), np.ones((5000, 4), "f")
    for value in (1, 0, -1):
        queries = tf.fill([batch, 4], float(value))
        assert (TopK(table_of(rows), 3, score=score)(queries)[1].numpy() == [0, 1, 2]).all()
        found = TopK(keyed_of(keys, rows), 3, score=score)(queries)[1]
        assert (found.numpy() == np.sort(keys)[:3]).all()


@pytest.mark.parametrize("batch", [2, 20])
@pytest.mark.parametrize("score", search.SCORES)
def test_a_nan_hides_nothing_else(path, batch, score):
    rng = np.random.default_rng(3)
    rows, queries = vectors(rng, "normal", 900, 19), vectors(rng, "normal", batch, 19)
    rows[::3, 0] = rows[1::7, 18] = queries[0, 5] = np.nan
    found = TopK(table_of(rows), 5, score=score)(queries)
    assert_best(found, queries, rows, 5, score=score)
    assert (found[1].numpy()[0] == -1).all() and (found[1].numpy()[1:] >= 0).all()


def test_infinities_and_extremes(path):
    rows = np.tile(np.float32([[1, 1]]), (400, 1))
    rows[300:303] = [[np.inf, 0], [-np.inf, 0], [1e30, 0]]
    scores, ids = TopK(table_of(rows), 3)(tf.constant([[1.0, 1], [-1, 1], [0, 1]] * 3))
    assert ids.numpy()[:3].tolist() == [[300, 302, 0], [301, 0, 1], [0, 1, 2]]
    assert scores[0, 0] == np.inf
    rows[300:303] = [[1e-30, 0], [1e30, 1e28], [np.inf, 0]]
    ids = TopK(table_of(rows), 3, score="cosine")(tf.constant([[1e-25, 0], [1e25, 0]] * 4))[1]
    assert (ids.numpy() == [300, 301, 0]).all()


def test_more_queries_than_the_kernel_takes_at_a_time(native):
    rng = np.random.default_rng(4)
    rows, queries = (rng.integers(-99, 99, (n, 3)).astype("f") for n in (300, 2100))
    exclude = rng.integers(0, 300, (2100, 2))
    expected = oracle.top_k(queries @ rows.T, np.arange(300), 299, exclude)
    assert_same(TopK(table_of(rows), 299)(queries, exclude=exclude), expected)


def test_the_op_checks_its_sizes(native):
    ops, none = search.kernels(tf.zeros(1)), tf.zeros([0], tf.int64)
    good = {"table": [], "rows": tf.ones([4, 2]), "first": 0, "count": 4, "keys": none}
    good |= {"is_live": [], "queries": tf.ones([1, 2]), "excluded": none, "splits": none}
    good |= {"scores": [[-np.inf]], "ids": [[-1]], "cosine": False, "threads": 1}
    assert tso.native.available() and ops.tso_search(**good)[1] == 0
    for bad in (
        *({"count": 5}, {"count": -1}, {"first": -1}, {"keys": [1]}, {"rows": tf.ones([8])}),
        *({"queries": tf.ones([1, 3])}, {"splits": [0, 1]}, {"splits": [0]}, {"ids": [[1, 2]]}),
        {"scores": [[np.nan]]},
    ):
        with pytest.raises(tf.errors.InvalidArgumentError):
            ops.tso_search(**good | bad)
