"""Slices of more than 16 bits live in int64 variables. Files that hold them as int32 still open.

`python -m tests.puma.test_wide_slices` wrote the fixtures, with format 1's release.
"""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.optimizers.test_saving import FORMATS, save, train
from tests.project.test_saved_formats import HOST, POINTS, compiled, listed, whole
from tests.support import KERAS_3, ROOT, assert_close, assert_same, keras, state

FOLDER = ROOT / "tests/fixtures/int32_slices" / HOST
# When these files were saved, Keras 2 left the optimizer out of the other two.
OLD_FORMATS = [f for f in FORMATS if KERAS_3 or f not in ("m.keras", "m.weights.h5")]
DESIGN = {"slice_bits": (16, 24), "precision": 32, "digit_bits": 16, "seed": 1}


def sliced():
    return compiled(tso.puma.SlicedTraining(tso.optimizers.SparseSGD(0.05), crs_every=2, **DESIGN))


def load(file, is_built=True):
    if file.name in ("m.keras", "m.h5"):
        return keras.models.load_model(file)
    model = sliced()
    if is_built:
        model.optimizer.build(model.trainable_variables)
    if file.name == "checkpoint":
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(file))
    else:
        model.load_weights(file)
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "is_built"), [*((f, True) for f in OLD_FORMATS), ("checkpoint", False)]
)
def test_old_and_new_files_open(name, is_built, tmp_path):
    saved = json.loads((FOLDER / "expected.json").read_text())
    model = load(FOLDER / name, is_built)
    assert_close(listed(whole(model)), saved, 0)
    assert not [v for v in state(model.optimizer) if v.dtype == "int32" and len(v.shape)]
    save(train(model), str(tmp_path / name))
    assert_same(whole(load(tmp_path / name, is_built)), whole(model))


def test_replicas_open_an_old_checkpoint(strategy, tmp_path):
    with strategy.scope():
        model = load(FOLDER / "checkpoint")
    save(model, str(tmp_path / "checkpoint"))
    saved = json.loads((FOLDER / "expected.json").read_text())
    assert_close(listed(whole(load(tmp_path / "checkpoint"))), saved, 0)


def test_sliced_weights_open_an_old_checkpoint_and_export(tmp_path):
    weights = tso.puma.SlicedWeights(np.zeros_like(POINTS), **DESIGN)
    tf.train.Checkpoint(weights).read(str(FOLDER / "weights")).assert_consumed()
    assert_same(weights.slices, tso.puma.SlicedWeights(POINTS, **DESIGN).slices)
    tf.saved_model.save(weights, str(tmp_path))
    assert_same(tf.saved_model.load(str(tmp_path))._slices, weights.slices)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    model = train(sliced())
    for name in FORMATS:
        save(model, str(FOLDER / name))
    (FOLDER / "expected.json").write_text(json.dumps(listed(whole(model))))
    tf.train.Checkpoint(tso.puma.SlicedWeights(POINTS, **DESIGN)).write(str(FOLDER / "weights"))
