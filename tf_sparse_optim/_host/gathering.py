"""Lets a native op that reads rows of a variable be differentiated as `tf.gather` is."""

from typing import Any

import tensorflow as tf

# Private: only a variable's own methods tell tapes of a read, or find its shape from its handle.
from tensorflow.python.ops.resource_variable_ops import variable_accessed, variable_shape


def differentiate_as_gather(op_type: str) -> None:
    """For an op whose first input is the variable, and whose last is a vector of ids."""

    @tf.RegisterGradient(op_type)
    def gradient(op: Any, rows: Any) -> list[Any]:
        table, *others = op.inputs
        ids = tf.identity(others[-1])  # Brings them into the graph of the backward pass.
        slices = tf.IndexedSlices(tf.convert_to_tensor(rows), ids, variable_shape(table))
        return [slices, *[None] * len(others)]


def show_to_tapes(variable: Any) -> None:
    """Call it before such an op."""
    variable_accessed(variable)
