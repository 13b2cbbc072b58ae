"""Keyed tables with the optimizers."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.keyed.models import RULES, STACKS, Keyed, adam, contents, drifting, model_on, train
from tests.keyed.test_map import held, int64
from tests.support import assert_close, assert_same, keras, state, values

pytestmark = pytest.mark.filterwarnings("error:.*(sweep|stock optimizer)")


def usual(names, table):
    marks = {name: () if name in names.split() else pytest.mark.slow for name in table}
    return [pytest.param(table[name], id=name, marks=mark) for name, mark in marks.items()]


# LAMB's step depends on the norm of all rows, those of other keys included.
BY_ROW = {name: make for name, make in RULES.items() if not name.startswith("LAMB")}


@pytest.mark.slow(but=["native-adam"])
@pytest.mark.parametrize("optimizer", usual("adam", {**BY_ROW, "adam": adam}))
def test_it_trains_as_a_plain_table_with_the_same_first_rows(path, optimizer):
    keys = int64((np.arange(32) - 3) << 40)
    first = Keyed(32, 3, seed=1)(keys, training=True).numpy()
    plain = model_on(tso.layers.Embedding(32, 3, keras.initializers.Constant(first)), optimizer())
    train(plain, range(16), lambda step: ((drifting(step)[0] >> 40) + 3, drifting(step)[1]))
    train(keyed := model_on(table := Keyed(8, 3, seed=1), optimizer()), range(16))
    assert table.statistics().evicted == 24
    assert_close(
        [table(keys[-8:]), keyed.layers[-1].kernel], [plain.weights[0][-8:], plain.weights[1]]
    )


@pytest.mark.medium(but=["native-exact"])
@pytest.mark.slow(but=["native-exact", "native-average_of_lookahead", "tensorflow-accumulation"])
@pytest.mark.parametrize("optimizer", STACKS.values(), ids=STACKS)
def test_a_reused_row_is_as_good_as_an_unused_one(path, optimizer):
    found = []
    for capacity in (100, 8):
        model = model_on(table := Keyed(capacity, 3, seed=1), optimizer(), run_eagerly=True)
        train(model, range(11))
        keys, outer = int64(np.unique(drifting(10)[0])), model.optimizer
        found.append([table(keys), model.layers[-1].kernel])
        if hasattr(type(outer), "swap_weights"):
            outer.swap_weights()
        elif getattr(outer, "use_ema", False):
            outer.finalize_variable_values(model.trainable_variables)
        found[-1].append(table(keys))
    assert table.statistics().evicted >= 14
    assert_close(*found, 1e-6)


def stepper(layer, optimizer, traced, look_up=None):
    def step(*keys):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum((look_up or layer)(each, training=True)) for each in keys)
        optimizer.apply_gradients([(tape.gradient(loss, layer.embeddings), layer.embeddings)])

    step = tf.function(step, autograph=False) if traced else step
    return lambda *keys: step(*map(int64, keys))


@pytest.mark.slow(but=["native"])
def test_every_optimizer_resets_its_slots(path):
    (layer := Keyed(1, 2)).build()
    first, second = adam(), tso.optimizers.SparseAdagrad(initial_accumulator_value=0.5)
    for optimizer in (first, second):
        optimizer.build([layer.embeddings])
    for optimizer in (first, second):
        stepper(layer, optimizer, traced=True)([7])
    layer(int64([8]), training=True)
    assert not first.slot(layer.embeddings, "m").numpy().any()
    assert (second.slot(layer.embeddings, "accumulator").numpy() == 0.5).all()


def test_a_trace_that_cannot_reset_a_later_optimizer_is_refused():
    (layer := Keyed(1, 2)).build()
    (step := stepper(layer, adam(), traced=True))([7])
    (later := adam()).build([layer.embeddings])
    with pytest.raises(RuntimeError, match="traced before SparseAdam was built"):
        step([8])
    assert held(layer) == {7} and later


@pytest.mark.medium(but=["native-lru-inner function"])
@pytest.mark.slow(but=["native-lru-inner function", "tensorflow-lfu-function"])
@pytest.mark.parametrize("how", ["eager", "function", "inner function"])
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_row_of_this_step_is_never_evicted(path, how, evict):
    (layer := Keyed(3, 1, "zeros", evict=evict)).build()
    inner = tf.function(lambda keys, training: layer(keys, training=True), reduce_retracing=True)
    optimizer = tso.optimizers.SparseSGD(1.0)
    step = stepper(layer, optimizer, how == "function", inner if "inner" in how else None)
    step([1, 2], [3, 4])
    assert contents(layer) == {1: -1, 2: -1, 3: -1} and layer(int64([4])) == -1
    step([5, 5, 3], [6, 7])
    assert contents(layer) == {5: -2, 6: -1, 3: -2} and layer(int64([7])) == -2


@pytest.mark.parametrize("traced", [False, True])
def test_a_row_that_awaits_accumulation_is_never_evicted(traced):
    (layer := Keyed(2, 1, "zeros")).build()
    step = stepper(layer, tso.optimizers.SparseSGD(3.0, gradient_accumulation_steps=3), traced)
    for key in (1, 2, 3):
        step([key])
    assert contents(layer) == {1: -1, 2: -1} and layer(int64([3])) == -1
    step([3])
    assert held(layer) == {2, 3}


def test_several_steps_in_one_execution_equal_single_ones():
    data, found = [np.concatenate(x) for x in zip(*map(drifting, range(12)))], []
    for count in (1, 4):
        model = model_on(Keyed(5, 3, seed=1), adam(), steps_per_execution=count)
        model.fit(*data, batch_size=6, shuffle=False, verbose=0)
        found.append(values(model.weights))
    assert_same(*found)


@pytest.mark.slow(but=["native"])
def test_a_full_table_that_may_not_evict_warns_once(path):
    model = model_on(table := Keyed(8, 3, evict=None), adam())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is full")
        train(model, range(4))
    with pytest.warns(UserWarning, match="is full") as caught:
        train(model, range(4, 7))
    assert sum("is full" in str(each.message) for each in caught) == 1
    assert table.statistics()[:2] == (8, 0) and table.embeddings.numpy()[0].all()


@pytest.mark.slow(but=["native"])
def test_inference_and_a_frozen_layer_change_nothing(path):
    model = model_on(table := Keyed(8, 3, ttl=5, min_count=2), adam())
    train(model, range(3))
    before = values(table.weights)
    (
        model.evaluate(*drifting(9), verbose=0),
        table(drifting(2)[0]),
        table(int64([5, 5]), training=False),
    )
    table.trainable = False
    table(int64([5, 5]), training=True)
    table.trainable = True
    assert_same(table.weights, before)


@pytest.mark.slow(but=["native"])
def test_assigning_and_removing_between_steps_of_exact_mode(path):
    model = model_on(table := Keyed(20, 3), optimizer := adam(exact=True))
    train(model, range(7))
    old, gone = drifting(0)[0][0]
    table.assign([old, 99], np.ones((2, 3))), table.remove([gone])
    assert_same([table(int64([old, 99, gone]))], [[[1] * 3, [1] * 3, [0] * 3]])
    train(model, [7])
    coasted, idle = table(int64([old, 99])).numpy()
    assert (coasted != 1).all() and (idle == 1).all()
    moments = optimizer.slot(table.embeddings, "m").numpy()
    assert np.count_nonzero(moments.any(1)) == table.size() - 1


def test_xla_predicts_and_refuses_to_train():
    model = model_on(table := Keyed(8, 3, mask_value=0, ttl=2), adam())
    train(model, range(6))
    keys = int64(np.concatenate([drifting(step)[0] for step in (0, 5)]))
    assert_close([tf.function(table, jit_compile=True)(keys)], [table(keys)], 1e-7)
    model.compile(adam(), "mse", jit_compile=True)
    with pytest.raises(ValueError, match="does not compile under XLA"):
        train(model, [0])


@pytest.mark.slow(but=["native-mixed_float16"])
@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16", "float64"])
def test_other_precisions(path, policy):
    expected = model_on(Keyed(8, 3, seed=1), tso.optimizers.SparseSGD(0.1, 0.5))
    keras.mixed_precision.set_global_policy(policy)
    model = model_on(table := Keyed(8, 3, seed=1), tso.optimizers.SparseSGD(0.1, 0.5))
    keras.mixed_precision.set_global_policy("float32")
    train(model, range(6)), train(expected, range(6))
    assert table(int64([1])).dtype == policy.removeprefix("mixed_")
    assert_close(model.weights[:1], values(expected.weights[:1]), 0.01)


@pytest.mark.slow(but=["exact-6"])
@pytest.mark.parametrize("capacity", [6, 40])
@pytest.mark.parametrize("name", ["exact", "average_of_lookahead"])
def test_resizing_keeps_the_recent_keys_and_their_state(name, capacity):
    model = model_on(table := Keyed(12, 3, seed=1, name="table"), STACKS[name]())
    train(model, range(7))
    last = drifting(6)[0] % (4 << 40) + (5 << 40), drifting(6)[1]
    train(model, [0], lambda _: last)
    copy = tso.tables.resize(model, {"table": capacity})
    resized = copy.get_layer("table")
    assert resized.size() == min(capacity, 12) and held(resized) <= held(table)
    for each in (model, copy):
        train(each, range(4), lambda _: last)
    keys = int64([*held(resized)])
    assert_close([resized(keys)], [table(keys)], 1e-6)
    assert len(state(copy.optimizer)) == len(state(model.optimizer))


def test_the_tools_know_it():
    model = model_on(Keyed(8, 3, name="table"), adam(exact=True))
    [line] = tso.tables.audit(model, *drifting(0), print_fn=None)
    assert not line.grows and model.get_layer("table").size() == 0
    with pytest.raises(ValueError, match="cannot express table .KeyedEmbedding"):
        tso.tables.to_stock(model)
