"""One step of each TensorFlow contender, inside `tf.function`. `workloads.measure` runs this."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import tensorflow as tf

import tf_sparse_optim as tso
from benchmarks.workloads import Workload, answer
from tf_sparse_optim._host.keras_api import KERAS_3


class Floor(tso.optimizers.SparseAdam):
    """The same op and driver, with a row body that only adds the gradient to the three rows."""

    def _rule(self) -> Any:
        return dataclasses.replace(super()._rule(), kernel="floor")


def _addons() -> Any:
    import tensorflow_addons

    return tensorflow_addons.optimizers.LazyAdam()


_STOCK = tf.keras.optimizers if KERAS_3 else tf.keras.optimizers.legacy
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "adam": tso.optimizers.SparseAdam,
    "adam_tensorflow": tso.optimizers.SparseAdam,
    "adagrad": tso.optimizers.SparseAdagrad,
    "adagrad_rowwise": functools.partial(tso.optimizers.SparseAdagrad, rowwise=True),
    "lookup_lazy": tso.optimizers.SparseAdam,
    "lookup_exact": functools.partial(tso.optimizers.SparseAdam, exact=True),
    "floor": Floor,
    "addons": _addons,
    "stock_adam": _STOCK.Adam,
    "stock_adagrad": _STOCK.Adagrad,
}


def make_step(name: str, workload: Workload) -> Callable[[], object]:
    shape = workload.rows, workload.width
    layers = [
        tso.layers.Embedding(*shape, "ones", name=f"table_{i}")
        for i in range(workload.variables if name.startswith("lookup") else 0)
    ]
    for layer in layers:
        layer.build()
    variables = [layer.embeddings for layer in layers] or [
        tf.Variable(tf.ones(shape)) for _ in range(workload.variables)
    ]
    optimizer = OPTIMIZERS[name]()
    # Variables, not constants, which the graph optimizer could fold into the peers' formulas.
    gradients = [tf.Variable(workload.gradient()) for _ in variables]

    @tf.function
    def step(ids: tf.Tensor | None) -> list[tf.Tensor]:
        values = [gradient.value() for gradient in gradients]
        if ids is None:
            optimizer.apply_gradients(zip(values, variables))
            return []
        each = tf.unstack(ids)
        rows = [layer(own) for layer, own in zip(layers, each)]
        slices = [tf.IndexedSlices(g, own, tf.constant(shape)) for g, own in zip(values, each)]
        with tf.control_dependencies(rows):
            optimizer.apply_gradients(zip(slices, variables))
        return rows

    batches = itertools.cycle(tf.unstack(workload.batches()) if workload.ids else [None])
    switch = "0" if name.endswith("_tensorflow") else "1"
    with mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE=switch):
        traced = step.get_concrete_function(next(batches))
    return lambda: traced(next(batches))


if __name__ == "__main__":
    answer(make_step)
