"""Variables under `tf.distribute`.

Once gradients are summed over replicas, every replica takes the same step on its own copies of
the variables and the state. The optimizers are therefore ordinary single-device code.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import is_sharded
from tf_sparse_optim._host.distribute.workers import current_workers, split_of
from tf_sparse_optim._host.keras_api import Variable, raw
from tf_sparse_optim._host.patches.methods import without_broadcast
from tf_sparse_optim._host.tracing import in_xla

Pairs = list[tuple[tf.Tensor | tf.IndexedSlices, Variable]]

_thread = threading.local()


@contextlib.contextmanager
def on_replica(index: int) -> Iterator[None]:
    """Outside a step, makes `local` choose this replica's copies."""
    before, _thread.replica = getattr(_thread, "replica", None), index
    try:
        yield
    finally:
        _thread.replica = before


def on_each_replica(variable: Variable, work: Callable[[], object]) -> None:
    """Outside a step, does the same work on each copy of a variable."""
    for index, copy in enumerate(copies(variable)):
        with on_replica(index), tf.device(copy.device):
            work()


def local(variable: Variable) -> tf.Variable:
    """The `tf.Variable` that this replica holds for a variable of any kind."""
    variable = raw(variable)
    if not isinstance(variable, tf.distribute.DistributedValues):
        return variable
    if (index := getattr(_thread, "replica", None)) is not None:
        return variable.values[index]
    return variable._get_on_device_or_primary()  # Private, with no public twin.


def copies(variable: Variable) -> tuple[tf.Variable, ...]:
    """Every replica's `tf.Variable` in this process."""
    variable = raw(variable)
    is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if is_mirrored else (variable,)


def key_of(variable: Variable) -> str:
    """One key for a Keras variable, the variable in it, and each replica's copy of that."""
    variable = raw(variable)
    if is_sharded(variable):  # Its own key may be that of its first shard.
        return f"{key_of(variable.variables[0])}/whole"
    # Private: these are the attributes by which Keras's own optimizers find a variable's slots.
    for holder in (variable, vars(variable).get("_handle", variable)):
        if "_distributed_container" in getattr(holder, "__dict__", ()):
            variable = holder._distributed_container()
            break
    is_in_session = getattr(copies(variable)[0], "_in_graph_mode", False)
    return variable._shared_name if is_in_session else variable._unique_id


def strategy_of(variable: Variable) -> Any:
    """The strategy under which a variable was created, or None."""
    return getattr(raw(variable), "_distribute_strategy", None)  # Private, with no public twin.


def is_shard(variable: Variable) -> bool:
    """Whether this variable is a block of rows of a `ShardedVariable`."""
    # Private, with no public twin. A mirrored variable reads all of itself to answer `hasattr`.
    return "_sharded_container" in vars(raw(variable))


def is_part(variable: Variable) -> bool:
    """Whether it has only some rows of a table: it is a shard, or one worker's share."""
    return is_shard(variable) or split_of(variable) is not None


def whole(variable: Variable) -> Any:
    """The `ShardedVariable` of which this is a shard, or else the variable itself."""
    container = raw(variable)._sharded_container() if is_shard(variable) else None
    return variable if container is None else container


def on_server(variable: Variable) -> bool:
    """Whether this variable lives on a parameter server."""
    return isinstance(strategy_of(variable), tf.distribute.ParameterServerStrategy)


@contextlib.contextmanager
def beside(variable: Variable, from_chief: bool = False) -> Iterator[None]:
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
            stack.enter_context(without_broadcast(strategy.extended))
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
    """(gradient, variable) pairs with each gradient summed. Sparse ones travel as ids and rows.

    That of a worker's share has come to it from all already.
    """
    if replicas() == 1:
        return pairs
    context = tf.distribute.get_replica_context()
    if context is None:
        raise RuntimeError("Apply gradients inside `strategy.run`, not across replicas.")
    mirrored = [_widened(g) for g, variable in pairs if split_of(variable) is None]
    sums = iter(context.all_reduce(tf.distribute.ReduceOp.SUM, mirrored) if mirrored else ())
    return [(g if split_of(variable) else next(sums), variable) for g, variable in pairs]


def gather_over_replicas(items: list[tf.Tensor]) -> list[tf.Tensor]:
    """Of each item, the rows of all replicas in turn."""
    if (workers := current_workers()) and workers.count == replicas() and not in_xla():
        return workers.gather_rows(items)[0]
    return tf.distribute.get_replica_context().all_gather(items, 0)


def holds_on_all_replicas(condition: tf.Tensor) -> tf.Tensor:
    if replicas() == 1:
        return condition
    failures = 1 - tf.cast(condition, tf.float32)
    return tf.equal(tf.distribute.get_replica_context().all_reduce("sum", failures), 0)
