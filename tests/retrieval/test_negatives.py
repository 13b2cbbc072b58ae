"""`SampledSoftmax`'s scores, in-batch negatives, state and keyed tables."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import logsumexp, softmax

import tf_sparse_optim as tso
from tests.reference.search import scores_of
from tests.retrieval.searching import keyed_of, table_of
from tests.support import KERAS_3, assert_close, assert_same, keras, keras_3_only
from tf_sparse_optim._table.frequencies import FIELDS, Frequencies
from tf_sparse_optim.layers import KeyedEmbedding, SampledSoftmax

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_optim")
RNG = np.random.default_rng(0)
ROWS, QUERIES = (RNG.normal(size=(count, 3)).astype("f") for count in (12, 5))
LABELS, KEYS = np.array([0, 1, 1, 7, 11]), RNG.integers(-(2**63), 2**63, 12)
SAMPLERS = ("uniform", "in_batch", "mixed")


def call(layer, labels=LABELS, **options):
    """The losses, and the table's gradient."""
    with tf.GradientTape() as tape:
        losses = layer(tf.constant(QUERIES), tf.convert_to_tensor(labels), **options)
    return losses, tape.gradient(losses, layer.trainable_weights)[0]


@pytest.mark.medium(but=["mixed-plain"])
@pytest.mark.parametrize("kind", ["plain", "xla", "keyed"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_loss_and_its_gradient_follow_the_formula(sampler, kind):
    table = keyed_of(KEYS, ROWS, 20) if kind == "keyed" else table_of(ROWS)
    (layer := SampledSoftmax(table, 8, sampler, 1, temperature=0.2, score="cosine")).build()
    run = tf.function(call, jit_compile=True) if kind == "xla" else call
    losses, slices = run(layer, KEYS[LABELS] if kind == "keyed" else LABELS)
    stored = table.get_weights()[0]
    drawn = [np.flatnonzero((row == ROWS).all(1))[0] for row in stored[slices.indices[5:]]]
    counts = len(drawn) / 12 + np.bincount(LABELS, minlength=12) * (sampler != "uniform")
    candidates = np.array([*drawn, *([] if sampler == "uniform" else LABELS)])

    def expected(rows):
        logits = scores_of(QUERIES, rows, "cosine")[0] / 0.2 - np.log(np.maximum(counts, 1e-9))
        is_own, right = LABELS[:, None] == candidates, logits[range(5), LABELS]
        right += 0 if sampler == "uniform" else np.log(is_own.sum(1))
        wrong = logsumexp(np.where(is_own, -np.inf, logits[:, candidates]), 1)
        return np.logaddexp(right, wrong) - right

    assert_close([losses], [expected(ROWS)])
    way = RNG.normal(size=ROWS.shape)
    slope = (expected(ROWS + 1e-6 * way) - expected(ROWS - 1e-6 * way)).sum() / 2e-6
    assert np.sum(slices.values * way[[*LABELS, *drawn]]) == pytest.approx(slope, rel=1e-3)


def test_logits_have_the_temperature_and_zeros_a_tame_gradient():
    layer = SampledSoftmax(table_of(ROWS), 2, temperature=0.5, score="cosine")
    assert_close([layer.logits(QUERIES)], [2 * scores_of(QUERIES, ROWS, "cosine")[0]])
    assert (
        0 < np.abs(call(SampledSoftmax(table_of(0 * ROWS), 2, score="cosine"))[1].values).max() < 9
    )


@pytest.mark.medium(but=["uncorrected"])
@pytest.mark.parametrize("sampler", ["in_batch", "mixed", "uncorrected"])
def test_only_the_correction_leads_to_the_full_softmaxs_solution(sampler, monkeypatch):
    """That is the labels' own distribution, given the context."""
    rng, items, steps, batch = np.random.default_rng(1), 40, 600, 128
    truth = softmax(rng.normal(size=(4, items)) - 1.05 * np.log(np.arange(1, items + 1)), 1)
    contexts = rng.integers(0, 4, (steps, batch))
    labels = (rng.random((steps, batch, 1)) > truth.cumsum(1)[contexts]).sum(-1)
    if sampler == "uncorrected":
        monkeypatch.setattr(Frequencies, "chances", lambda _, r, *__: tf.ones_like(r, "float64"))
    table = table_of(np.zeros((items, 4), "f"))
    (layer := SampledSoftmax(table, 16, sampler.replace("uncorrected", "in_batch"), 0)).build()
    optimizer = tso.optimizers.SparseAdam(keras.optimizers.schedules.CosineDecay(0.1, steps))

    @tf.function
    def step(contexts, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(tf.one_hot(contexts, 4), labels))
        optimizer.apply_gradients([(tape.gradient(loss, table.embeddings), table.embeddings)])

    for pair in zip(contexts, labels):
        step(*pair)
    learnt = softmax(layer.logits(np.eye(4)), 1)
    divergence = np.sum(truth * np.log(truth / learnt), 1).mean()
    assert divergence > 0.3 if sampler == "uncorrected" else divergence < 0.01


def test_frequencies_are_not_clipped_and_follow_a_change():
    total = tf.Variable([[0]], dtype=tf.int64)
    estimate = Frequencies(tf.Variable(tf.zeros([3, FIELDS], tf.int64)), total)
    rows, keys = tf.constant([1, 2, 2], tf.int64), tf.zeros(3, tf.int64)

    @tf.function
    def after(times, gap, keys):
        for _ in tf.range(times):
            total.assign_add([[gap - 3]])
            estimate.note(rows, keys, rows > 0)
        return estimate.chances(rows, keys, rows > 0) * gap

    after(1, 10**12, keys)  # They are new, late in a long stream.
    np.testing.assert_allclose(after(3, 10**8, keys), [1, 2, 2], rtol=0.01)
    np.testing.assert_allclose(after(900, 10**6, keys), [1, 2, 2], rtol=0.01)
    np.testing.assert_allclose(after(2, 50, keys + 1), [1, 2, 2], rtol=0.01)  # Other keys.


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_validation_changes_nothing_and_its_draws_are_fixed(sampler):
    layer = SampledSoftmax(table_of(ROWS), 8, sampler)
    first = call(layer, training=False)[1].indices
    call(layer, training=True)
    before, (losses, slices) = layer.get_weights(), call(layer, training=False)
    again = tf.function(lambda flag: layer(QUERIES, LABELS, training=flag))(tf.constant(False))
    assert_same([slices.indices, *layer.get_weights()], [first, *before])
    assert_close([again], [losses])


@keras_3_only
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_stateless_call_returns_the_state_that_it_leaves_alone(sampler):
    (layer := SampledSoftmax(table_of(ROWS), 8, sampler, 5)).build()
    state = before = [each.numpy() for each in layer.non_trainable_variables]
    for _ in range(2):
        losses, state = layer.stateless_call([ROWS], state, QUERIES, LABELS)
    assert_same(layer.non_trainable_variables, before)
    assert_close([losses], [[layer(QUERIES, LABELS) for _ in range(2)][1]])
    assert_same(layer.non_trainable_variables, state)


def test_padding_and_masked_queries_are_no_negatives_in_the_batch():
    layers = [SampledSoftmax(table_of(ROWS, mask_zero=True), sampler="in_batch") for _ in "ab"]
    queries = tf.constant(QUERIES)
    queries._keras_mask = tf.constant([True, True, True, True, False])
    losses = layers[0](queries, tf.constant(LABELS))
    assert losses._keras_mask.numpy().tolist() == [False, True, True, True, False]
    assert_close([losses], [[0, *layers[1](QUERIES[1:4], LABELS[1:4]), 0]])
    assert_same([layers[0]._records], [layers[1]._records.numpy()])
    assert not layers[0](QUERIES, 0 * LABELS).numpy().any()
    assert layers[0](QUERIES[:0], LABELS[:0]).shape == (0,)


def test_keys_without_a_row_have_no_loss_and_only_live_rows_are_drawn(path):
    table = KeyedEmbedding(50, 3, min_count=2, mask_value="")
    layer, labels = SampledSoftmax(table, 99, "mixed"), ["a", "a", "b", "", ""]
    assert not call(layer, labels, training=False)[0].numpy().any()
    table.assign(["c", "d"], ROWS[:2])
    table.remove(["c"])
    losses, slices = call(layer, labels)
    assert (losses.numpy() > 0).tolist() == [True, True, False, False, False]
    assert table.size() == len(set(slices.indices.numpy())) == 2 and 0 not in slices.indices


def test_a_drawn_key_still_expires_and_its_gradient_goes_to_no_other(path):
    table = keyed_of(KEYS[:2], ROWS[:2], ttl=2)
    layer = SampledSoftmax(table, 20)
    with tf.GradientTape() as tape:
        loss = layer(QUERIES[:1], KEYS[:1])
        table(KEYS[2:3])  # It takes the drawn row.
    gradient = tf.convert_to_tensor(tape.gradient(loss, table.embeddings)).numpy()
    assert set(table.items()[0].numpy()) == {KEYS[0], KEYS[2]}
    assert gradient.any(1).sum() == 1
    optimizer = tso.optimizers.SparseSGD()
    for _ in range(5):
        optimizer.apply_gradients([(call(layer, KEYS[[0] * 5])[1], table.embeddings)])
    assert table.items()[0].numpy().tolist() == [KEYS[0]]


def each(_, losses):
    return losses


def model_of(keyed, rows=ROWS, **options):
    table = KeyedEmbedding(30, 4, seed=1, name="t") if keyed else table_of(rows, name="t")
    ids = keras.Input([2], dtype="int64")
    layer = SampledSoftmax(table, 6, "mixed", 3, temperature=0.5, score="cosine")
    model = keras.Model(ids, layer(table(ids[:, 0]), ids[:, 1]))
    model.compile(tso.optimizers.SparseAdam(0.05, **options), each)
    return model


PAIRS = np.stack([np.arange(48) % 6, np.arange(48) % 6 + 6], 1)


def fit(model, epochs=1):
    return model.fit(PAIRS, np.zeros(48), 16, epochs, 0, shuffle=False).history["loss"]


@pytest.mark.medium(but=["checkpoints-False"])
@pytest.mark.slow(but=["file-True", "checkpoints-False"])
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("way", ["file", "checkpoints"])
def test_learns_and_resumes(tmp_path, way, keyed):
    model = model_of(keyed, exact=True)
    saves = tso.tables.Checkpoints(model, tmp_path) if way == "checkpoints" else None
    first = fit(model)[0]
    if saves:
        saves.save()
        fit(model)
        saves.save()
        tso.tables.Checkpoints(other := model_of(keyed, exact=True), tmp_path).restore()
    else:
        model.save(file := tmp_path / ("m.keras" if KERAS_3 else "m.h5"))
        other = keras.models.load_model(file, {"each": each})
    ours, theirs = fit(model, 5), fit(other, 5)
    assert_close([ours, *model.get_weights()], [theirs, *other.get_weights()], 1e-4)
    assert ours[-1] < 0.7 * first


@pytest.mark.medium(but=["False"])
@pytest.mark.parametrize("keyed", [False, True])
def test_resize_keeps_the_estimate(keyed):
    fit(model := model_of(keyed))
    grown = tso.tables.resize(model, {"t": 40})
    old, new = (it.layers[-1]._records.numpy() for it in (model, grown))
    assert grown.layers[-1]._labels_seen.numpy() == 48
    assert sorted(old[old.any(1)].tolist()) == sorted(new[new.any(1)].tolist())
    assert np.isfinite(fit(grown))


@pytest.mark.medium
@pytest.mark.slow(but=["False"])
@pytest.mark.parametrize("keyed", [False, True])
def test_replicas_keep_one_estimate_of_the_whole_batch(strategy, keyed):
    with strategy.scope():
        mirrored = model_of(keyed)
    fit(mirrored), fit(alone := model_of(keyed))
    records = mirrored.layers[-1]._records
    copies = strategy.experimental_local_results(records.value if KERAS_3 else records)
    expected = sorted(alone.layers[-1]._records.numpy().tolist())
    assert [sorted(each.numpy().tolist()) for each in copies] == [expected] * 2


def test_a_delta_holds_only_the_frequencies_that_changed(tmp_path):
    def size():
        return sum(file.stat().st_size for file in tmp_path.rglob("*"))

    model = model_of(False, np.zeros((50_000, 3), "f"))
    fit(model), (saves := tso.tables.Checkpoints(model, tmp_path)).save()
    whole = size()
    fit(model), saves.save()
    assert size() - whole < 50_000 * 8


def test_a_step_costs_only_its_rows():
    [line] = tso.tables.audit(model_of(False), PAIRS, np.zeros(48), print_fn=None)
    assert not line.grows


def test_bad_settings():
    table, keyed = table_of(ROWS), KeyedEmbedding(5, 3)
    for error, message, attempt in [
        (
            ValueError,
            "`temperature` must be above 0",
            lambda: SampledSoftmax(table, 1, temperature=0),
        ),
        (TypeError, "`num_sampled` must be an", lambda: SampledSoftmax(table, sampler="mixed")),
        (ValueError, "change hands", lambda: SampledSoftmax(keyed, 1, "log_uniform")),
        (ValueError, "change hands", lambda: SampledSoftmax(keyed, 1, np.ones(5))),
        (TypeError, "Use tso.layers.TopK", lambda: SampledSoftmax(keyed, 1).logits(QUERIES)),
        (TypeError, "integers or strings", lambda: SampledSoftmax(keyed, 1)(QUERIES, LABELS / 2)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
