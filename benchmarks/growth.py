"""How the whole step grows with the ids and the rows."""

import dataclasses
import itertools
import statistics
import time
from typing import Any

from benchmarks import timing
from benchmarks.whole_step import OURS, WORKLOADS
from benchmarks.workloads import Peers, Pooled


def _fit_beside_a_bare_step(workload: Pooled, rounds: int = 5, steps: int = 30) -> float:
    import tensorflow as tf

    from benchmarks.tensorflow_steps import pooled_model

    model, batches = pooled_model("adagrad_rowwise", workload)
    data = tf.data.Dataset.from_tensor_slices(tuple(map(tf.stack, zip(*batches)))).cache().repeat()
    bare, ratios = tf.function(model.train_step), []
    for _ in range(rounds):
        ends: dict[str, list[float]] = {"fit": [], "bare": []}

        def note(batch: int, logs: Any, ends: list[float] = ends["fit"]) -> None:
            ends.append(time.perf_counter())

        watch = tf.keras.callbacks.LambdaCallback(on_train_batch_end=note)
        model.fit(
            data.prefetch(2), steps_per_epoch=steps, callbacks=[watch], shuffle=False, verbose=0
        )
        for step in range(steps):
            bare(batches[step % len(batches)])
            ends["bare"].append(time.perf_counter())
        fit, alone = (
            statistics.median(b - a for a, b in itertools.pairwise(t)) for t in ends.values()
        )
        ratios.append(fit / alone)
    return statistics.median(ratios)


def _megabytes_of_a_step(workload: Pooled) -> float:
    """How far a step raises the process's peak memory above what is held before it. Linux only."""

    import tensorflow as tf

    from benchmarks.tensorflow_steps import pooled_model

    model, batches = pooled_model("adagrad_rowwise", workload)
    step = tf.function(model.train_step, reduce_retracing=True)
    for size in (1, 2):  # Tracing takes memory too.
        step(tuple(ids[:, :size] for ids in batches[0]))
    before = timing.reset_peak()
    step(batches[0])
    return (timing.resident_bytes("VmHWM") - before) / 1e6


def _milliseconds(workload: Pooled) -> float:
    with Peers() as peers:  # A process each, as the largest takes a third of the memory.
        return peers.turns(workload, [OURS])[OURS].median


def run() -> dict[str, str]:
    rows = []
    for label in ("uniform", "Zipf"):
        bags = WORKLOADS[f"bags, {label}"]
        more = [
            bags,
            dataclasses.replace(bags, sizes=(320,)),
            dataclasses.replace(bags, rows=20_000_000),
        ]
        base, *others = map(_milliseconds, more)
        fit = _fit_beside_a_bare_step(WORKLOADS[f"ranker, {label}"])
        rows.append([label, *(ms / base for ms in others), _megabytes_of_a_step(more[1]), fit])
    header = ["ids", "10x the ids", "10x the rows", "MB for 10x the ids", "`fit` / bare step"]
    return {"growth": timing.table(header, rows)}
