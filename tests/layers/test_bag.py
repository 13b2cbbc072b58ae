"""`EmbeddingBag` against the float64 oracle and stock gathers."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_sparse_optim as tso
from tests import support
from tests.reference import pooling
from tests.reference.optimizers import Oracle
from tests.support import keras, stock
from tf_sparse_optim import optimizers as ours

ROWS, WIDTH = 23, 5
TABLE = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("f")
COMBINERS = ("sum", "mean", "sqrtn")
pytestmark = pytest.mark.usefixtures("path")


def bag(table=TABLE, **options):
    layer = tso.layers.EmbeddingBag(*np.shape(table), **options)
    layer.build(None)
    layer.set_weights([np.asarray(table)])
    return layer


def as_kind(lists, kind, dtype):
    ragged = tf.ragged.constant(lists, dtype, ragged_rank=1)
    return ragged if kind == "ragged" else ragged.to_sparse()


def batches(steps, count=6, size=4):
    rng = np.random.default_rng(1)
    for _ in range(steps):
        ids = (rng.random((count, size)) ** 3 * (ROWS - 1)).astype(np.int32)
        yield ids, rng.normal(size=(count, WIDTH)).astype("f")


def trainer(look_up, layer, optimizer, mode="function"):
    def step(ids, upstream):
        with tf.GradientTape() as tape:
            pooled = tf.cast(look_up(ids), tf.float32)
            loss = tf.reduce_sum(pooled * upstream + 0.1 * pooled**2)
        variables = layer.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    return step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")


@pytest.mark.parametrize(
    ("combiner", "expected"), zip(COMBINERS, [[16, 20], [4, 5], [6.53197, 8.16497]])
)
def test_the_worked_example(combiner, expected):
    layer = bag([[1.0, 2], [3, 4], [5, 6]], combiner=combiner)
    support.assert_close([layer(tf.constant([1, 2, 2]), tf.constant([2.0, 1, 1]))], [expected])


_MEMBER = st.tuples(st.integers(0, ROWS - 1), st.sampled_from([-1.0, 0.0, 0.5, 1.0, 3.0]))


@given(
    st.lists(st.lists(_MEMBER, max_size=5), min_size=1, max_size=4),
    st.sampled_from(["ragged", "sparse"]),
    st.sampled_from(COMBINERS),
    st.booleans(),
    st.booleans(),
)
def test_outputs_and_gradients_equal_the_oracle(members, kind, combiner, is_weighted, mask_zero):
    ids, weights = ([[pair[i] for pair in each] for each in members] for i in (0, 1))
    layer, weights = bag(combiner=combiner, mask_zero=mask_zero), weights if is_weighted else None
    upstream = np.random.default_rng(0).normal(size=(len(ids), WIDTH)).astype("f")
    with tf.GradientTape() as tape:
        pooled = layer(as_kind(ids, kind, tf.int64), weights and as_kind(weights, kind, tf.float32))
    [slices] = tape.gradient(pooled, layer.trainable_weights, tf.constant(upstream))
    support.assert_close([pooled], [pooling.pool(TABLE, ids, weights, combiner, mask_zero)])
    touched, rows = pooling.gradient(upstream, ids, weights, combiner, mask_zero)
    assert isinstance(slices, tf.IndexedSlices)
    support.assert_close([slices.indices, slices.values], [touched, rows])


@pytest.mark.slow(but=["native-mean-function", "native-sum-xla", "tensorflow-sqrtn-eager"])
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize("combiner", COMBINERS)
def test_dense_ids_of_any_rank_and_the_gradient_of_weights(combiner, mode):
    rng, layer = np.random.default_rng(0), bag(combiner=combiner, mask_zero=True)
    ids, weights = rng.integers(0, 4, (2, 3, 4)), rng.uniform(0.5, 2, (2, 3, 4))
    ids[0, 0] = 0

    def run(ids, weights):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            pooled = layer(ids, weights)
        return pooled, tape.gradient(pooled, weights)

    def expected(weights):
        return pooling.pool(TABLE, ids.reshape(6, 4), weights.reshape(6, 4), combiner, True)

    run = run if mode == "eager" else tf.function(run, jit_compile=mode == "xla")
    pooled, gradient = run(tf.constant(ids), tf.constant(weights, tf.float32))
    nudges = 1e-6 * np.eye(24).reshape(24, 2, 3, 4)
    slopes = [(expected(weights + d) - expected(weights - d)).sum() / 2e-6 for d in nudges]
    assert pooled.shape == (2, 3, WIDTH)
    support.assert_close([pooled, gradient], [expected(weights), slopes])


@pytest.mark.slow(but=["native-*-False", "native-32-True"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("width", [16, 32, 64, 40])
def test_the_widths_that_are_unrolled(width, exact):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(ROWS, width)).astype("f")
    name, config = ("SparseAdam", {}) if exact else ("SparseAdagrad", {"rowwise": True})
    layer, oracle = bag(table), Oracle(name, [table], **support.arguments(name, config))
    step = trainer(layer, layer, support.create(name, {**config, "exact": exact}), "eager")
    for ids, _ in batches(5):
        step(tf.constant(ids), upstream := rng.normal(size=(len(ids), width)).astype("f"))
        sparse = [pooling.gradient(upstream + 0.2 * pooling.pool(oracle.weights[0], ids), ids)]
        oracle.step(support.dense(sparse, oracle.weights) if exact else sparse)
    support.assert_close(layer.get_weights(), oracle.weights, 1e-4)


@pytest.mark.slow(but=["native-Sparse*-", "native-LAMB-", "tensorflow-SparseAdam-"])
@support.cases(support.VARIANTS)
def test_every_rule_equals_the_oracle(name, config):
    layer, optimizer = bag(combiner="mean", mask_zero=True), support.create(name, config)
    oracle = Oracle(name, [TABLE], **support.arguments(name, config))
    step = trainer(layer, layer, optimizer, "eager")
    for ids, upstream in batches(4):
        step(tf.constant(ids), upstream)
        pooled = pooling.pool(oracle.weights[0], ids, None, "mean", True)
        oracle.step([pooling.gradient(upstream + 0.2 * pooled, ids, None, "mean", True)])
    support.assert_close(layer.get_weights(), oracle.weights, 1e-4)


STACKS = {
    "clipnorm": lambda: ours.SparseAdam(0.05, clipnorm=0.3),
    "global_clipnorm": lambda: ours.SparseSGD(0.05, global_clipnorm=0.3),
    "clipvalue": lambda: ours.SparseSGD(0.05, clipvalue=0.3),
    "accumulation": lambda: ours.SparseAdam(0.05, gradient_accumulation_steps=2),
    "ema": lambda: ours.SparseAdamW(0.05, use_ema=True, ema_overwrite_frequency=3),
    "skip_nonfinite": lambda: ours.SparseAdagrad(0.05, rowwise=True, skip_nonfinite=True),
    "loss_scale_factor": lambda: ours.SparseSGD(0.05, loss_scale_factor=4.0),
    "exact": lambda: ours.SparseAdamW(0.05, weight_decay=0.3, exact=True),
    "exact_clipped": lambda: ours.SparseSGD(0.05, 0.9, exact=True, clipnorm=0.3),
    "exact_swept": lambda: ours.SparseNadam(0.05, exact=True),
    "wrappers": lambda: ours.MovingAverage(ours.Lookahead(ours.SparseAdam(0.05), 2), 0.5),
    "clipping": lambda: ours.VariableClipping(ours.SparseSGD(0.05), 1.0, {"embeddings": [1]}),
    "stock": lambda: stock.Adam(0.05),
    "wrapped_stock": lambda: ours.Lookahead(stock.SGD(0.05), 2),
}


@pytest.mark.medium(but=["native-global_clipnorm-function"])
@pytest.mark.slow(
    but=[
        "native-exact-function",
        "native-global_clipnorm-function",
        "native-stock-function",
        "tensorflow-accumulation-function",
    ]
)
@pytest.mark.filterwarnings("ignore:.*(sweep|XLA)")
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "function") for name in STACKS),
        ("exact", "eager"),
        ("exact", "xla"),
        ("wrappers", "xla"),
    ],
)
def test_options_and_wrappers_act_as_on_stock_pooling(name, mode):
    fused, plain = bag(), tso.layers.Embedding(ROWS, WIDTH, keras.initializers.Constant(TABLE))
    plain.build(None)
    steps = [
        trainer(fused, fused, STACKS[name](), mode),
        trainer(lambda ids: tf.reduce_sum(plain(ids), 1), plain, STACKS[name]()),
    ]
    for ids, upstream in batches(7):
        for step in steps:
            step(tf.constant(ids), upstream)
    support.assert_close(fused.get_weights(), plain.get_weights(), 1e-4)


@pytest.mark.slow(but=["native-True"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_exact_mode_equals_dense_adam_with_lookups_in_between(is_weighted):
    layer = bag(combiner="sqrtn")
    oracle = Oracle("SparseAdam", [TABLE], learning_rate=0.05)
    weights = np.tile(np.float32([1, 2]), (3, 1)) if is_weighted else None
    step = trainer(lambda ids: layer(ids, weights), layer, ours.SparseAdam(0.05, exact=True))
    for ids, upstream in batches(30, 3, 2):
        step(tf.constant(ids), upstream)
        pooled = pooling.pool(oracle.weights[0], ids, weights, "sqrtn")
        sparse = pooling.gradient(upstream + 0.2 * pooled, ids, weights, "sqrtn")
        oracle.step(support.dense([sparse], oracle.weights))
        others = ROWS - 1 - ids
        expected = pooling.pool(oracle.weights[0], others, None, "sqrtn")
        support.assert_close([layer(tf.constant(others))], [expected], 1e-4)
    support.assert_close(layer.get_weights(), oracle.weights, 1e-4)


@pytest.mark.medium(but=["native-float64"])
@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16", "bfloat16", "float64"])
def test_precisions(dtype):
    layer, [(ids, upstream)] = bag(dtype=dtype, combiner="mean"), batches(1)
    pooled, table = layer(tf.constant(ids)), np.float64(layer.get_weights()[0])
    assert pooled.dtype == dtype.removeprefix("mixed_")
    tolerance, expected = (
        1e-6 if dtype == "float64" else 2e-2,
        pooling.pool(table, ids, None, "mean"),
    )
    support.assert_close([pooled], [expected], tolerance)
    trainer(layer, layer, ours.SparseSGD(1.0))(tf.constant(ids), upstream)
    [change] = support.dense(
        [pooling.gradient(upstream + 0.2 * expected, ids, None, "mean")], [table]
    )
    support.assert_close(layer.get_weights(), [table - change], tolerance)


def test_a_table_that_is_looked_up_twice_gets_both_gradients():
    layer, [(ids, upstream)] = bag(), batches(1)
    step = trainer(lambda x: layer(x[:, :1]) + layer(x[:, 1:]), layer, ours.SparseSGD(1.0))
    step(tf.constant(ids), upstream)
    sparse = pooling.gradient(upstream + 0.2 * pooling.pool(TABLE, ids), ids)
    support.assert_close(layer.get_weights(), [TABLE - support.dense([sparse], [TABLE])[0]])


def test_the_gradient_passes_through_a_traced_lookup():
    layer, [(ids, upstream)] = bag(), batches(1)
    trainer(tf.function(layer), layer, ours.SparseSGD(1.0), "eager")(tf.constant(ids), upstream)
    sparse = pooling.gradient(upstream + 0.2 * pooling.pool(TABLE, ids), ids)
    support.assert_close(layer.get_weights(), [TABLE - support.dense([sparse], [TABLE])[0]])


@pytest.mark.medium(but=["native-shape0"])
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_ids(shape):
    layer, ids = bag(combiner="mean"), tf.zeros(shape, tf.int32)
    support.assert_same([layer(ids)], [np.zeros((shape[0], WIDTH))])
    trainer(layer, layer, ours.SparseAdam())(ids, tf.ones([shape[0], WIDTH]))
    support.assert_same(layer.get_weights(), [TABLE])


def test_padding_that_holds_nan_is_not_read():
    layer = bag(np.vstack([np.full(WIDTH, np.nan), TABLE[1:]]), mask_zero=True)
    support.assert_same([layer(tf.constant([[0, 1]]))], [TABLE[1:2]])


@pytest.mark.medium(but=["native-False-23"])
@pytest.mark.parametrize("bad", [-1, ROWS])
@pytest.mark.parametrize("exact", [False, True])
def test_a_bad_id_is_named_and_nothing_is_written(bad, exact):
    layer, optimizer = bag(name="genres"), ours.SparseAdam(exact=exact)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"(?s)genres.*{bad}|{bad}.*genres"):
        trainer(layer, layer, optimizer)(tf.constant([[1, bad]]), tf.ones([1, WIDTH]))
    support.assert_same([*layer.get_weights(), optimizer.iterations], [TABLE, 0])


@pytest.mark.parametrize(
    ("ids", "weights"),
    [
        (tf.constant([[1, 2]]), tf.ones([1, 3])),
        (tf.constant([[1, 2]]), tf.ones([2, 1])),
        (tf.ragged.constant([[1, 2], [3]]), tf.ragged.constant([[1.0], [2.0, 3.0]])),
        (tf.ragged.constant([[1, 2], [3]]), tf.ones([2, 2])),
        (tf.sparse.from_dense([[1, 0]]), tf.sparse.from_dense([[0.0, 1.0]])),
    ],
)
def test_weights_of_another_shape_are_named(ids, weights):
    errors = ValueError, tf.errors.InvalidArgumentError
    with pytest.raises(errors, match="weights of `genres` must have the shape"):
        bag(name="genres")(ids, weights)


def test_lookup_l2_counts_each_row_once_and_no_padding():
    layer = bag(lookup_l2=0.5, mask_zero=True)
    layer(tf.constant([[0, 2, 2], [3, 2, 0]]))
    support.assert_close(layer.losses, [0.5 * np.sum(TABLE[2:4] ** 2)])


@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_equals_addons(combiner):
    addons = pytest.importorskip("tensorflow_addons")
    theirs = addons.layers.EmbeddingBag(
        ROWS, WIDTH, keras.initializers.Constant(TABLE), combiner=combiner
    )
    [(ids, _)] = batches(1)
    support.assert_close([bag(combiner=combiner)(ids)], [theirs(tf.constant(ids))])
