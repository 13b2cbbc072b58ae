import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import STACKS, Keyed, contents, model_on, train
from tests.reference.codec import decoded
from tests.support import (
    KERAS_3,
    assert_close,
    assert_same,
    keras,
    keras_3_only,
    state,
    stock,
    values,
)
from tests.tables.test_checkpoints import Checkpoints, batch, run
from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._table.codec import Codec
from tf_sparse_optim.layers import Embedding, EmbeddingBag, EmbeddingCollection, Feature
from tf_sparse_optim.tables import quantize

TYPES = ["int8", "int4", "bfloat16"]
each_type = pytest.mark.parametrize("kind", TYPES)
RNG = np.random.default_rng(0)


def table_of(rows, kind=EmbeddingBag, **options):
    (layer := kind(*np.shape(rows), **options)).build()
    layer.set_weights([np.asarray(rows)])
    return layer


def ranker(rows=50, widths=(4, 6, 5)):
    items = Embedding(rows, widths[0], mask_zero=True, name="items")
    features = {
        "item": items,
        "history": Feature(items, "mean"),
        "tags": EmbeddingBag(rows, widths[1], name="tag_table"),
        "user": Keyed(20, widths[2], name="users", seed=1),
    }
    shapes = {"item": [], "history": [3], "tags": [2], "user": []}
    ids = {name: keras.Input(shape, dtype="int64", name=name) for name, shape in shapes.items()}
    rows = EmbeddingCollection(features, concatenate=True)(ids)
    return keras.Model(ids, keras.layers.Dense(1, name="out")(rows))


def examples(seed=0, count=16):
    rng, shapes = np.random.default_rng(seed), {"item": [], "history": [3], "tags": [2], "user": []}
    return {k: rng.integers(0, 50, [count, *s]) for k, s in shapes.items()}, rng.random((count, 1))


def trained(optimizer=None):
    (model := ranker()).compile(optimizer or tso.optimizers.SparseAdam(0.1), "mse")
    for seed in range(2):
        model.train_on_batch(*examples(seed))
    return model


@pytest.mark.parametrize(
    ("kind", "size", "error"), [("int8", 72, 0.0055), ("int4", 40, 0.085), ("bfloat16", 128, 0.002)]
)
def test_bytes_and_error_at_width_64(kind, size, error):
    layer = quantize(table_of(rows := RNG.normal(size=(2000, 64)).astype("f")), kind)
    assert [weight.nbytes for weight in layer.get_weights()] == [2000 * size]
    assert np.linalg.norm(layer.embeddings - rows) < error * np.linalg.norm(rows)
    assert not layer.trainable_weights


@each_type
def test_rows_of_any_range(kind):
    scales, shifts = np.array([[0, 1e-30, 1e30, 0, 1, 1], [0, 0, 0, 7, 1e3, 0]])[..., None]
    rows = (RNG.normal(size=(6, 9)) * scales + shifts).astype("f")
    found = np.array(quantize(table_of(rows), kind).embeddings)
    bound = np.abs(rows) / 256 if kind == "bfloat16" else np.ptp(rows, axis=1)[:, None] / 14
    assert (np.abs(found - rows) <= bound / (1 + 30 * (kind == "int8"))).all()


@pytest.mark.medium(but=["1-bfloat16", "130-int8", "32-int4", "64-int4"])
@each_type
@pytest.mark.parametrize("width", [1, 7, 16, 32, 41, 64, 130])
def test_pooling_equals_the_format_on_every_path(kind, width, monkeypatch):
    layer = table_of(RNG.normal(size=(30, width)), mask_zero=True, combiner="sqrtn")
    rows = decoded(quantize(layer, kind).get_weights()[0], kind, width)
    ids, weights = RNG.integers(0, 30, (9, 5)), RNG.normal(size=(9, 5)).astype("f")
    ids[0], found = 0, []
    for name, value in (("ISA", "avx512"), ("ISA", "avx2"), ("ISA", "baseline"), ("NATIVE", "0")):
        monkeypatch.setenv(f"TF_SPARSE_OPTIM_{name}", value)
        found.append(
            [layer(tf.constant(ids, "int32")), layer(tf.constant(ids), tf.constant(weights))]
        )
    shares = [each * (ids > 0) for each in (np.ones((9, 5)), weights)]
    shares = [each / np.maximum(np.linalg.norm(each, axis=1)[:, None], 1e-30) for each in shares]
    for each in found:
        assert_close(each, [np.einsum("bi,biw->bw", it, rows[ids]) for it in shares], 1e-5)
    assert_same(found[0] + found[1], values(found[2]) * 2)


@pytest.mark.medium(but=["native-bfloat16"])
@each_type
def test_plain_lookups_bad_ids_and_xla(path, kind):
    layer = quantize(table_of(RNG.normal(size=(9, 5)), Embedding, name="items"), kind)
    ids, rows = tf.constant([[3, 8]]), decoded(layer.get_weights()[0], kind, 5)
    found = [layer(ids), tf.function(layer, jit_compile=True)(ids)]
    assert_close(found, [rows[ids]] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="items"):
        layer(tf.constant([9]))


def test_weights_of_a_quantized_bag_get_their_gradient(path):
    layer = quantize(table_of(RNG.normal(size=(9, 5)), combiner="mean", mask_zero=True))
    twin = table_of(layer.embeddings, combiner="mean", mask_zero=True)
    weights, found = tf.constant([[1.0, 2.0, 4.0]]), []
    for each in (layer, twin):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = each(tf.constant([[1, 0, 5]]), weights) ** 2
        found.append(tape.gradient(loss, weights))
    assert_close(found[:1], found[1:], 1e-5)


@pytest.mark.medium(but=["stock"])
@pytest.mark.slow(but=["adam", "stock", "average_of_lookahead"])
@pytest.mark.parametrize("name", ["adam", "exact_decay", "ema", "average_of_lookahead", "stock"])
def test_the_tower_trains_on_as_beside_frozen_tables(name):
    make, pair = STACKS.get(name, lambda: stock.Adam(0.05)), []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        pair.append(trained(make()))
    model, twin = pair
    before = model(examples()[0])
    assert quantize(model) is model
    assert_close([model(examples()[0])], [before], 0.02)
    assert {tuple(v.shape) for v in state(model.optimizer)} <= {(), (15 + 4, 1), (1,), (19,)}
    codes = values(model.non_trainable_weights)
    tower = [v for v in state(twin.optimizer) if tuple(v.shape) in ((19, 1), (1,))]
    assert_close([v for v in state(model.optimizer) if tuple(v.shape) in ((19, 1), (1,))], tower)
    losses = [model.train_on_batch(*examples(7)) for _ in range(20)]
    assert losses[-1] < losses[0] and int(np.array(model.optimizer.iterations)) == 22
    assert_same(model.non_trainable_weights, codes)


def test_the_float_rows_and_their_slots_are_freed():
    model = trained()
    held = [
        weakref.ref(raw(v))
        for v in (*model.weights, *state(model.optimizer))
        if v.shape[:1] == (50,)
    ]
    quantize(model)
    gc.collect()
    assert len(held) == 6 and not any(each() is not None for each in held)


def test_a_dict_chooses_by_table_or_feature():
    model = quantize(ranker(), {"history": "int4", "users": "bfloat16"})
    shapes = {(w.dtype.name, w.shape) for w in model.get_weights()}
    assert {("uint8", (50, 10)), ("uint8", (21, 10)), ("float32", (50, 6))} <= shapes


@pytest.mark.medium(but=["native"])
def test_a_keyed_table_keeps_its_keys_and_admits_no_more(path):
    train(model_on(table := Keyed(30, 4), STACKS["exact"]()), range(3))
    before = contents(table)
    quantize(table)
    table(tf.constant([12345], "int64"), training=True)
    assert_close(contents(table).values(), before.values(), 2e-3)
    table.assign([5], [[1, 2, 3, 4]]), table.remove([next(iter(before))])
    assert_close([table(tf.constant([5], "int64"))], [[[1, 2, 3, 4]]], 1e-2)
    assert table.size() == len(before)


def test_tensorflow_s_checkpoint_has_the_tables_of_a_collection(tmp_path):
    saved = tf.train.Checkpoint(model := trained()).write(str(tmp_path / "model"))
    tf.train.Checkpoint(loaded := ranker()).read(saved).expect_partial()
    assert_same(loaded.weights, model.get_weights())


@pytest.mark.slow(but=["keras", "checkpoints"])
@pytest.mark.parametrize(
    "how", ["keras", "h5", "weights.h5", "checkpoint", "checkpoints", "export"]
)
def test_it_saves_and_loads(how, tmp_path, monkeypatch):
    def decode(codec, rows, usual=Codec.decode):
        calls.append(rows.shape[0])
        return usual(codec, rows)

    calls = []
    monkeypatch.setattr(Codec, "decode", decode)
    types = {"items": "int8", "tags": "int4", "user": "bfloat16"}
    model, x, file = quantize(trained(), types), examples(1)[0], str(tmp_path / f"model.{how}")
    loaded = quantize(ranker(), types)
    if how in ("keras", "h5"):
        model.save(file)
        loaded = keras.models.load_model(file, compile=how == "keras")
    elif how == "weights.h5":
        loaded = quantize(trained(tso.optimizers.SparseAdam(0.0)), types)
        model.save_weights(file), loaded.load_weights(file)
    elif how == "checkpoint":
        tf.train.Checkpoint(loaded).read(tf.train.Checkpoint(model).write(file)).expect_partial()
    elif how == "checkpoints":
        Checkpoints(model, file).save(), Checkpoints(loaded, file).restore()
    else:
        model.export(file)
        loaded = (kept := tf.saved_model.load(file)).serve
        assert kept.variables
    given = tf.nest.flatten(x) if how == "export" and not KERAS_3 else x  # As for any model there.
    assert_close([loaded(given)], [model(x)], 1e-6)
    assert not {21, 50} & {*calls}, "A whole table was decoded."


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        ("int2", "`dtype` must be"),
        ({"nothing": "int8"}, r"no table or feature \['nothing'\]. It has \['history'"),
        ({"item": "int8", "history": "int4"}, "are one table, 'items'"),
        ({"item": "int8", "tags": "float8"}, r"dtype\['tags'\]"),
        ("int8", "Row 7 of 'tag_table' holds nan"),
    ],
)
def test_bad_input_changes_nothing(dtype, message):
    model = ranker()
    tags = next(w for w in model.weights if tuple(w.shape) == (50, 6))
    raw(tags).scatter_nd_update([[7, 2]], [np.nan])
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        quantize(model, dtype)
    assert_same(model.weights, before)


def test_what_is_quantized_or_awaits_a_step_is_refused():
    with pytest.raises(ValueError, match="already quantized"):
        quantize(quantize(ranker()), "int4")
    train(model := run("bags", STACKS["accumulation"]), [0], batch)
    with pytest.raises(ValueError, match="not yet applied. Train on 1 more"):
        quantize(model)
    train(model, [1], batch)
    quantize(model)


@keras_3_only
@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_keras_s_own_int8_gets_the_kernel(native, kind):
    rows, ids = RNG.normal(size=(9, 16)).astype("f"), tf.constant([[1, 8, 1]])
    ours, theirs = table_of(rows, kind), table_of(rows, keras.layers.Embedding)
    ours.quantize("int8"), theirs.quantize("int8")
    expected = theirs(ids) if kind is Embedding else tf.reduce_sum(theirs(ids), 1)
    assert_close([(traced := tf.function(ours))(ids)], [expected], 1e-6)
    is_by_row = KERAS_3 and tuple(ours.embeddings_scale.shape) == (9,)
    assert ("TsoPool" in str(traced.get_concrete_function(ids).graph.as_graph_def())) == is_by_row


@pytest.mark.parametrize("is_keyed", [False, True])
def test_it_is_searched_as_it_is_served(path, is_keyed):
    rows, queries = RNG.normal(size=(300, 9)).astype("f"), RNG.normal(size=(4, 9)).astype("f")
    table = Keyed(300, 9) if is_keyed else table_of(rows, Embedding)
    if is_keyed:
        table.assign(np.arange(300), rows)
    search = tso.layers.TopK(table, 5)
    scores = queries @ np.array(quantize(table, "int4")(tf.range(300, dtype=tf.int64))).T
    assert_same([search(queries)[1]], [np.argsort(-scores)[:, :5]])


def test_an_older_trace_does_not_serve_the_float_rows(path):
    (older := tf.function(layer := table_of(np.ones((3, 2)))))(ids := tf.constant([[1]]))
    quantize(layer)
    with pytest.raises(RuntimeError, match="traced before .* was quantized"):
        older(ids)
