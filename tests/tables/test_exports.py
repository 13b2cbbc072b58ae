"""Exports, each run in its own runtime."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import Keyed
from tests.support import KERAS_3, assert_close, keras
from tf_sparse_optim.layers import Embedding, EmbeddingBag, EmbeddingCollection, Feature

IDS = np.array([[3, 0, 8], [0, 0, 0], [1, 1, 2]])
WEIGHTS = np.random.default_rng(0).random((3, 3), "f")


def pooling_model():
    items = Embedding(9, 4, mask_zero=True)
    features = {
        "mean": Feature(items, "mean"),
        "sum": EmbeddingBag(9, 3),
        "sqrtn": Feature(items, "sqrtn"),
    }
    ids, weights = keras.Input([3], dtype="int64", name="a"), keras.Input([3], name="b")
    rows = EmbeddingCollection(features, True)(dict.fromkeys(features, ids), {"sqrtn": weights})
    tower = tso.layers.Compiled(keras.layers.Dense(9))
    others = [EmbeddingBag(9, 2, mask_zero=True)(ids), keras.layers.Flatten()(Embedding(9, 2)(ids))]
    return keras.Model([ids, weights], tower(keras.layers.Concatenate()([rows, *others])))


def test_a_saved_model_pools_without_a_row_for_each_id(tmp_path):
    (model := pooling_model()).export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close([loaded.serve([IDS, WEIGHTS])], [model([IDS, WEIGHTS])])
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"SparseSegmentSum" in graph and b"UnsortedSegmentSum" not in graph
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be in"):
        loaded.serve([IDS + 1, WEIGHTS])


def test_a_function_exports_ragged_ids(tmp_path):
    model, ids = (
        keras.Sequential([EmbeddingBag(9, 2)]),
        tf.ragged.constant([[1, 2], [], [8]], "int64"),
    )
    (holder := tf.Module()).model, expected = model, model(ids)
    holder.serve = tf.function(model, [tf.RaggedTensorSpec([None, None], "int64")])
    tf.saved_model.save(holder, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close([loaded.serve(ids)], [expected])


def run_litert(file, ids):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(file)
    runner = interpreter.get_signature_runner()
    given = dict(zip(sorted(runner.get_input_details()), (ids, WEIGHTS)))
    return next(iter(runner(**given).values()))


def run_onnx(file, ids):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    return session.run(None, {it.name: x for it, x in zip(session.get_inputs(), (ids, WEIGHTS))})[0]


FORMATS = {"litert": ("tflite", run_litert), "onnx": ("onnx", run_onnx)}


@pytest.fixture(params=FORMATS)
def export(request, tmp_path):
    if not KERAS_3:
        pytest.skip("Keras 2 exports only a SavedModel.")
    pytest.importorskip("tf2onnx")
    suffix, run = FORMATS[request.param]

    def export(model):
        model.export(file := str(tmp_path / f"model.{suffix}"), format=request.param)
        return lambda ids: run(file, ids)

    export.format = request.param
    return export


@pytest.mark.medium(but=["litert"])
def test_pooling_runs_and_agrees_and_a_bad_id_is_an_error(export):
    expected = (model := pooling_model())([IDS, WEIGHTS])
    run = export(model)
    assert_close([run(IDS)], [expected], 1e-5)
    for bad in (IDS + 1, IDS - 1):
        with pytest.raises(Exception, match="out of (data )?bounds"):
            run(bad)


@pytest.mark.medium(but=["onnx-int4"])
@pytest.mark.slow(but=["*-int4"])
@pytest.mark.parametrize("kind", ["int8", "int4", "bfloat16"])
def test_quantized_rows_run_or_are_refused(export, kind, tmp_path):
    expected = (model := tso.tables.quantize(pooling_model(), kind))([IDS, WEIGHTS])
    if export.format == "litert":
        return assert_close([export(model)(IDS)], [expected], 1e-5)
    with pytest.raises(ValueError, match="ONNX has no ops for the quantized rows.*to_stock"):
        export(model)
    assert not list(tmp_path.iterdir())


def test_keys_are_refused_before_a_file_is_written(export, tmp_path):
    (model := keras.Sequential([keras.Input([3], dtype="int64"), Keyed(9, 2)]))(IDS)
    with pytest.raises(ValueError, match="no ops for the key map.*to_stock"):
        export(model)
    assert not list(tmp_path.iterdir())
