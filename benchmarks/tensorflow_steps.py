"""One step of each TensorFlow contender, inside `tf.function`. `workloads.Peers` runs this."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_sparse_optim as tso
from benchmarks.workloads import TOWER, Pooled, Workload, serve
from tf_sparse_optim._host.keras_api import KERAS_3
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.optimizers._step.fused import Form


def _addons() -> Any:
    import tensorflow_addons

    return tensorflow_addons


_STOCK = tf.keras.optimizers if KERAS_3 else tf.keras.optimizers.legacy
_ROWWISE = functools.partial(tso.optimizers.SparseAdagrad, rowwise=True)
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "adam": tso.optimizers.SparseAdam,
    "adam_tensorflow": tso.optimizers.SparseAdam,
    "adagrad": tso.optimizers.SparseAdagrad,
    "adagrad_rowwise": _ROWWISE,
    "lookup_lazy": tso.optimizers.SparseAdam,
    "lookup_exact": functools.partial(tso.optimizers.SparseAdam, exact=True),
    **{
        option: functools.partial(_ROWWISE, **{option: 4 if "steps" in option else 1.0})
        for option in ("global_clipnorm", "clipnorm", "clipvalue", "gradient_accumulation_steps")
    },
    "loss_scaling": lambda: tf.keras.mixed_precision.LossScaleOptimizer(_ROWWISE()),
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
    calls = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1

    def period(model: Any = model) -> None:
        for _ in range(calls):
            traced(next(batches))

    period.steps = calls
    return period


def _floor(workload: Workload | Pooled) -> Callable[[], object]:
    """It is given each table's distinct ids, and only reads and writes their rows and slots.

    For a pooled workload those are row-wise Adagrad's, and the lookup comes first. Else Adam's.
    """
    is_pooled, shape = isinstance(workload, Pooled), (workload.rows, workload.width)
    model, given = pooled_model("adam", workload) if is_pooled else (None, workload.batches())
    tables = model.trainable_weights if is_pooled else [tf.Variable(tf.ones(shape))]
    slots = [shape[:1]] if is_pooled else [shape, shape]
    state = [v for table in tables for v in (table, *(tf.Variable(tf.ones(s)) for s in slots))]
    count = len(tables)

    @tf.function(autograph=False)
    def step(ids: Any, distinct: list[tf.Tensor]) -> object:
        pooled = model(ids)[0, 0] if is_pooled else None
        kernels().tso_apply(
            **{"state": [v.handle for v in state], "scalars": [1.0] * 3, "drive": 0.0},
            ticket=0,
            **{"limits": [1.0] * count + [np.inf] * count, "ids": [x[None] for x in distinct]},
            gradients=[tf.ones([1, workload.width])] * count,
            **{"splits": [tf.zeros([0], tf.int64)] * count, "weights": [tf.zeros([0])] * count},
            **{"names": ["table"] * count, "forms": [int(Form.POOLED_DISTINCT)] * count},
            **{"columns": [0] * count, "decays": [0] * count, "threads": 0},
            rule="floor_rowwise" if is_pooled else "floor",
            scalar_names=["t", "decayed_share", "lr"],
            **{"counted": False, "exact": False, "mover": -1, "scale": -1, "skip_nonfinite": False},
        )
        return pooled

    each = [(ids if is_pooled else None, [tf.constant(np.unique(x)) for x in ids]) for ids in given]
    specs = [tf.TensorSpec([None], tf.int64)] * count
    traced, batches = step.get_concrete_function(each[0][0], specs), itertools.cycle(each)
    return lambda state=state: traced(*next(batches))


def untuned(data: tf.data.Dataset) -> tf.data.Dataset:
    """A finished iterator may wait for its tuning thread for as long as it has run."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


def _dlrm(name: str, workload: Pooled) -> Callable[[], object]:
    """An epoch of `fit`. A name that ends in "tower" has constant rows in place of the tables."""
    keras, steps, (dense, labels) = tf.keras, 24, workload.dense_and_labels()
    inputs = {"dense": keras.Input(dense.shape[1:], name="dense")}
    ids = {
        f"{i}": keras.Input([n], dtype="int64", name=f"{i}") for i, n in enumerate(workload.sizes)
    }
    if name.endswith("tower"):
        rows = _Rows(workload)(inputs["dense"])
    else:
        tables = {i: tso.layers.EmbeddingBag(workload.rows, workload.width) for i in ids}
        rows = tso.layers.EmbeddingCollection(tables, concatenate=True)(ids)
        inputs.update(ids)
    hidden = [keras.layers.Dense(width, "relu") for width in TOWER]
    tower = keras.Sequential([*hidden, keras.layers.Dense(1)])
    tower = tso.layers.Compiled(tower) if "compiled" in name else tower
    model = keras.Model(inputs, tower(keras.layers.Concatenate()([inputs["dense"], rows])))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(OPTIMIZERS["global_clipnorm"](), loss, jit_compile=name.endswith("xla"))
    batches = [{"dense": dense, **dict(zip(ids, each))} for each in workload.batches()]
    x = {feature: np.stack([batch[feature] for batch in batches]) for feature in inputs}
    data = tf.data.Dataset.from_tensor_slices((x, [labels] * len(batches))).cache().repeat()
    data = untuned(data)

    def epoch(**more: Any) -> None:
        model.fit(data.prefetch(2), steps_per_epoch=steps, shuffle=False, verbose=0, **more)

    epoch.steps = steps
    return epoch


class _Rows(tf.keras.layers.Layer):
    """Gives the tower the same work as the tables do, the gradient of its input included."""

    def __init__(self, workload: Pooled) -> None:
        super().__init__()
        self.rows = self.add_weight((workload.width * len(workload.sizes),), "uniform")

    def call(self, dense: tf.Tensor) -> tf.Tensor:
        return tf.broadcast_to(self.rows, [tf.shape(dense)[0], self.rows.shape[0]])


def _served(kind: str, workload: Pooled) -> Callable[[], object]:
    """The lookup alone, of tables in this type, or of the model's export."""
    keras, is_masked = tf.keras, workload.batch != Pooled.batch
    ids = {
        f"{i}": keras.Input([n], dtype="int64", name=f"{i}") for i, n in enumerate(workload.sizes)
    }
    shape = workload.rows, workload.width
    tables = {i: tso.layers.EmbeddingBag(*shape, "ones", mask_zero=is_masked) for i in ids}
    model = keras.Model(ids, tso.layers.EmbeddingCollection(tables, concatenate=True)(ids))
    batches = [dict(zip(ids, map(tf.constant, batch))) for batch in workload.batches()]
    if kind in ("exported", "stock"):
        with tempfile.TemporaryDirectory() as folder:
            (model if kind == "exported" else tso.tables.to_stock(model)).export(folder)
            model = tf.saved_model.load(folder)
    elif kind == "keras":
        for table in tables.values():
            table.quantize("int8")
    elif kind != "float32":
        tso.tables.quantize(model, kind)
    call = model.serve if hasattr(model, "serve") else model
    traced, each = tf.function(call).get_concrete_function(batches[0]), itertools.cycle(batches)
    return lambda model=model: traced(next(each))


def _on_path(name: str) -> Any:
    switch = "0" if name.endswith("_tensorflow") else "1"
    return mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE=switch)


def make_step(name: str, workload: Workload | Pooled) -> Callable[[], object]:
    if name.startswith("floor"):
        return _floor(workload)
    if name.startswith("serve_"):
        return _served(name.removeprefix("serve_"), workload)
    if name.startswith("dlrm"):
        return _dlrm(name, workload)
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
    serve(make_step)
