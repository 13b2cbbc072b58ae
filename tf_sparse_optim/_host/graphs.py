"""Finds the ops that use a variable in a trace, in the functions around it and those it calls."""

from collections.abc import Iterator

import tensorflow as tf

_CALLED = ("f", "body", "cond", "then_branch", "else_branch")


def users_of(handle: tf.Tensor, graph: tf.Graph) -> Iterator[tf.Operation]:
    """`handle` is the variable's own, and `graph` the one being traced."""
    chain = [graph]
    while getattr(getattr(chain[0], "outer_graph", None), "building_function", False):
        chain.insert(0, chain[0].outer_graph)
    outer = handle
    for each in chain:
        # Private: what a function has captured, by the id of the original.
        captures = each.function_captures.by_val_internal
        if (inner := captures.get(id(outer), captures.get(id(handle)))) is not None:
            yield from _users(outer := inner)


def _users(handle: tf.Tensor) -> Iterator[tf.Operation]:
    for op in handle.consumers():
        names = [name for name in _CALLED if name in op.node_def.attr]
        if not names:
            yield op
        for name in names:
            function = op.graph._get_function(op.get_attr(name).name)  # Private, with no twin.
            inputs = getattr(getattr(function, "cached_graph", None), "inputs", ())
            for given, inner in zip(reversed(op.inputs), reversed(inputs)):
                if given is handle:
                    yield from _users(inner)
