"""Tells one training step from the next, whichever optimizer takes it: each has its own tape."""

import functools

import tensorflow as tf

# Private: there is no public way to see which tapes are recording.
from tensorflow.python.eager import record

from tf_sparse_optim._host.gathering import is_recorded, show_to_tapes
from tf_sparse_optim._host.patches.calls import function_being_traced, value_at_each_call

unrecorded = record.stop_recording


def is_first_on_tape(variable: tf.Variable) -> tf.Tensor:
    """False if this was asked before under a tape that is still recording the variable.

    A trace that finds no such tape asks its caller, on each call.
    """
    graph = function_being_traced()
    holder = variable if graph is None else graph
    marks = holder.tf_sparse_optim_marks = getattr(holder, "tf_sparse_optim_marks", {})
    if is_recorded():
        if (mark := marks.get(id(variable))) is not None and record.should_record_backprop([mark]):
            return tf.constant(False)
        show_to_tapes(variable)
        mark = marks[id(variable)] = tf.identity(0.0)
        record.record_operation("Mark", [mark], [variable.handle], lambda _: [None])
    if graph is None:
        return tf.constant(True)
    ask = functools.partial(is_first_on_tape, variable)
    return value_at_each_call(ask, tf.TensorSpec([], tf.bool), key=object())
