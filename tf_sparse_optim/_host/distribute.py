"""Variables under `tf.distribute`.

Once gradients are summed over replicas, every replica takes the same step on its own copies of
the variables and the state. The optimizers are therefore ordinary single-device code.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._host.sharding import is_sharded

Pairs = list[tuple[Any, Any]]


def local(variable: Any) -> Any:
    """The `tf.Variable` that this replica holds for a variable of any kind."""
    variable = raw(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        # Private: no public call picks the current replica's copy.
        return variable._get_on_device_or_primary()
    return variable


def copies(variable: Any) -> tuple[Any, ...]:
    """Every replica's `tf.Variable` in this process."""
    variable = raw(variable)
    is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if is_mirrored else (variable,)


def key_of(variable: Any) -> str:
    """One key for a Keras variable, the variable in it, and each replica's copy of that."""
    variable = raw(variable)
    if is_sharded(variable):  # Its own key may be that of its first shard.
        return f"{key_of(variable.variables[0])}/whole"
    # Private: these are the attributes by which Keras's own optimizers find a variable's slots.
    for holder in (variable, getattr(variable, "_handle", variable)):
        if hasattr(holder, "_distributed_container"):
            variable = holder._distributed_container()
            break
    is_in_session = getattr(variable, "_in_graph_mode", False)
    return variable._shared_name if is_in_session else variable._unique_id


def strategy_of(variable: Any) -> Any:
    """The strategy under which a variable was created, or None."""
    return getattr(raw(variable), "_distribute_strategy", None)  # Private, with no public twin.


def is_shard(variable: Any) -> bool:
    """Whether this variable is a block of rows of a `ShardedVariable`."""
    return hasattr(raw(variable), "_sharded_container")  # Private, with no public twin.


def whole(variable: Any) -> Any:
    """The `ShardedVariable` of which this is a shard, or else the variable itself."""
    container = raw(variable)._sharded_container() if is_shard(variable) else None
    return variable if container is None else container


def on_server(variable: Any) -> bool:
    """Whether this variable lives on a parameter server."""
    return isinstance(strategy_of(variable), tf.distribute.ParameterServerStrategy)


@contextlib.contextmanager
def _without_broadcast(extended: Any) -> Iterator[None]:
    # Private: the chief sends each initial value to all workers, and fails on int8 and bfloat16.
    name = "_get_variable_creator_initial_value"
    setattr(extended, name, getattr(super(type(extended), extended), name))
    try:
        yield
    finally:
        delattr(extended, name)


@contextlib.contextmanager
def beside(variable: Any, from_chief: bool = False) -> Iterator[None]:
    """Creates variables at once, even within a trace, wherever `variable` lives.

    Each of several mirrored workers computes the initial values by itself, unless `from_chief`.
    """
    strategy = strategy_of(variable)
    with contextlib.ExitStack() as stack:
        stack.enter_context(tf.init_scope())
        if strategy is None:
            stack.enter_context(tf.device(raw(variable).device))
        else:
            if not tf.distribute.has_strategy():
                stack.enter_context(strategy.scope())
            stack.enter_context(strategy.extended.colocate_vars_with(raw(variable)))
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and not from_chief:
            stack.enter_context(_without_broadcast(strategy.extended))
        yield


def on_mirrored_workers() -> bool:
    """Whether the current strategy is `MultiWorkerMirroredStrategy`."""
    return isinstance(tf.distribute.get_strategy(), tf.distribute.MultiWorkerMirroredStrategy)


def replicas() -> int:
    """How many replicas take the current step together."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def _widened(gradient: Any) -> Any:
    """Collective ops take no bfloat16."""
    if getattr(gradient, "dtype", None) != tf.bfloat16:
        return gradient
    return tf.cast(gradient, tf.float32)


def sum_over_replicas(pairs: Pairs) -> Pairs:
    """(gradient, variable) pairs with each gradient summed. Sparse ones travel as ids and rows."""
    if replicas() == 1:
        return pairs
    context = tf.distribute.get_replica_context()
    if context is None:
        raise RuntimeError("Apply gradients inside `strategy.run`, not across replicas.")
    sums = context.all_reduce(tf.distribute.ReduceOp.SUM, [_widened(g) for g, _ in pairs])
    return [(total, variable) for total, (_, variable) in zip(sums, pairs)]
