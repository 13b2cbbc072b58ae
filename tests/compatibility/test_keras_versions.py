"""A Keras that cannot work is named, with the cure, when a class is constructed."""

import runpy

import pytest

import tf_sparse_optim as tso
from tests.suite.test_callbacks import CALLBACKS
from tests.support import keras_3_only
from tf_sparse_optim._host.keras_api import PACKAGE

pytestmark = keras_3_only

CONSTRUCTORS = [
    tso.optimizers.SparseAdam,
    lambda: tso.optimizers.Lookahead("sgd"),
    lambda: tso.puma.SlicedTraining("sgd"),
    lambda: tso.layers.Embedding(2, 2),
    lambda: tso.puma.Dense(2),
    lambda: tso.puma.Conv2D(2, 2),
    *CALLBACKS.values(),
]


def check(message, capsys):
    for construct in CONSTRUCTORS:
        with pytest.raises(RuntimeError, match=message):
            construct()
    runpy.run_module("tf_sparse_optim", run_name="__main__")
    assert message in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend(backend, monkeypatch, capsys):
    monkeypatch.setattr(PACKAGE.backend, "backend", lambda: backend)
    check(f"runs on {backend}. Set KERAS_BACKEND=tensorflow", capsys)


def test_an_older_keras(monkeypatch, capsys):
    monkeypatch.setattr(PACKAGE, "__version__", "3.2.1")
    check("needs Keras 3.3 or later, and this is 3.2.1. Run `pip install --upgrade keras`", capsys)
