"""Save, load in a new process, continue: the weights are those of the unbroken run."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.support import (
    KERAS_3,
    PLAIN,
    Problem,
    assert_close,
    assert_same,
    create,
    keras,
    keras_2_only,
    keras_3_only,
    ratings,
    recommender,
    run_python,
    state,
    stepper,
    stock,
    values,
)

FORMATS = (
    ["m.keras", "m.weights.h5", "checkpoint"]
    if KERAS_3
    else ["m.keras", "m.h5", "m.weights.h5", "checkpoint"]
)


def everything():
    schedule = keras.optimizers.schedules.CosineDecay(0.05, 20)
    optimizer = tso.optimizers.SparseAdamW(
        schedule,
        0.3,
        amsgrad=True,
        bias_correction="per_row",
        gradient_accumulation_steps=4,
        use_ema=True,
        ema_overwrite_frequency=2,
        skip_nonfinite=True,
        clipnorm=1.0,
    )
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


O = tso.optimizers  # noqa: E741
MAKERS = {
    **{name: lambda name=name, config=config: create(name, config) for name, config in PLAIN},
    "everything": everything,
    "lean": lambda: O.SparseAdam(0.05, rowwise=True, slot_dtype="bfloat16"),
    "exact": lambda: O.SparseAdamW(0.05, 0.3, exact=True),
    "MovingAverage": lambda: O.MovingAverage(O.Lookahead(O.SparseAdam(0.05), 4), 0.8),
    "SWA": lambda: O.SWA(stock.SGD(0.05, 0.5), 1, 2),
    "VariableClipping": lambda: O.VariableClipping(O.SparseAdam(0.05), 0.5, {"embeddings": [1]}),
}


def compiled(kind):
    model = recommender(layer=tso.layers.Embedding)
    model.compile(MAKERS[kind](), "mse", run_eagerly=True)
    return model


def train(model):
    model.run_eagerly = True  # Tracing would be most of this test's time.
    for batch in zip(*(np.split(part, 3) for part in ratings())):
        model.train_on_batch(*batch)
    return model


def outcome(model):
    weights = model.get_weights()
    getattr(model.optimizer, "assign_average_vars", model.optimizer.finalize_variable_values)(
        model.trainable_variables
    )
    return np.concatenate([w.ravel() for w in weights + model.get_weights()]).tolist()


def save(model, file):
    if file.endswith("checkpoint"):
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(file)
    elif file.endswith(".weights.h5"):
        model.save_weights(file)
    else:
        model.save(file)


def load(kind, file):
    if not file.endswith(("checkpoint", ".weights.h5")):
        return keras.models.load_model(file)
    model = compiled(kind)
    if file.endswith("checkpoint"):
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(file)
    else:
        model.optimizer.build(model.trainable_variables)
        model.load_weights(file)
    return model


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("every_format", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_resuming(tmp_path, every_format):
    unbroken = {}
    for i, kind in enumerate(MAKERS):
        takes_turns = i < len(PLAIN) and not every_format  # Plain rules all save in one way.
        formats = [FORMATS[i % len(FORMATS)]] if takes_turns else FORMATS
        model = train(compiled(kind))
        for name in formats:
            save(model, str(tmp_path / f"{kind}-{name}"))
        unbroken |= dict.fromkeys((f"{kind}-{name}" for name in formats), outcome(train(model)))
    run_python("-m", "tests.optimizers.test_saving", tmp_path, *unbroken)
    resumed = json.loads((tmp_path / "resumed.json").read_text())
    assert list(resumed) == list(unbroken)
    assert len({file.split("-")[0] for file in resumed}) == len(MAKERS) >= len(PLAIN) + 3
    assert not every_format or len(resumed) == len(MAKERS) * len(FORMATS)
    for file, expected in unbroken.items():
        np.testing.assert_array_equal(resumed[file], expected, file)


@pytest.mark.parametrize("kind", MAKERS)
def test_config_survives_json(kind):
    optimizer = MAKERS[kind]()
    config = json.loads(json.dumps(optimizer.get_config(), default=float))
    assert type(optimizer).from_config(config).get_config() == optimizer.get_config()


@keras_2_only
def test_an_exported_training_step_keeps_its_slots(tmp_path):
    module = tf.Module()
    module.table, module.optimizer = tf.Variable(tf.ones([3, 2])), MAKERS["lean"]()
    module.optimizer.build([module.table])

    @tf.function(input_signature=[])
    def step():
        gradient = tf.IndexedSlices(tf.ones([1, 2]), tf.constant([1]))
        module.optimizer.apply_gradients([(gradient, module.table)])

    module.step = step
    step()
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    step()
    loaded.step()
    assert_same([loaded.table], values([module.table]))


@keras_3_only
@pytest.mark.parametrize("kind", ["SparseAdam", "MovingAverage"])
def test_loading_into_an_unbuilt_optimizer_brings_a_warning(tmp_path, kind):
    train(compiled(kind)).save_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        compiled(kind).load_weights(tmp_path / "m.weights.h5")


def test_state_of_stock_adam_loads_into_ours():
    problem = Problem(sparse=0)
    ours, theirs = problem.variables(), problem.variables()
    optimizer, twin = create("SparseAdam", {"amsgrad": True}), stock.Adam(0.05, amsgrad=True)
    problem.train(3, stepper(twin, theirs, "eager"))
    optimizer.build(ours)
    optimizer.set_weights(values(state(twin)))
    for target, source in zip(ours, theirs):
        target.assign(source)
    problem.train(3, stepper(twin, theirs, "eager"), stepper(optimizer, ours, "eager"))
    assert_close(ours, values(theirs))


if __name__ == "__main__":
    folder, files = Path(sys.argv[1]), sys.argv[2:]
    results = {f: outcome(train(load(f.split("-")[0], str(folder / f)))) for f in files}
    (folder / "resumed.json").write_text(json.dumps(results))
