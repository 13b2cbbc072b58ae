"""What saves must load, and train on as it would have. Otherwise it is refused."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.optimizers.test_saving import compiled, outcome, train
from tests.support import (
    KERAS_3,
    assert_close,
    assert_same,
    keras,
    keras_2_only,
    ratings,
    recommender,
    values,
)
from tf_sparse_optim._host.distribute.sharding import join
from tf_sparse_optim._host.keras import functions

pytestmark = pytest.mark.filterwarnings("ignore:.*(HDF5|sweep)")
ours = tso.optimizers
FILES = ["m.keras"] if KERAS_3 else ["m.keras", "m.h5"]
IDS = ratings()[0]


def with_optimizer(optimizer, **embedding):
    model = recommender(**{"layer": tso.layers.Embedding, **embedding})
    model.compile(optimizer, "mse")
    return model


def reloaded(model, file, **options):
    """As in another process, which has none of this one's functions."""
    model.save(str(file))
    functions._alive.clear()
    return keras.models.load_model(str(file), **options)


@keras_2_only
@pytest.mark.parametrize("case", ["loss scaling", "frozen since", "untrained", "keyed"])
def test_keras_2_resumes_from_a_keras_file(tmp_path, case):
    optimizer = ours.SparseAdam(0.05)
    if case == "loss scaling":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
    model = with_optimizer(
        optimizer, **({"layer": tso.layers.KeyedEmbedding} if case == "keyed" else {})
    )
    if case != "untrained":
        train(model)
    model.get_layer("out").trainable = case != "frozen since"
    model.compile(optimizer, "mse")
    loaded = reloaded(model, tmp_path / "m.keras")
    assert_same(train(loaded).weights, train(model).get_weights())
    assert case != "loss scaling" or loaded.optimizer.loss_scale == optimizer.loss_scale == 2**18


@keras_2_only
@pytest.mark.slow(but=["everything"])
@pytest.mark.parametrize("kind", ["everything", "lean", "MovingAverage"])
def test_a_saved_model_of_keras_2_serves_and_trains_only_after_compile(tmp_path, kind):
    model = train(compiled(kind))
    loaded = reloaded(model, tmp_path / "saved")
    with pytest.raises(RuntimeError, match="without its optimizer's state.*`compile`"):
        train(loaded)
    assert_same([loaded(IDS)], [model(IDS)])
    with pytest.raises(RuntimeError, match="without its optimizer's state"):
        train(reloaded(loaded, tmp_path / "again.keras"))
    for each in (model, loaded):
        each.compile(ours.SparseAdam(0.05), "mse")
    assert_close(train(loaded).weights, train(model).get_weights())


@keras_2_only
@pytest.mark.parametrize("wrap", [lambda it: it, ours.Lookahead], ids=["alone", "wrapped"])
def test_a_saved_model_from_before_its_first_step_trains_once_its_state_is_set(tmp_path, wrap):
    model = train(with_optimizer(wrap(ours.SparseAdam(0.05, gradient_accumulation_steps=4))))
    loaded = reloaded(model, tmp_path / "saved")
    loaded.optimizer.build(loaded.trainable_variables)
    with pytest.raises(RuntimeError, match="without its optimizer's state"):
        train(loaded)
    loaded.optimizer.set_weights(model.optimizer.get_weights())
    assert_close(train(loaded).weights, train(model).get_weights())


@keras_2_only
def test_a_saved_model_that_has_not_trained_loses_nothing(tmp_path):
    model = compiled("SparseAdam")
    assert outcome(train(reloaded(model, tmp_path / "saved"))) == outcome(train(model))


@keras_2_only
@pytest.mark.parametrize("kind", ["SparseAdam", "everything"])
def test_an_h5_file_whose_state_does_not_fit_refuses_to_train(tmp_path, kind):
    model = train(compiled(kind))
    model.get_layer("out").trainable = False
    with pytest.raises(RuntimeError, match="without its optimizer's state"):
        train(reloaded(model, tmp_path / "m.h5"))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("layer", [keras.layers.Embedding, tso.layers.Embedding], ids=["stock", ""])
def test_a_bfloat16_table_resumes(tmp_path, file, layer):
    model = train(with_optimizer(ours.SparseAdam(0.05), layer=layer, dtype="bfloat16"))
    loaded = train(reloaded(model, tmp_path / file))
    for found, wanted in zip(loaded.get_weights(), train(model).get_weights(), strict=True):
        assert found.tobytes() == wanted.tobytes()


def sharding(count):
    """Splits new variables as a `ParameterServerStrategy` does."""

    def create(usual, **arguments):
        first = arguments["initial_value"]
        if max(tuple(arguments.get("shape") or ())[:1], default=0) < count:
            return usual(**arguments)
        pieces = np.array_split(first() if callable(first) else first, count)
        own = [
            {"initial_value": piece, "shape": None, "name": f"{arguments['name']}/part_{index}"}
            for index, piece in enumerate(pieces)
        ]
        return join([usual(**arguments | it) for it in own], arguments["name"])

    return tf.variable_creator_scope(create)


@keras_2_only
@pytest.mark.parametrize("file", FILES)
def test_shards_load_whole_or_as_other_shards(tmp_path, file):
    with sharding(2):
        model = with_optimizer(ours.SparseAdam(0.05))
    assert len(train(model).weights) == 5
    loaded = reloaded(model, tmp_path / file)
    assert len(loaded.weights) == 3
    assert_close([loaded(IDS)], [model(IDS)], 1e-6)
    with pytest.raises(RuntimeError, match="without its optimizer's state"):
        train(loaded)
    with sharding(3):
        other = keras.models.load_model(tmp_path / file, compile=False)
    assert len(other.weights) == 7
    assert_close([other(IDS)], [model(IDS)], 1e-6)


@keras_2_only
@pytest.mark.parametrize("file", FILES)
def test_sharded_keys_are_refused_before_the_file_is_touched(tmp_path, file):
    class Keys(keras.layers.Layer):
        def build(self, _):
            self.keys = self.add_weight("keys", [4], tf.int64, "zeros", trainable=False)

    with sharding(2):
        model = keras.Sequential([keras.Input([1]), Keys(name="users")])
    (tmp_path / file).write_text("good")
    with pytest.raises(ValueError, match="'users' are sharded.*Checkpoints"):
        model.save(str(tmp_path / file))
    assert (tmp_path / file).read_text() == "good"


KNOB = {"value": 0.5}


def knob():
    return KNOB["value"]


MAKERS = {
    "momentum": lambda function: ours.SparseSGD(0.05, momentum=function),
    "learning_rate": lambda function: ours.Lookahead(ours.SparseSGD(function)),
    "beta_1": lambda function: ours.SparseAdam(0.05, beta_1=function, exact=True),
}


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("argument", MAKERS)
def test_a_function_stays_that_function(tmp_path, monkeypatch, file, argument):
    model = train(with_optimizer(MAKERS[argument](knob)))
    loaded = reloaded(model, tmp_path / file, custom_objects={"knob": knob})
    monkeypatch.setitem(KNOB, "value", 0.125)
    assert outcome(train(loaded)) == outcome(train(model))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("argument", MAKERS)
def test_without_its_function_a_model_serves_and_refuses_to_train(tmp_path, file, argument):
    held = tf.Variable(0.5)
    model = train(with_optimizer(MAKERS[argument](function := lambda: held)))
    loaded = reloaded(model, tmp_path / file)
    with pytest.raises(ValueError, match=f"`{argument}` was the function <lambda>"):
        train(loaded)
    assert_same([loaded(IDS)], [model(IDS)])
    setattr(loaded.optimizer, argument, function)
    assert outcome(train(loaded)) == outcome(train(model))


def test_a_copy_in_one_process_has_the_very_function():
    config = ours.SparseSGD(momentum=(function := lambda: 0.5)).get_config()
    assert ours.SparseSGD.from_config(json.loads(json.dumps(config))).momentum is function


POWER = 2


@pytest.mark.parametrize("file", FILES)
def test_a_lambda_as_scale_fn_is_saved_as_in_a_lambda_layer(tmp_path, file):
    top = 0.5
    schedule = ours.CyclicalLearningRate(0.01, 0.1, 1, lambda x: top / tf.pow(x, POWER))
    model = train(with_optimizer(ours.SparseSGD(schedule)))
    if file.endswith(".keras"):
        with pytest.raises(ValueError, match="safe_mode=False"):
            train(reloaded(model, tmp_path / file))
    loaded = reloaded(model, tmp_path / file, safe_mode=False)
    assert outcome(train(loaded)) == outcome(train(model))


def test_a_scale_fn_that_cannot_be_saved_does_not_empty_the_file(tmp_path):
    held = tf.Variable(0.5)
    schedule = ours.CyclicalLearningRate(0.01, 0.1, 1, lambda x: held / x)
    model = train(with_optimizer(ours.SparseSGD(schedule)))
    loaded = reloaded(model, tmp_path / "m.keras", safe_mode=False)
    with pytest.raises(ValueError, match="`scale_fn` was the function"):
        train(loaded)
    assert_same(loaded.weights, model.get_weights())


@keras_2_only
def test_weights_whose_order_cannot_be_told_are_refused():
    variables = [tf.Variable([1.0, 2.0]), tf.Variable([3.0, 4.0])]
    theirs, optimizer = keras.optimizers.Adam(jit_compile=False), ours.SparseAdam()
    theirs.apply_gradients(zip([tf.ones(2), tf.fill([2], 2.0)], variables))
    optimizer.build(variables)
    with pytest.raises(ValueError, match="fit both.*warm_start"):
        optimizer.set_weights(values(theirs.variables))
    assert not any(np.any(it) for it in optimizer.get_weights())
    optimizer.warm_start(theirs)
    (twin := ours.SparseAdam()).build(variables)
    twin.set_weights(optimizer.get_weights())
    assert_close([twin.slot(variables[1], "m")], [[0.2, 0.2]])


EXPORTED = {
    "SGD": lambda: ours.SparseSGD(0.1),
    "exact": lambda: ours.SparseAdam(0.1, exact=True),
    "options": lambda: ours.SparseAdam(0.1, use_ema=True, gradient_accumulation_steps=2),
    "wrappers": lambda: ours.MovingAverage(ours.Lookahead(ours.SparseSGD(0.1), 2)),
}


@pytest.mark.medium(but=["False-exact"])
@pytest.mark.parametrize("kind", EXPORTED)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_module_that_trains_exports_without_signatures(tmp_path, kind, is_nested):
    module = tf.Module()
    module.table, module.optimizer = tf.Variable(tf.ones([5, 2])), EXPORTED[kind]()
    module.optimizer.build([module.table])
    module.state = [getattr(v, "value", v) for v in module.optimizer.variables] if KERAS_3 else []

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tso.tables.lookup(module.table, ids))
        module.optimizer.apply_gradients([(tape.gradient(loss, module.table), module.table)])
        return loss

    inner = tf.function(step) if is_nested else step
    module.step = tf.function(lambda ids: inner(ids), [tf.TensorSpec([None], tf.int64)])
    tf.saved_model.save(module, str(tmp_path))
    loaded, ids = tf.saved_model.load(str(tmp_path)), tf.constant([1, 3], tf.int64)
    for _ in range(2):
        module.step(ids), loaded.signatures["serving_default"](ids=ids)
    assert module.table[1, 0] < 1
    assert_close([loaded.table], values([module.table]))
