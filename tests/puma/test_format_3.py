"""The chip's state that format 3 added opens, whole, in every later release.

`python -m tests.puma.test_format_3`, once with each Keras, saved the files. It is never run again.
"""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.puma.tiles import SMOOTH, normal, stack, varied
from tests.support import KERAS_3, ROOT
from tf_sparse_optim import puma

keras = tf.keras

FOLDER = ROOT / "tests/fixtures/format_3/chip" / ("keras3" if KERAS_3 else "keras2")
X = 1 + normal(8, 6)


def unseeded():
    flaws = {"stuck_on": 0.05, "cell_spread": 0.02, "verify": puma.Verify(0.05, 3)}
    table = puma.MeasuredDevice([5, 30], [1, 1], [-0.01, 0.02], mean_error=[0.5, -1], **flaws)
    sliced = puma.Crossbar(weight_bits=6, cell_bits=4, adc_bits=None, device=table)
    layers = [keras.layers.Dense(4, name=name) for name in ("tile", "sliced", "read")]
    chip = puma.convert(
        stack(*layers, shape=(6,)),
        varied(SMOOTH, device=puma.PCM(**flaws)),
        overrides={"sliced": sliced},
    )
    if KERAS_3:
        chip.layers[0].enable_lora(1, b_initializer="ones")
    return chip


def from_file(way):
    if way == "whole":
        return keras.models.load_model(FOLDER / "chip.keras")
    chip = unseeded()
    if way == "checkpoint":
        tf.train.Checkpoint(chip).read(str(FOLDER / "chip")).assert_consumed()
    else:
        chip.load_weights(str(FOLDER / f"chip.{way}"))
    return chip


@pytest.mark.medium(but=["checkpoint"])
@pytest.mark.parametrize("way", ["whole", "weights.h5", "checkpoint", *([] if KERAS_3 else ["h5"])])
def test_it_opens_as_the_same_chip(way):
    if way == "whole" and tf.__version__.startswith("2.15."):
        pytest.skip("Its InputLayer cannot read the config of a later Keras.")
    assert_allclose(from_file(way)(X), np.load(FOLDER / "outputs.npy"), atol=2e-3)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    puma.calibrate(chip := unseeded(), X, smooth=0.5)
    puma.set_time(chip, 3600)
    read = puma.arrays(chip.layers[2])
    read["read/tile_0/slice_0/positive"] *= 0.5
    puma.load_arrays(chip.layers[2], read)
    chip.save(FOLDER / "chip.keras")
    for suffix in ("weights.h5", *([] if KERAS_3 else ["h5"])):
        chip.save_weights(str(FOLDER / f"chip.{suffix}"))
    tf.train.Checkpoint(chip).write(str(FOLDER / "chip"))
    np.save(FOLDER / "outputs.npy", chip(X))
