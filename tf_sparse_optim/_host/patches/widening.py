"""int32 state in int64 variables, since a GPU keeps an int32 variable on the host."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import copies
from tf_sparse_optim._host.patches import stack

_VALUE = "VARIABLE_VALUE"


@contextlib.contextmanager
def held_as(dtype: tf.DType) -> Iterator[tf.DType]:
    """The type for the variables that are created inside, and are to hold values of `dtype`.

    A `tf.train.Checkpoint` converts no types, so there they remain int32. Keras's files convert.
    """
    if dtype != tf.int32:
        yield dtype
        return
    with tf.variable_creator_scope(_narrow_in_checkpoints):
        yield tf.int64


def _narrow_in_checkpoints(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    variable = create(**arguments)

    def restore(tensors: dict[str, tf.Tensor]) -> tf.Operation:
        wide = tf.cast(tensors[_VALUE], tf.int64)
        return tf.group([copy.assign(wide, read_value=False) for copy in copies(variable)])

    def save() -> dict[str, tf.Tensor]:
        # A SavedModel brings it back as a plain variable.
        dtype = tf.int64 if stack.called_from(stack.SAVED_MODEL) else tf.int32
        return {_VALUE: tf.cast(copies(variable)[0], dtype)}

    # Private: these two are how a checkpoint reads and writes any object.
    variable._serialize_to_tensors = save
    variable._restore_from_tensors = restore
    return variable
