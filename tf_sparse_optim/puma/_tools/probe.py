"""Runs a model on sample data, and shows what reaches each of its crossbar layers."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras.cloning import layers_in
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim.puma._crossbar import codes as _codes
from tf_sparse_optim.puma._crossbar import product as _product
from tf_sparse_optim.puma._crossbar.config import Crossbar, ceil_div
from tf_sparse_optim.puma._layers import layers as _layers

Visit = Callable[[Any, tf.Tensor, tf.Tensor], tf.Tensor]

# Statistics of single conversions come from a sample of about this many columns times tiles.
_SAMPLE_COLUMNS = 2**15


def crossbar_layers(model: Any) -> dict[str, Any]:
    """The model's crossbar layers by name. A name that nested models repeat gets a number."""
    refuse_sessions("Calibrating, validating or summarizing a chip")
    found: dict[str, Any] = {}
    for layer in layers_in(model):
        if isinstance(layer, _layers.CrossbarLayer):
            names = (f"{layer.name} ({n})" if n > 1 else layer.name for n in itertools.count(1))
            found[next(name for name in names if name not in found)] = layer
    if not found:
        raise ValueError("The model has no crossbar layer. Pass what tso.puma.convert returns.")
    return found


def batches(data: Any, batch_size: int) -> Iterator[Any]:
    """The inputs in `data`, a batch at a time."""
    arguments.integer("batch_size", batch_size, at_least=1)
    if isinstance(data, tf.data.Dataset):
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("The dataset never ends. Pass `dataset.take(n)`.")
        found: Iterator[Any] = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in data)
    else:
        found = _slices(data, batch_size)
    if (first := next(found, None)) is None:
        raise ValueError("The data holds no example.")
    return itertools.chain([first], found)


def _slices(data: Any, batch_size: int) -> Iterator[Any]:
    parts = tf.nest.flatten(data)
    if not all(map(np.ndim, parts)):
        raise TypeError(
            "The data must be an array, a list or dict of arrays, or a tf.data.Dataset, got a "
            f"{type(data).__name__} of something else."
        )
    for start in range(0, len(parts[0]) if parts else 0, batch_size):
        batch = [tf.convert_to_tensor(part[start : start + batch_size]) for part in parts]
        yield tf.nest.pack_sequence_as(data, batch)


def run(model: Any, inputs: Iterable[Any], visit: Visit, finite: bool = True) -> None:
    """Calls the model on each batch, with `visit(layer, images, kernel)` as every product.

    Stateful recurrent layers end as they began.
    """

    def checked(layer: Any, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if not tf.executing_eagerly():  # Keras is building the model.
            return layer._window.float_product(images, kernel)
        if finite and not (np.isfinite(images).all() and np.isfinite(kernel).all()):
            raise ValueError(f"The inputs or the kernel of `{layer.name}` hold NaN or infinity.")
        return visit(layer, images, kernel)

    states = tf.nest.flatten([it.states for it in layers_in(model) if _is_stateful_rnn(it)])
    kept = [(state, state.numpy()) for state in states if state is not None]
    was_eager = tf.config.functions_run_eagerly()
    token = _layers.stand_in.set(checked)
    tf.config.run_functions_eagerly(True)
    try:
        for batch in inputs:
            model(batch, training=False)
    finally:
        tf.config.run_functions_eagerly(was_eager)
        _layers.stand_in.reset(token)
        for state, value in kept:
            state.assign(value)


def _is_stateful_rnn(layer: Any) -> bool:
    return isinstance(layer, keras.layers.RNN) and layer.stateful


class Sample:
    """Input vectors of one layer as codes, drawn evenly from every batch that reaches it."""

    def __init__(self, layer: Any, crossbar: Crossbar) -> None:
        self.crossbar, self._window = crossbar, layer._window
        *rows, columns = layer.kernel.shape
        tiles = ceil_div(math.prod(rows), crossbar.rows)
        self._size = int(np.clip(_SAMPLE_COLUMNS // (tiles * columns), 32, 1024))
        self._random = np.random.default_rng(0)
        self._tickets = np.zeros(0)
        self.vectors: tf.Tensor = None
        self.matrices: tf.Tensor = None

    def add(self, images: tf.Tensor, kernel: tf.Tensor) -> None:
        """Gives each vector a random ticket, and keeps those with the lowest so far."""
        c, window = self.crossbar, self._window
        x_range, w_range = _product.ranges(images, kernel, c)
        shape = window.output_shape(images, kernel)[:3]
        tickets = self._random.random(math.prod(shape))
        drawn = np.argsort(tickets)[: self._size]
        example, down, across = np.unravel_index(drawn, shape)
        patches = window.patches(images.numpy(), example, down, across)
        vectors = window.vectors(_codes.encode(patches, tf.gather(x_range, example), c.input_bits))
        if self.vectors is None:
            self.matrices = window.matrices(_codes.encode(kernel, w_range, c.weight_bits))
        else:
            vectors = tf.concat([self.vectors, vectors], axis=1)
        tickets = np.concatenate([self._tickets, tickets[drawn]])
        kept = np.argsort(tickets)[: self._size]
        self._tickets, self.vectors = tickets[kept], tf.gather(vectors, kept, axis=1)
