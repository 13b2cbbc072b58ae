"""Quantized lookups beside FBGEMM's, exports, and a server that follows a trainer."""

import contextlib
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

import tf_sparse_optim as tso
from benchmarks import timing
from benchmarks.whole_step import WORKLOADS
from benchmarks.workloads import Peers, Pooled

keras, rng = tf.keras, np.random.default_rng(0)
ROWS, WIDTH, REFRESHES = 2_000_000, 64, 12
FLOAT, INT8, FBGEMM = "keras3.serve_float32", "keras3.serve_int8", "torch.serve_int8"
TYPES = {
    "int8": INT8,
    "int4": "keras3.serve_int4",
    "bfloat16": "keras3.serve_bfloat16",
    "Keras's own int8": "keras3.serve_keras",
}
EIGHT_BAGS = Pooled(100_000, 32, (30,) * 8, 1024, "zipf")


def _lookups() -> dict[str, str]:
    with Peers() as peers:
        each = [peers.turns(w, [FLOAT, FBGEMM, *TYPES.values()], 0.12) for w in WORKLOADS.values()]
    rows = [["float32, ms", *(times[FLOAT].median for times in each)]]
    rows += [
        [f"{kind} / float32", *(t[name] / t[FLOAT] for t in each)] for kind, name in TYPES.items()
    ]
    rows.append(["**FBGEMM's int8 / ours**", *(times[FBGEMM] / times[INT8] for times in each)])
    return {"quantized": timing.table(["", *WORKLOADS], rows)}


def _exports() -> dict[str, str]:
    with Peers() as peers:
        times = peers.turns(EIGHT_BAGS, [FLOAT, "keras3.serve_exported", "keras3.serve_stock"])
    live, *others = times.values()
    header = ["live, ms", "SavedModel / live", "that of `to_stock` / live"]
    return {"exported": timing.table(header, [[live.median, *(it / live for it in others)]])}


def _model() -> Any:
    bags = tso.layers.EmbeddingBag(ROWS, WIDTH)
    return keras.Sequential([keras.Input([32], dtype="int64"), bags, keras.layers.Dense(1)])


_server: dict[str, Any] = {}


def _start(folder: str) -> None:
    tso.layers.EmbeddingBag(1, 1)(tf.zeros([1, 1], tf.int64))
    _server["before"] = timing.reset_peak()  # It would count the parent's.
    model = keras.models.load_model(f"{folder}/int8.keras")
    _server.update(live=tso.tables.LiveModel(model, f"{folder}/saves"), pauses=[])
    usual = _server["live"]._lock.writing

    @contextlib.contextmanager
    def timed() -> Any:
        with usual():
            start = time.perf_counter()
            yield
            _server["pauses"].append(1e3 * (time.perf_counter() - start))

    _server["live"]._lock.writing = timed


def _serve(refreshes: bool) -> list[float]:
    """The latencies of requests of 256 examples over a quarter of a second, or one refresh."""
    live, times, ids = _server["live"], [], rng.integers(0, ROWS, (64, 256, 32))
    live(ids[0])
    (other := threading.Thread(target=live.refresh if refreshes else None)).start()
    stop = time.perf_counter() + 0.25
    while (start := time.perf_counter()) < stop or other.is_alive():
        live(ids[len(times) % len(ids)])
        times.append(1e3 * (time.perf_counter() - start))
    if live.error:
        raise live.error
    return times


def _results() -> tuple[list[float], float, float]:
    table, times = _server["live"].model.weights[0].value, []
    peak = (timing.resident_bytes("VmHWM") - _server["before"]) / (ROWS * table.shape[1])
    for _ in range(5):
        ids = tf.constant(np.sort(rng.choice(ROWS, ROWS // 100, replace=False))[:, None])
        rows, start = tf.zeros([len(ids), table.shape[1]], table.dtype), time.perf_counter()
        table.scatter_nd_update(ids, rows)
        times.append(1e3 * (time.perf_counter() - start))
    return _server["pauses"], float(np.median(times)), peak


def _following() -> dict[str, str]:
    (model := _model()).compile(tso.optimizers.SparseAdagrad(rowwise=True), "mse")
    quiet, busy = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server,
    ):
        (saves := tso.tables.Checkpoints(model, f"{folder}/saves", full_every=REFRESHES)).save()
        tso.tables.quantize(_model()).save(f"{folder}/int8.keras")
        server.submit(_start, folder).result()
        for number in range(1, REFRESHES + 1):  # The last save is whole.
            ids = rng.choice(ROWS, (ROWS // 3200, 32), replace=False)
            model.train_on_batch(ids, rng.random(len(ids)))
            saves.save()
            quiet += server.submit(_serve, False).result()
            times = server.submit(_serve, True).result()
            busy += times if number < REFRESHES else []
        pauses, scatter, peak = server.submit(_results).result()
    rows = [
        [label, *map(float, np.percentile(times, [50, 99]))]
        for label, times in (("no refreshes", quiet), ("four refreshes a second", busy))
    ]
    header = ["pause for a delta, ms", "for a whole save", "a bare scatter", "peak / table"]
    return {
        "latency": timing.table(["", "median, ms", "99th percentile"], rows),
        "pauses": timing.table(
            header, [[float(np.median(pauses[:-1])), pauses[-1], scatter, peak]]
        ),
    }


def run() -> dict[str, str]:
    return {**_lookups(), **_exports(), **_following()}
