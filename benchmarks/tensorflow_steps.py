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
from benchmarks.workloads import Pooled, Workload, answer
from tf_sparse_optim._host.keras_api import KERAS_3


class Floor(tso.optimizers.SparseAdam):
    """The same op and driver, with a row body that only adds the gradient to the three rows."""

    def _rule(self) -> Any:
        return dataclasses.replace(super()._rule(), kernel="floor")


class RowwiseFloor(tso.optimizers.SparseAdagrad):
    def _rule(self) -> Any:
        return dataclasses.replace(super()._rule(), kernel="floor_rowwise")


def _addons() -> Any:
    import tensorflow_addons

    return tensorflow_addons


_STOCK = tf.keras.optimizers if KERAS_3 else tf.keras.optimizers.legacy
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "adam": tso.optimizers.SparseAdam,
    "adam_tensorflow": tso.optimizers.SparseAdam,
    "adagrad": tso.optimizers.SparseAdagrad,
    "adagrad_rowwise": functools.partial(tso.optimizers.SparseAdagrad, rowwise=True),
    "lookup_lazy": tso.optimizers.SparseAdam,
    "lookup_exact": functools.partial(tso.optimizers.SparseAdam, exact=True),
    "floor": Floor,
    "floor_rowwise": functools.partial(RowwiseFloor, rowwise=True),
    "addons": lambda: _addons().optimizers.LazyAdam(),
    "stock_adam": _STOCK.Adam,
    "stock_adagrad": _STOCK.Adagrad,
}


class Pooling(tf.keras.Model):
    """The tables of a pooled workload, in the layers that go with an optimizer's name."""

    def __init__(self, name: str, workload: Pooled) -> None:
        super().__init__()
        self.is_stock, shape = name.startswith("stock"), (workload.rows, workload.width)
        bag = _addons().layers.EmbeddingBag if name == "addons" else tso.layers.EmbeddingBag
        table = tf.keras.layers.Embedding if self.is_stock else bag
        self.tables = [table(*shape, "ones") for _ in workload.sizes]
        features = {str(i): each for i, each in enumerate(self.tables)}
        is_ours = table is tso.layers.EmbeddingBag
        self.all = tso.layers.EmbeddingCollection(features, concatenate=True) if is_ours else None
        self.gradient = tf.Variable(workload.gradient(), trainable=False)

    def call(self, ids: tuple[tf.Tensor, ...]) -> tf.Tensor:
        if self.all:
            return self.all({str(i): each for i, each in enumerate(ids)})
        rows = [table(each) for table, each in zip(self.tables, ids)]
        return tf.concat([tf.reduce_sum(r, 1) for r in rows] if self.is_stock else rows, 1)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            pooled = self(data)
        variables = self.trainable_weights
        gradients = tape.gradient(pooled, variables, self.gradient.value())
        with tf.control_dependencies([pooled]):
            self.optimizer.apply_gradients(zip(gradients, variables))
        return {"first": pooled[0, 0]}


def pooled_model(name: str, workload: Pooled) -> tuple[Any, list[tuple[tf.Tensor, ...]]]:
    """A compiled model, and its batches."""
    model, batches = (
        Pooling(name, workload),
        [tuple(map(tf.constant, b)) for b in workload.batches()],
    )
    model(batches[0])
    model.compile(OPTIMIZERS[name](), jit_compile=False)
    return model, batches


def _pooled_step(name: str, workload: Pooled) -> Callable[[], object]:
    model, each = pooled_model(name, workload)
    batches, step = itertools.cycle(each), tf.function(model.train_step)
    with _on_path(name):
        traced = step.get_concrete_function(each[0])
    return lambda model=model: traced(next(batches))  # type: ignore[misc]


def _on_path(name: str) -> Any:
    switch = "0" if name.endswith("_tensorflow") else "1"
    return mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE=switch)


def make_step(name: str, workload: Workload | Pooled) -> Callable[[], object]:
    if isinstance(workload, Pooled):
        return _pooled_step(name, workload)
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
    with _on_path(name):
        traced = step.get_concrete_function(next(batches))
    return lambda: traced(next(batches))


if __name__ == "__main__":
    answer(make_step)
