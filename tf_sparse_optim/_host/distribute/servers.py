"""Parameter servers, whose variables many workers update at once."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import on_server, strategy_of
from tf_sparse_optim._host.keras_api import raw


def cluster_of(operands: Sequence[Any]) -> Any:
    """The `ParameterServerStrategy` that would run an op on these operands, or None."""
    for strategy in (tf.distribute.get_strategy(), *map(strategy_of, operands)):
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            return strategy
    return None


def tasks_of(strategy: Any) -> list[str]:
    """The servers and the workers. A worker must know every op of a step to hand it on."""
    # Private: here the public `cluster_resolver` is None, and `worker_devices` the chief's own.
    counts = {"ps": strategy.extended._num_ps, "worker": strategy.extended._num_workers}
    return [f"/job:{job}/task:{i}" for job, count in counts.items() for i in range(count)]


def near(variable: Any) -> contextlib.AbstractContextManager[Any]:
    """Computes on the variable's server, if it has one, so that its slots need not travel."""
    return tf.device(raw(variable).device) if on_server(variable) else contextlib.nullcontext()


def has_racing_workers(variable: Any) -> bool:
    """Whether several workers may update this variable at once."""
    return on_server(variable) and sum("worker" in t for t in tasks_of(strategy_of(variable))) > 1
