"""`search`, against trying every choice."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.puma.tiles import QUIET, normal, stack, varied
from tf_sparse_optim import puma

keras = tf.keras
layers = keras.layers

X = normal(64, 24)
DESIGNS = {"coarse": puma.Crossbar(weight_bits=3), "fine": puma.Crossbar(weight_bits=9)}


def network():
    model = stack(*(layers.Dense(n, name=it) for n, it in zip((40, 6, 3), "abc")), shape=(24,))
    model.compile("sgd", "mse", metrics=["accuracy"], run_eagerly=True)
    return model


def test_the_front_is_that_of_all_choices():
    model = network()
    y, points = model(X), []
    for choice in itertools.product(DESIGNS.values(), repeat=3):
        chip = puma.convert(model, overrides=dict(zip("abc", choice)))
        points.append(
            (puma.summary(chip, print_fn=None).total["energy_nj"], np.mean((chip(X) - y) ** 2))
        )
    front = sorted(p for p in points if not any(q[0] <= p[0] and q[1] < p[1] for q in points))
    rows = puma.search(model, X, y, DESIGNS, verbose=False)
    np.testing.assert_allclose([(row["energy_nj"], row["loss"]) for row in rows], front, rtol=1e-4)
    assert len(rows) > 2 and rows[0] == rows.uniform["coarse"]
    rising = [
        row["accuracy"]
        for row in puma.search(model, X, y, DESIGNS, metric="accuracy", verbose=False)
    ]
    assert rising == sorted(set(rising)) and len(rising) > 1


@pytest.mark.medium
def test_a_rows_overrides_give_its_chip():
    model, x = stack(layers.Dense(5), layers.SimpleRNN(3), shape=(2, 12)), X.reshape(-1, 2, 12)
    model.compile("sgd", "mse", run_eagerly=True)
    designs = [
        varied(QUIET, device=puma.PCM(), adc_bits=3),
        puma.Crossbar(weight_bits=5, adc_bits=2),
    ]
    rows = puma.search(model, x, model(x), designs, calibration=x, verbose=False)
    for row in [*rows, *rows.uniform.values()]:
        chip = puma.convert(model, overrides=row["overrides"])
        assert np.mean((chip(x) - model(x)) ** 2) == pytest.approx(row["loss"], rel=1e-4)
        assert puma.summary(chip, print_fn=None).total["area_mm2"] == pytest.approx(row["area_mm2"])


def test_evaluations_grow_with_layers_times_designs():
    class Counted(keras.Sequential):
        count = 0

        def evaluate(self, *args, **kwargs):
            Counted.count += 1
            return super().evaluate(*args, **kwargs)

    model = Counted([keras.Input([24]), *(layers.Dense(4 + it) for it in range(5))])
    model.compile("sgd", "mse", run_eagerly=True)
    puma.search(
        model, X, model(X), [*DESIGNS.values(), puma.Crossbar(weight_bits=5)], verbose=False
    )
    assert 3 + 5 * 2 < Counted.count <= 3 + 5 * 2 + 24


@pytest.mark.parametrize(
    ("change", "field"),
    [({"metric": "auc"}, "metric"), ({"chips": 0}, "chips"), ({"cost": 1}, "cost")],
)
def test_an_impossible_setting_is_named(change, field):
    with pytest.raises((ValueError, TypeError), match=f"`{field}`"):
        puma.search(network(), X, X[:, :3], DESIGNS, verbose=False, **change)


def test_the_plot_has_the_front_and_the_uniform_designs():
    figure, model = pytest.importorskip("matplotlib.figure").Figure(), network()
    rows = puma.search(model, X, model(X), DESIGNS, verbose=False)
    front, uniform = rows.plot(axes=figure.subplots()).lines
    assert list(front.get_xdata()) == [row["energy_nj"] for row in rows]
    assert list(uniform.get_ydata()) == [row["loss"] for row in rows.uniform.values()]
