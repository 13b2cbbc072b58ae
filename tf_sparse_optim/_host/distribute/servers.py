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


def racing_workers(cluster: Any) -> int:
    """How many workers a cluster has, if it is one and has several. Else 0."""
    count = 0 if cluster is None else sum("worker" in task for task in tasks_of(cluster))
    return count if count > 1 else 0


def has_racing_workers(variable: Any) -> bool:
    """Whether several workers may update this variable at once."""
    return on_server(variable) and racing_workers(strategy_of(variable)) > 0


def wait_for_workers(strategy: Any) -> None:
    """Until the steps that were scheduled on a cluster have ended."""
    # Private: a strategy does not tell whether it has a coordinator, and asking makes one.
    if coordinator := getattr(strategy, "_cluster_coordinator", None):
        coordinator.join()
