"""`tso.layers.Embedding` beside the stock layer."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import (
    assert_close,
    assert_same,
    fit,
    keras,
    keras_3_only,
    label,
    recommender,
    run_python,
    stock,
)


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}], ids=label)
@pytest.mark.slow
def test_trains_as_the_stock_layer_does(options):
    models = [recommender(), recommender(layer=tso.layers.Embedding)]
    for model in models:
        model.compile(tso.optimizers.SparseAdam(0.05), "mse", **options)
        fit(model)
    assert_close(models[1].weights, models[0].get_weights(), 1e-6)


def test_has_the_stock_config_masks_and_inputs():
    ours, theirs = (
        cls(9, 2, mask_zero=True, name="e")
        for cls in (tso.layers.Embedding, keras.layers.Embedding)
    )
    assert ours.get_config() == {**theirs.get_config(), "lookup_l2": None}
    ids = np.array([[1, 0], [8, 8]])
    expected = theirs(ids)
    ours.build(None)
    ours.set_weights(theirs.get_weights())
    for given in (ids, ids.astype("f"), ids.astype(np.uint8)):
        assert_same([ours(given), ours.compute_mask(given)], [expected, ids != 0])
    assert_same(
        [ours(tf.ragged.constant([[1], [0, 8, 8]])).flat_values], [np.reshape(expected, (4, 2))]
    )


@pytest.mark.parametrize("bad", [-1, 9])
def test_a_bad_id_is_an_error_or_under_xla_nan(bad):
    layer = tso.layers.Embedding(9, 2, "ones", name="table")
    for call in (layer, tf.function(layer)):
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=rf"table/embeddings.*9\), got\W*{bad}"
        ):
            call(tf.constant([0, bad]))
    found = tf.function(layer, jit_compile=True)(tf.constant([0, bad]))
    assert_same([found], [[[1, 1], [np.nan] * 2]])


@pytest.mark.medium(but=["False"])
@pytest.mark.parametrize("jit", [False, True])
def test_lookup_l2_is_the_regularizer_on_the_rows_looked_up(jit):
    models = [
        recommender(embeddings_regularizer=keras.regularizers.L2(0.3)),
        recommender(layer=tso.layers.Embedding, lookup_l2=0.3),
    ]
    initial, ids = models[0].get_weights()[0], np.array([[4, 4], [7, 4]])
    for model, optimizer in zip(models, (stock.SGD(0.1), tso.optimizers.SparseSGD(0.1))):
        model.compile(optimizer, "mse", jit_compile=jit)
        model.train_on_batch(ids, np.ones((2, 1)))
    initial[[4, 7]] = models[0].get_weights()[0][[4, 7]]
    assert_close(models[1].weights[:1], [initial], 1e-6)


@keras_3_only
@pytest.mark.parametrize("kind", ["Embedding", "Dense"])
def test_a_stateless_call_uses_the_weights_that_it_is_given(kind):
    x = np.array([[2, 0, 2]], "f")
    layer = tso.layers.Embedding(3, 2) if kind == "Embedding" else tso.puma.Dense(2, use_bias=False)
    layer.build(x.shape)
    weights = tf.constant([[1.0, 2], [3, 4], [5, 6]])
    with tf.GradientTape() as tape:
        tape.watch(weights)
        outputs, _ = layer.stateless_call([weights], [], x)
    expected = np.eye(3)[[2, 0, 2]] if kind == "Embedding" else x
    gradient = tf.convert_to_tensor(tape.gradient(outputs, weights))
    wanted = [expected @ weights.numpy(), np.outer(expected.sum(0), [1, 1])]
    assert_close([outputs, gradient], wanted, 1e-4)


@keras_3_only
def test_quantizes_as_the_stock_layer_does():
    models = [recommender(), recommender(layer=tso.layers.Embedding)]
    for model in models:
        model.quantize("int8")
    assert models[1].get_layer("table").weights[0].dtype == "int8"
    assert_same(*([model(np.array([[3, 29]]))] for model in models))


@pytest.mark.slow
def test_a_large_table_is_drawn_without_a_second_copy():
    program = """
import tf_sparse_optim as tso, numpy as np
from benchmarks.timing import resident_bytes
tso.layers.Embedding(9, 64).build()
before = resident_bytes("VmRSS")
(table := tso.layers.Embedding(2**21, 64)).build()
rows = table(np.array([0, 2**21 - 1])).numpy()
assert resident_bytes("VmHWM") - before < 1.2 * 2**29
assert len(np.unique(rows)) == 128 and abs(rows).max() <= 0.05
"""
    run_python("-c", program)
