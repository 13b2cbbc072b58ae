"""No row changes hands between a recorded lookup and the step that applies its gradient."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import Keyed, adam, contents, drifting, model_on, train
from tests.keyed.test_map import held, int64
from tests.support import assert_close, assert_same, keras, stock, values
from tf_sparse_optim.ops._rows import read

pytestmark = pytest.mark.filterwarnings("error:(?!.*may move any row):UserWarning:tf_sparse_optim")
both_ways = pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])


def full_table():
    (layer := Keyed(2, 1, "zeros")).assign([1, 2], np.zeros((2, 1)))
    return layer, tso.optimizers.SparseSGD(1.0)


def run(function, traced):
    return (tf.function(function, autograph=False) if traced else function)()


@pytest.mark.medium(but=["native-eager"])
@pytest.mark.parametrize("how", ["eager", "traced", "inner function"])
def test_a_row_that_was_only_read_under_the_tape_stays(path, how):
    layer, optimizer = full_table()

    def look():
        return layer(int64([1, 2]), training=False)

    if how == "inner function":
        (look := tf.function(look))()

    def step():
        with tf.GradientTape() as tape:
            loss = 100 * tf.reduce_sum(look()) + layer(int64([3]), training=True)
        optimizer.apply_gradients([(tape.gradient(loss, layer.embeddings), layer.embeddings)])

    run(step, how == "traced")
    assert layer(int64([3])) == -1 and contents(layer) == {1: -100, 2: -100}
    layer(int64([3]), training=True)
    assert 3 in held(layer), "The step is over."


@pytest.mark.medium(but=["native-eager"])
@both_ways
def test_the_gradients_of_two_tapes_are_one_step(path, traced):
    layer, optimizer = full_table()

    def step():
        gradients = []
        for keys in ([1, 2], [3, 4]):
            with tf.GradientTape() as tape:
                rows = layer(int64(keys), training=True)
            gradients.append(tf.convert_to_tensor(tape.gradient(rows, layer.embeddings)))
        optimizer.apply_gradients([(sum(gradients), layer.embeddings)])

    with pytest.warns(UserWarning, match="gradient is dense"):
        run(step, traced)
    assert contents(layer) == {1: -1, 2: -1} and layer(int64([3])) == -2


@both_ways
def test_a_prediction_in_training_mode_leaves_rows_that_await_accumulation(traced):
    layer, optimizer = Keyed(2, 1, "zeros"), tso.optimizers.SparseSGD(gradient_accumulation_steps=2)

    def step():
        with tf.GradientTape() as tape:
            rows = layer(int64([1, 2]), training=True)
        optimizer.apply_gradients([(tape.gradient(rows, layer.embeddings), layer.embeddings)])

    run(step, traced)
    for keys in ([3, 4], [5, 6], [7]):
        run(lambda keys=keys: layer(int64(keys), training=True), traced)
    assert held(layer) == {1, 2}


@pytest.mark.medium(but=["native-after", "native-eager collection"])
@pytest.mark.parametrize("how", ["collection", "eager collection", "before", "after", "weights"])
def test_a_step_that_fails_on_another_feature_evicts_nothing(path, how):
    keyed, plain = Keyed(2, 1), tso.layers.EmbeddingBag(4, 1, name="plain")
    both = tso.layers.EmbeddingCollection({"keys": keyed, "ids": plain}, concatenate=True)
    optimizer = adam()

    def step(keys, ids, weights):
        with tf.GradientTape() as tape:
            if how == "before":
                rows = plain(ids) + keyed(keys, training=True)
            elif how == "after":
                rows = keyed(keys, training=True) + plain(ids)
            else:
                rows = both({"keys": keys, "ids": ids}, {"ids": weights}, training=True)
        variables = [keyed.embeddings, plain.embeddings]
        optimizer.apply_gradients(zip(tape.gradient(rows, variables), variables))

    specs = [tf.TensorSpec(*s) for s in (([1], "int64"), ([1, None], "int64"), ([1, None],))]
    step = step if "eager" in how else tf.function(step, specs)
    for key in (1, 2):
        step(int64([key]), int64([[3]]), tf.ones([1, 1]))
    before = contents(keyed)
    with pytest.raises(tf.errors.InvalidArgumentError, match="plain|ids"):
        step(int64([7]), int64([[3 if how == "weights" else 9]]), tf.ones([1, 1 + ("ts" in how)]))
    assert contents(keyed) == before
    step(int64([7]), int64([[3]]), tf.ones([1, 1]))
    assert held(keyed) == {2, 7}


STOCK = {"adam": stock.Adam, "adagrad": stock.Adagrad, "default": keras.optimizers.RMSprop}


@pytest.mark.medium(but=["adagrad-eager"])
@pytest.mark.slow(but=["adam-traced", "adagrad-eager", "adagrad-built", "default-wrapped"])
@pytest.mark.parametrize("how", ["eager", "traced", "built", "wrapped"])
@pytest.mark.parametrize("kind", STOCK.values(), ids=STOCK)
def test_a_new_key_has_fresh_slots_in_a_stock_optimizer(kind, how):
    found = []
    for capacity in (100, 8):
        optimizer = kind(0.1)
        if how == "wrapped":
            optimizer = tso.optimizers.Lookahead(getattr(stock, kind.__name__)(0.1), 100)
        model = model_on(table := Keyed(capacity, 3, seed=1), optimizer, run_eagerly=how == "eager")
        if how == "built":
            build = (
                optimizer.build if hasattr(optimizer, "build") else optimizer._create_all_weights
            )
            build(model.trainable_variables)
        train(model, range(11))
        found.append([table(int64(np.unique(drifting(10)[0]))), model.layers[-1].kernel])
    assert table.statistics().evicted >= 14
    assert_close(*found, 1e-6)


class Untold(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = Keyed(50, 1, "zeros")

    def call(self, keys):
        return self.table(keys)


@pytest.mark.medium(but=["False"])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_subclassed_model_without_training_admits_keys_in_fit(strategy, is_mirrored):
    with (strategy if is_mirrored else tf.distribute.get_strategy()).scope():
        (model := Untold()).compile(tso.optimizers.SparseSGD(2.0), "mse")
    keys = (np.arange(4) + 1) << 40
    model.fit(keys, np.arange(4.0), verbose=0)
    model.evaluate(keys + 1, np.arange(4.0), verbose=0), model.predict(keys + 2, verbose=0)
    assert contents(model.table) == dict(zip(keys, range(4)))


@pytest.mark.parametrize("is_first_taped", [False, True])
def test_a_trace_without_training_is_not_used_both_ways(is_first_taped):
    (table := Keyed(5, 1)).build()
    function = tf.function(lambda keys: table(keys))

    def call(is_taped):
        if not is_taped:
            return function(int64([7]))
        with tf.GradientTape():
            return function(int64([8]))

    call(is_first_taped)
    with pytest.raises(RuntimeError, match="Pass `training=True`"):
        call(not is_first_taped)
    assert held(table) == ({8} if is_first_taped else set())


@pytest.mark.parametrize("wrap", [tso.optimizers.MovingAverage, tso.optimizers.Lookahead])
def test_an_average_that_was_built_first_visits_only_touched_rows(wrap):
    model = model_on(table := Keyed(1000, 3), optimizer := wrap(adam()))
    optimizer.build(model.trainable_variables)
    train(model, range(3))
    name = "average_stamp" if wrap is tso.optimizers.MovingAverage else "ahead"
    slot = optimizer._state(name, table.embeddings)
    assert 0 < np.count_nonzero(read(slot)) <= 8


def test_keys_that_fit_has_rounded_are_refused():
    model = keras.Sequential([keras.Input([], dtype="int64"), table := Keyed(100, 1)])
    model.compile(adam(), "mse")
    model.fit(np.arange(50.0), np.ones(50), verbose=0)
    before = values(table.weights)
    with pytest.raises(tf.errors.InvalidArgumentError, match="came as float32, and are"):
        model.fit(1e9 + np.arange(50.0), np.ones(50), verbose=0)
    assert_same(table.weights, before)


def test_keys_that_an_input_has_cut_are_refused():
    model = keras.Sequential([keras.Input([], dtype="int32"), table := Keyed(100, 1)])
    model.compile(adam(), "mse")
    model.fit(np.arange(5), np.ones(5), verbose=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="were cut to int32"):
        model.fit(np.arange(5) << 32, np.ones(5), verbose=0)
    assert table.size() == 5
