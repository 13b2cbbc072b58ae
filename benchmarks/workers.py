"""Several workers beside one process: the DLRM's speed, and the memory of a share.

Run as a module, it launches a cluster, or is one of its tasks.
"""

import dataclasses
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.environments import ROOT
from examples import local_cluster, private_network

ROWS, WIDTH, SIZE = 5_208_000, 64, 4e9  # With Adam's two slots.
MODELS = {
    "the tower alone": ("dlrm_tower", 0),
    "tables mirrored": ("dlrm", 2**26),
    "tables split": ("dlrm", 0),
}


def _speed(strategy: Any, name: str) -> list[list[float]]:
    """For each round, the ms a step of one process alone, of two side by side, and of two workers.

    Each process has the ranker's batch.
    """
    import tensorflow as tf

    from benchmarks.tensorflow_steps import make_step
    from benchmarks.whole_step import WORKLOADS

    ranker, workers = WORKLOADS["ranker, Zipf"], strategy._workers
    own = make_step(name, ranker)
    with strategy.scope():
        joint = make_step(name, dataclasses.replace(ranker, batch=2 * ranker.batch))

    def milliseconds(epoch: Callable[..., object] | None) -> float:
        ends: list[float] = []

        def note(*_: object, **__: object) -> None:
            ends.append(1e3 * time.perf_counter())

        gc.collect()  # The last epoch's iterator may take seconds to stop.
        workers.together(int)
        if epoch:
            epoch(callbacks=[tf.keras.callbacks.LambdaCallback(on_train_batch_end=note)])
        return statistics.median(b - a for a, b in itertools.pairwise(ends)) if ends else 0.0

    milliseconds(own)
    return [[*map(milliseconds, (None if workers.index else own, own, joint))] for _ in range(3)]


def _memory(strategy: Any, workers: int) -> float:
    """The largest peak above the imports, as a multiple of a share."""
    import numpy as np
    import tensorflow as tf

    import tf_sparse_optim as tso

    keras, before = tf.keras, timing.resident_bytes("VmRSS")
    with strategy.scope():
        layers = [tso.layers.EmbeddingBag(ROWS, WIDTH), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([32], dtype="int64"), *layers])
        model.compile(tso.optimizers.SparseAdam(), "mse")
    rng = np.random.default_rng(0)
    model.fit(rng.integers(0, ROWS, (4096, 32)), rng.random(4096), batch_size=512, verbose=0)
    peak = timing.resident_bytes("VmHWM") - before
    return max(strategy._workers.together(lambda: peak)) / (SIZE / workers)


def _task(name: str, workers: int, shard_above: int, file: str) -> None:
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    if name != "memory":
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[index]])
    import tf_sparse_optim as tso

    strategy = tso.distribute.MultiWorkerStrategy(shard_above=shard_above)
    result = _memory(strategy, workers) if name == "memory" else _speed(strategy, name)
    if index == 0:
        Path(file).write_text(json.dumps(result))
        os._exit(0)  # The launcher stops the others.


def _measured(*arguments: object) -> Any:
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-m", "benchmarks.workers", *map(str, arguments), file.name]
        subprocess.run(command, cwd=ROOT, check=True)
        return json.load(file)


def run() -> dict[str, str]:
    speeds = []
    for label, (name, shard_above) in MODELS.items():
        one, apart, two = map(timing.Turns, zip(*_measured(name, 2, shard_above)))
        ratios = (2 * (one / it).median for it in (two, apart))
        speeds.append([label, one.median, two.median, *ratios])
    header = ["", "one process, ms", "two workers, ms", "examples a second, x", "with no traffic"]
    peaks = [[workers, _measured("memory", workers, 2**26)] for workers in (2, 4)]
    return {
        "workers": timing.table(header, speeds),
        "shares": timing.table(["workers", "peak / share"], peaks),
    }


if __name__ == "__main__":
    if local_cluster.is_task():
        _task(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    elif private_network.enter():
        sys.exit(local_cluster.launch("benchmarks.workers", sys.argv[1:], worker=int(sys.argv[2])))
    else:
        sys.exit("This system gives a cluster no network of its own.")
