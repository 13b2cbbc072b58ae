"""No step grows with its table in silence, and `audit` says which do."""

import resource
import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests import support
from tests.support import keras

WIDTH, IDS = 32, np.arange(16, dtype=np.int32).reshape(8, 2)
Y = np.ones((8, 1), np.float32)


class Using(keras.Model):
    """`use(table, ids)` gives the rows."""

    def __init__(self, table, use):
        super().__init__()
        self.table, self.use = table, use
        table.build(None)

    def call(self, ids):
        return tf.reduce_sum(tf.cast(self.use(self.table, ids), tf.float32), [1, 2])[:, None]


class Own(keras.layers.Layer):
    def __init__(self, rows):
        super().__init__()
        self.vectors = self.add_weight(name="vectors", shape=(rows, WIDTH))

    def build(self, shape):
        self.built = True


def called(table, ids):
    return table(ids)


def take(table, ids):
    taken = (
        keras.ops.take(table.embeddings, ids, axis=0)
        if support.KERAS_3
        else tf.gather(table.embeddings, ids)
    )
    return table(ids) + taken


def sparse(table, ids):
    return table(tf.sparse.from_dense(ids + 1))


def ours(rows, **options):
    return tso.layers.Embedding(rows, WIDTH, "zeros", **options)


def stock(rows, **options):
    return keras.layers.Embedding(rows, WIDTH, "zeros", **options)


def compiled(table, use, exact=False):
    model = Using(table, use)
    model.compile(tso.optimizers.SparseSGD(1e-3, 0.5, exact=exact), "mse", jit_compile=False)
    return model


def converted(rows):
    return tso.tables.convert(stock(rows, dtype="mixed_bfloat16"))


FLAT = {
    "take": (ours, take),
    "lora": (lambda rows: ours(rows, lora_rank=WIDTH), called),
    "sparse_ids": (ours, sparse, True),
    "converted_bfloat16": (converted, called),
    "own_lookup": (Own, lambda own, ids: tso.tables.lookup(own.vectors, ids), True),
    "bag": (
        lambda rows: tso.layers.EmbeddingBag(rows, WIDTH, "zeros"),
        lambda t, i: t(i)[:, None],
        True,
    ),
}


@pytest.mark.medium(but=["native-bag"])
@pytest.mark.slow(but=["native-take", "native-bag", "tensorflow-own_lookup"])
@pytest.mark.filterwarnings("error:.*(sweep|every step)")
@pytest.mark.parametrize("name", FLAT)
def test_flat(path, name):
    if name == "lora" and not support.KERAS_3:
        pytest.skip("Needs Keras 3.")
    make, *more = FLAT[name]
    model = compiled(make(500_000), *more)

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(10):
            model.train_on_batch(IDS, Y)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults()
    assert min(faults(), faults()) < 300  # Ten copies take 320 faults even with huge pages.
    assert not any(line.grows for line in tso.tables.audit(model, IDS, Y, print_fn=None))


def tied(own, ids):
    rows = tf.gather(own.vectors, ids)
    return tf.matmul(rows, own.vectors, transpose_b=True)


def watched(table, ids):
    return table(ids) / tf.stop_gradient(1 + tf.reduce_max(table.embeddings))


GROWING = {
    "cast": (lambda rows: stock(rows, dtype="mixed_bfloat16"), called, "tso.tables.convert"),
    "tied": (Own, tied, "SampledSoftmax"),
    "scaled_first": (Own, lambda own, ids: tf.gather(2 * own.vectors, ids), "arithmetic before"),
    "regularized": (lambda rows: ours(rows, embeddings_regularizer="l2"), called, "lookup_l2"),
    "read_whole": (ours, watched, "Apply it to the rows"),
}


@pytest.mark.slow(but=["tied"])
@pytest.mark.parametrize("name", GROWING)
def test_a_step_that_grows_names_the_variable_and_the_cure(name):
    make, use, cure = GROWING[name]
    if name == "cast" and not support.KERAS_3:
        pytest.skip("Keras 2 casts only the rows.")
    model = compiled(make(200_000), use)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        [line] = tso.tables.audit(model, IDS, Y, print_fn=None)
    assert line.grows and cure in f"{line.cause} {line.cure}"
    with pytest.warns(UserWarning, match=f"(embeddings|vectors).*{cure}"):
        model.train_on_batch(IDS, Y)


def test_a_big_dense_kernel_is_no_table():
    model = keras.Sequential([keras.Input([200_000]), keras.layers.Dense(8)])
    model.compile(tso.optimizers.SparseSGD(), "mse")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.train_on_batch(np.ones((2, 200_000)), np.ones((2, 8)))


@pytest.mark.slow(but=["native"])
def test_audit_changes_nothing_and_names_the_path(path, capsys):
    model = support.recommender(layer=tso.layers.Embedding)
    model.compile(tso.optimizers.SparseAdam(0.05, exact=True), "mse")
    support.fit(model)
    before = support.values([*model.weights, *support.state(model.optimizer)])
    [line] = tso.tables.audit(model, *support.ratings())
    support.assert_same([*model.weights, *support.state(model.optimizer)], before)
    assert (line.path.lower(), line.grows) == (path, False)
    assert capsys.readouterr().out == f"{line}\n" and "table" in line.name
