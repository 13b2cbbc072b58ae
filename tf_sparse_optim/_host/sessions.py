"""TensorFlow 1's graphs, which a session or an Estimator runs.

There an op runs only if something that is fetched depends on it, and no Python runs between steps.
Also, `==` on tensors compares their identities, so the whole package writes `tf.equal`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import copies
from tf_sparse_optim._host.keras_api import path_of

F = TypeVar("F", bound=Callable[..., Any])


def in_session() -> bool:
    """Whether this code builds a graph for a session, if only through a `tf.function`."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def one_op_in_sessions(work: F) -> F:
    """For a function that only writes. In a session's graph, it returns the op that does so."""

    @functools.wraps(work)
    def call(*args: Any, **kwargs: Any) -> tf.Operation | None:
        if not in_session():
            return work(*args, **kwargs)

        @tf.function(autograph=False)  # It runs all of its writes, in the order of the program.
        def in_order() -> tf.Tensor:
            work(*args, **kwargs)
            return tf.constant(True)

        return tf.group(in_order())

    return cast(F, call)


def refuse_sessions(what: str, cure: str = "Use eager execution or `tf.function`") -> None:
    if in_session():
        raise RuntimeError(
            f"{what} cannot work in graph mode, with a session or Estimator. {cure}."
        )


def require_resource(variable: Any) -> None:
    if not hasattr(type(copies(variable)[0]), "handle"):
        raise TypeError(
            f"'{path_of(variable)}' is a reference variable. Create it with `use_resource=True`, "
            "or call tf.compat.v1.enable_resource_variables()."
        )
