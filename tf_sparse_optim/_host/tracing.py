"""What the code being traced will be used for."""

import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

# Private: `tf.data` leaves no sign that it is tracing but this module's frames on the stack.
_DATASET_TRACER = "tensorflow.python.data.ops.structured_function"


def in_xla() -> bool:
    """Whether XLA compiles this code. There custom ops are missing and assertions are dropped."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def outermost_graph() -> Any:
    """The function being traced, or the one within whose trace that is. None if eager."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(getattr(graph, "outer_graph", None), "building_function", False):
        graph = graph.outer_graph
    return graph


def in_dataset() -> bool:
    """Whether `tf.data` is tracing. It will run the function without any `before_each_call`."""
    return called_from(_DATASET_TRACER)


def before_each_call(hook: Callable[[], None], in_caller: Callable[[], None] | None = None) -> None:
    """Runs `hook` in Python before each call of the function being traced, or now if eager.

    It adds no op, so it also works under XLA, and leaves nothing in an exported graph.
    `in_caller` may add ops to any other trace that calls the function, just before that call.
    """
    if not tf.inside_function():
        hook()
        return
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):  # `tf.cond` would drop the capture.
        graph = graph.outer_graph

    def capture() -> list[tf.Tensor]:
        if in_caller and tf.inside_function():
            in_caller()
        before_each_call(hook)  # A call from another trace hands the hook on to that trace.
        return []

    # Private: a value captured at call time, here an empty one, is the only such hook.
    graph.capture_call_time_value(capture, spec=(), key=hook)
    graph.function_captures.by_ref_external[hook] = capture


def callers() -> Iterator[FrameType]:
    """The stack, from the inside out. It finds Keras objects that offer no way to be reached."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def called_from(module: str) -> bool:
    """Whether a frame of this module is on the stack."""
    return any(frame.f_globals.get("__name__") == module for frame in callers())
