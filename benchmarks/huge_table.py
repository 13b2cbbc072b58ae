"""Trains a table of more than 2**31 elements with `fit`. It needs Linux and 15 GB of memory."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

import tf_sparse_optim as tso
from benchmarks import timing

ROWS, WIDTH, STEPS, RATE = 2**25 + 2**10, 64, 5, 0.1
FIRST_BEYOND = 2**31 // WIDTH  # Here a 32-bit offset overflows.
TRAINED = np.array([1, FIRST_BEYOND - 1, FIRST_BEYOND, ROWS - 3, ROWS - 1, ROWS - 1])
IDLE = np.array([0, 2, 2**10 - 1, FIRST_BEYOND + 1, ROWS - 2])

# The optimizer, its arguments, and the error to allow.
OPTIMIZERS = {
    "row-wise Adagrad": ("SparseAdagrad", {}, 1e-6),
    "row-wise Adam, bfloat16 slots": ("SparseAdam", {"slot_dtype": "bfloat16"}, 1e-2),
}
# TensorFlow's own default for oneDNN depends on the processor.
PLAIN = {"TF_SPARSE_OPTIM_NATIVE": "1", "TF_ENABLE_ONEDNN_OPTS": "0"}
SETTINGS = {
    "native path": PLAIN,
    "TensorFlow path": PLAIN | {"TF_SPARSE_OPTIM_NATIVE": "0"},
    "native path, oneDNN": PLAIN | {"TF_ENABLE_ONEDNN_OPTS": "1"},
}


def _gigabytes(field: str) -> float:
    return timing.resident_bytes(field) / 1e9


def _expected(name: str, targets: np.ndarray) -> np.ndarray:
    """The trained rows, by NumPy in float64."""
    ids, places = np.unique(TRAINED, return_inverse=True)
    w, m = np.zeros((2, len(ids), WIDTH))
    v = np.full((len(ids), 1), 0.1 if name == "SparseAdagrad" else 0.0)
    for t in range(1, STEPS + 1):
        g = np.zeros_like(w)
        np.add.at(g, places, 2 * (w[places] - targets) / targets.size)
        square = np.mean(g**2, axis=1, keepdims=True)
        if name == "SparseAdagrad":
            v += square
            w -= RATE * g / np.sqrt(v + 1e-7)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * square
            w -= RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)
    return w[places]


def _train(label: str) -> list[Any]:
    """Runs in a process of its own, whose peak memory is the measure."""
    name, options, tolerance = OPTIMIZERS[label]
    idle = _gigabytes("VmHWM")
    # A random initializer would hold two more tables for a moment.
    table = tso.layers.Embedding(ROWS, WIDTH, "zeros")
    model = tf.keras.Sequential([tf.keras.Input((), dtype="int64"), table])
    optimizer = getattr(tso.optimizers, name)(RATE, rowwise=True, **options)
    model.compile(optimizer, "mse", jit_compile=False)
    optimizer.build(model.trainable_variables)
    built = _gigabytes("VmHWM")

    targets = np.random.default_rng(0).normal(0, 30, (len(TRAINED), WIDTH)).astype("f")
    model.fit(TRAINED, targets, epochs=STEPS, shuffle=False, verbose=0)
    expected = _expected(name, targets)
    error = np.abs(model.predict_on_batch(TRAINED) - expected).max() / np.abs(expected).max()
    if not error < tolerance or model.predict_on_batch(IDLE).any():
        raise RuntimeError(f"{label}: the trained rows are off by {error:.1e}, or idle ones moved.")

    state = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    held = [*model.trainable_variables, *state]
    needed = sum(np.prod(v.shape) * tf.as_dtype(v.dtype).size for v in held) / 1e9
    peak = _gigabytes("VmHWM")
    return [needed, idle, built, peak, f"{peak / needed - 1:.1%}", f"{error:.0e}"]


def run() -> dict[str, str]:
    rows = []
    for label, setting in itertools.product(OPTIMIZERS, SETTINGS):
        os.environ.update(SETTINGS[setting])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append([label, setting, *pool.submit(_train, label).result()])
    peaks = ["peak after imports", "once built", "once trained"]
    header = ["", "", "table and slots, GB", *peaks, "excess", "error"]
    return {"huge_table": timing.table(header, rows)}
