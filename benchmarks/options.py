"""A `fit` step with a stock `Embedding` under each option, on a small table and on a big one."""

import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_sparse_optim as tso
from benchmarks import timing

keras, Adam = tf.keras, tso.optimizers.SparseAdam
ROWS, WIDTH, BATCH = (20_000, 2_000_000), 32, 256
BLOCK = 12  # Steps that are timed together: a multiple of every period below.


def _model(
    rows: int,
    optimizer: Callable[[], Any] = Adam,
    policy: str = "float32",
    lookups: int = 1,
    constraint: Any = None,
    steps_per_execution: int = 1,
) -> Any:
    keras.mixed_precision.set_global_policy(policy)
    ids = keras.Input((), dtype="int64")
    table = keras.layers.Embedding(rows, WIDTH, "ones", embeddings_constraint=constraint)
    found = [table(ids) for _ in range(lookups)]
    model = keras.Model(ids, keras.layers.Dense(1, dtype="float32")(sum(found[1:], found[0])))
    model.compile(optimizer(), "mse", steps_per_execution=steps_per_execution)
    keras.mixed_precision.set_global_policy("float32")
    return model


def _multi() -> Any:
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(Adam(), {".*s$": Adam()}))


def _with(**options: Any) -> dict[str, Any]:
    return {"optimizer": lambda: Adam(**options)}


def _inside(wrapper: Any, *arguments: Any) -> dict[str, Any]:
    return {"optimizer": lambda: wrapper(Adam(), *arguments)}


CASES: dict[str, dict[str, Any]] = {
    "No option": {},
    "`clipnorm`": _with(clipnorm=1.0),
    "`clipvalue`": _with(clipvalue=1.0),
    "`global_clipnorm`": _with(global_clipnorm=1.0),
    "`weight_decay`": _with(weight_decay=0.01),
    "`use_ema`": _with(use_ema=True),
    "`ema_overwrite_frequency=6`": _with(use_ema=True, ema_overwrite_frequency=6),
    "`gradient_accumulation_steps=4`": _with(gradient_accumulation_steps=4),
    "`loss_scale_factor`": _with(loss_scale_factor=128.0),
    "`mixed_float16`, loss scaling": {"policy": "mixed_float16"},
    "`mixed_bfloat16`": {"policy": "mixed_bfloat16"},
    "float16 table": {"policy": "float16"},
    "bfloat16 table": {"policy": "bfloat16"},
    "`steps_per_execution=4`": {"steps_per_execution": 4},
    "`MaxNorm(axis=1)`": {"constraint": keras.constraints.MaxNorm(axis=1)},
    "A table looked up twice": {"lookups": 2},
    "`MultiOptimizer`": {"optimizer": _multi},
    "`MovingAverage`": _inside(tso.optimizers.MovingAverage),
    "`SWA`": _inside(tso.optimizers.SWA, 0, 6),
    "`Lookahead`": _inside(tso.optimizers.Lookahead),
    "`VariableClipping`": _inside(tso.optimizers.VariableClipping, 1.0, {"embeddings": [1]}),
}


def _block_times(model: Any, rows: int) -> list[float]:
    """Milliseconds a step. Means of blocks, as a median of steps would hide a periodic sweep."""
    ends = []

    def note(batch: int, logs: Any) -> None:
        if (batch + 1) % BLOCK == 0:
            ends.append(time.perf_counter())

    ids = np.random.default_rng().integers(0, rows, 5 * BLOCK * BATCH)
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    data = tf.data.Dataset.from_tensor_slices(
        (ids.reshape(-1, BATCH), np.ones(ids.shape).reshape(-1, BATCH))
    )
    model.fit(data, verbose=0, callbacks=[clock], shuffle=False)
    return list(1e3 * np.diff(ends) / BLOCK)


def _small_and_ratio(case: dict[str, Any], switch: str) -> list[object]:
    """The big table's time, and the median and the quartiles of its ratio over nine turns."""
    with mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE=switch):
        models = {rows: _model(rows, **case) for rows in ROWS}
        turns = [[np.median(_block_times(models[n], n)) for n in ROWS] for _ in range(9)]
    small, big = np.transpose(turns)
    low, ratio, high = np.percentile(big / small, [25, 50, 75])
    keras.backend.clear_session()
    return [float(np.median(big)), f"{ratio:.2f} ({low:.2f} to {high:.2f})"]


def run() -> dict[str, str]:
    rows = []
    for label, case in CASES.items():
        rows.append([label, *_small_and_ratio(case, "1"), *_small_and_ratio(case, "0")])
        print(rows[-1], flush=True)
    header = ["", "native, ms", "big / small", "TensorFlow path, ms", "big / small"]
    return {"options": timing.table(header, rows)}
