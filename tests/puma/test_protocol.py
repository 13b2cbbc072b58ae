"""A new kind of hardware is one class, and nothing else knows the kinds."""

import ast
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.puma.tiles import normal, stack
from tests.support import ROOT
from tf_sparse_optim import puma
from tf_sparse_optim.puma._hardware.codes import range_of, snap
from tf_sparse_optim.puma._hardware.counts import Counts, cut
from tf_sparse_optim.puma._hardware.protocol import Hardware

keras = tf.keras


@dataclasses.dataclass(frozen=True)
class Sram(Hardware):
    """Digital cells, which only round."""

    _KIND = "sram"

    rows: int = 64
    cols: int = 64
    bits: int = 4
    input_range: float | None = None

    def _multiply(self, operands, chip):
        flat = operands.by_example()
        x = snap(flat.x, flat.input_range(self.input_range), self.bits)
        kernel = snap(flat.kernel, range_of(flat.kernel, None), self.bits)
        return flat.window.float_product(x, kernel), lambda _: (x, kernel)

    def _count(self, size):
        array = self.rows, self.cols
        return Counts(size.groups, cut(size.rows, self.rows), size.columns, array, 8, self.bits)


def test_a_third_kind_is_converted_calibrated_priced_trained_and_saved(tmp_path):
    model, x = stack(keras.layers.Conv1D(3, 2, name="c"), shape=(4, 50)), normal(32, 4, 50)
    chip = puma.convert(model, Sram(bits=6))
    puma.calibrate(chip, x, percentile=100, verbose=False)
    assert chip.layers[0].crossbar == Sram(bits=6, input_range=float(abs(x).max()))

    def rounded(values):
        return np.rint(values * (31 / abs(values).max())) * (abs(values).max() / 31)

    model.set_weights([rounded(model.get_weights()[0]), np.zeros(3)])
    assert_allclose(chip(x), model(rounded(x)), atol=1e-5)
    assert 0 < puma.validate(chip, x, print_fn=None)["c"]["error"] < 0.1
    row = puma.summary(chip, print_fn=None)["c"]
    assert (row["arrays"], row["conversions"]) == (2, 3 * 2 * 3) and row["energy_nj"] > 0
    chip.save(tmp_path / "chip.keras")
    assert_array_equal(keras.models.load_model(tmp_path / "chip.keras")(x), chip(x))
    chip.compile(keras.optimizers.SGD(0.3), "mse")
    losses = chip.fit(x, np.zeros((32, 3, 3)), epochs=9, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2


@pytest.mark.medium(but=["_analog"])
@pytest.mark.parametrize("own", ["_crossbar", "_analog"])
def test_no_other_folder_imports_a_kind(own):
    for file in (ROOT / "tf_sparse_optim").rglob("*.py"):
        if file.parent.name != own and file != ROOT / "tf_sparse_optim/puma/__init__.py":
            nodes = ast.walk(ast.parse(file.read_text()))
            imported = [it.module for it in nodes if isinstance(it, ast.ImportFrom)]
            assert not [it for it in imported if f"puma.{own}" in it], file
