"""Runs a model on sample data, and shows what reaches each of its kernels on the chip."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras.tree import walk
from tf_sparse_optim._host.keras_api import Variable, keras
from tf_sparse_optim._host.patches.running import in_trial_step
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim.puma._layers.base import Operands, Site, stand_in
from tf_sparse_optim.puma._tools.names import report_names

Visit = Callable[[Site, Operands], tf.Tensor]


def sites_in(model: Any) -> dict[Site, str]:
    """The model's kernels on the chip, with their names."""
    refuse_sessions("Calibrating, validating or summarizing a chip")
    found = {it: name for it, name in report_names(model).items() if isinstance(it, Site)}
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


def states_of(model: Any) -> list[Variable]:
    """Of its stateful recurrent layers."""
    recurrent = [it for _, it in walk(model) if isinstance(it, keras.layers.RNN) and it.stateful]
    return [
        state for state in tf.nest.flatten([it.states for it in recurrent]) if state is not None
    ]


def run(model: Any, inputs: Iterable[Any], visit: Visit, finite: bool = True) -> None:
    """Calls the model on each batch, with `visit` as every product.

    Stateful recurrent layers end as they began.
    """

    seen: set[Site] = set()

    def checked(site: Site, operands: Operands) -> tf.Tensor:
        if not tf.executing_eagerly():  # Keras is building the model.
            return operands.in_float()
        if in_trial_step():
            return tf.zeros(operands.output_shape, operands.x.dtype)
        unchecked = [operands.x] if site in seen else [operands.x, operands.kernel]
        seen.add(site)
        if finite and not all(np.isfinite(it).all() for it in unchecked):
            raise ValueError(
                f"The inputs or the kernel of `{site.layer.name}` hold NaN or infinity."
            )
        return visit(site, operands)

    kept = [(state, state.numpy()) for state in states_of(model)]
    was_eager = tf.config.functions_run_eagerly()
    token = stand_in.set(checked)
    tf.config.run_functions_eagerly(True)
    try:
        for batch in inputs:
            model(batch, training=False)
    finally:
        tf.config.run_functions_eagerly(was_eager)
        stand_in.reset(token)
        for state, value in kept:
            state.assign(value)
