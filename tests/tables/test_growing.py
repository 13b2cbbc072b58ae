"""A trained model gets one more feature, or more rows."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import STACKS, Keyed, adam, contents
from tests.support import assert_close, assert_same, keras, stock, values
from tests.tables.test_checkpoints import Checkpoints, everything
from tf_sparse_optim.layers import Embedding, EmbeddingCollection

RNG = np.random.default_rng(0)
X, Y = {name: RNG.integers(0, 9, 16) for name in ("age", "item", "user", "zip")}, RNG.random(16)


class Ranker(keras.Model):
    def __init__(self, names, optimizer=None, rows=9):
        super().__init__()
        self.tables = {
            n: Keyed(9, 2, name=n) if n == "user" else Embedding(rows, 2, name=n) for n in names
        }
        self.rows = EmbeddingCollection(dict(self.tables), concatenate=True)
        self.hidden, self.out = keras.layers.Dense(3, name="hidden"), keras.layers.Dense(1)
        self(X)
        if optimizer:
            self.compile(optimizer(), "mse")

    def call(self, batch, training=None):
        return self.out(self.hidden(self.rows(batch, training=training)))


def saved(folder, names=("item", "user", "zip"), optimizer=adam):
    (model := Ranker(names, optimizer)).fit(X, Y, batch_size=4, verbose=0)
    Checkpoints(model, folder).save()
    return model


@pytest.mark.medium(but=["adam"])
@pytest.mark.slow(but=["adam", "exact_decay"])
@pytest.mark.parametrize("name", ["adam", "exact_decay", "ema", "average_of_lookahead"])
def test_a_partial_restore_takes_what_both_have(name, tmp_path, capsys):
    old = saved(tmp_path, optimizer=STACKS[name])
    new = Ranker(["user", "age", "item"], STACKS[name], rows=12)
    age, checkpoints = values(new.tables["age"].weights), Checkpoints(new, tmp_path)
    with pytest.raises(ValueError, match=r"restore\(partial=True\)"):
        checkpoints.restore()
    assert checkpoints.restore(partial=True) == 4
    assert_close([new.tables["item"].get_weights()[0][:9]], old.tables["item"].weights)
    assert_close(contents(new.tables["user"]).values(), contents(old.tables["user"]).values())
    assert_same([*new.tables["age"].weights, *new.out.weights], age + values(old.out.weights))
    if name != "average_of_lookahead":
        slots = [it.optimizer.slot(it.tables["item"].embeddings, "velocity") for it in (new, old)]
        assert_close([slots[0][:9]], slots[1:])
    assert checkpoints.fresh == ["'age/embeddings' of the feature 'age'"]
    assert checkpoints.unused == ["'zip/embeddings' of the feature 'zip'"]
    assert "Left fresh: 'age/embeddings'" in capsys.readouterr().out
    new.fit(X, Y, batch_size=4, verbose=0)
    checkpoints.save()
    again = Ranker(["user", "age", "item"], STACKS[name], rows=12)
    assert Checkpoints(again, tmp_path).restore(partial=True) == 8
    assert_same(everything(again), everything(new))


def test_a_layer_that_has_grown_is_fresh_as_a_whole_and_so_is_a_stock_optimizer(tmp_path):
    old = saved(tmp_path, ["item"], lambda: stock.Adam(0.1))
    new = Ranker(["item", "age"], lambda: stock.Adam(0.1))
    hidden = values(new.hidden.weights)
    (checkpoints := Checkpoints(new, tmp_path)).restore(partial=True)
    assert_same([*new.hidden.weights, *new.out.weights], hidden + values(old.out.weights))
    assert {"'hidden/bias'", "the optimizer"} < {*checkpoints.fresh}
    assert int(np.array(new.optimizer.iterations)) == 0


def test_a_model_with_nothing_in_common_is_refused(tmp_path):
    saved(tmp_path)
    other = keras.Sequential([keras.Input([5]), keras.layers.Dense(7)])
    with pytest.raises(ValueError, match="no layer is in both"):
        Checkpoints(other, tmp_path).restore(partial=True)


def test_warm_start_leaves_a_new_variable_fresh(capsys):
    (old := Embedding(9, 2, name="old")).build(), (new := Embedding(9, 2, name="new")).build()
    other, optimizer = stock.Adam(0.1), adam()
    other.apply_gradients([(tf.ones([9, 2]), old.embeddings)])
    optimizer.build([new.embeddings, old.embeddings])
    optimizer.warm_start(other)
    slots = [optimizer.slot(it.embeddings, "momentum") for it in (old, new)]
    assert_close(slots, [np.full((9, 2), 0.1), np.zeros((9, 2))])
    assert "Left fresh" in capsys.readouterr().out


@pytest.mark.slow(but=["exact"])
@pytest.mark.parametrize("name", ["adam", "exact", "ema"])
def test_resize_takes_a_subclassed_model(name):
    (model := Ranker(["item", "user"], STACKS[name])).fit(X, Y, batch_size=4, verbose=0)
    copy = tso.tables.resize(model, {"item": 20, "user": 30})
    assert (copy.tables["item"].input_dim, copy.tables["user"].capacity) == (20, 30)
    assert model.tables["item"].input_dim == 9
    for each in (model, copy):
        each.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert_close([copy(X)], [model(X)], 1e-5)
    assert copy({**X, "item": X["item"] + 11}).shape == (16, 1)


def test_keys_of_gives_the_keys_of_items():
    (table := Keyed(9, 1))(tf.constant(["tea"]), training=True)
    assert_same(
        [table.keys_of(["tea"]), table.keys_of(np.array(["tea"], object))], [table.items()[0]] * 2
    )
