"""What a worker may not do alone: take its share for the whole table, or fail on an id."""

from collections.abc import Sequence
from typing import NoReturn

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import replicas
from tf_sparse_optim._host.distribute.workers import Split, Workers, current_workers, split_of
from tf_sparse_optim._host.keras_api import Variable, path_of
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._host.patches.access import listen
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.ops._checks import check_ids


def refuse_share(name: str, what: str, cure: str) -> NoReturn:
    raise ValueError(
        f"'{name}' is split among the workers, so {what}. {cure}, or give the strategy a larger "
        "`shard_above`."
    )


def claim(variable: Variable, split: Split) -> None:
    """Makes it a share, which nobody else may take for the whole."""
    name = path_of(variable)

    def refuse(*_: object) -> None:
        if stack.called_from("tensorflow.python.distribute.values", "__getattr__"):
            return  # Someone asks whether it has an attribute.
        refuse_share(
            name,
            "only its own layer and tso.optimizers can read or write it",
            "To save or export it, use tso.tables.Checkpoints, and restore that in one process",
        )

    split.mark(variable)
    listen(variable, refuse, "split")


def workers_checking(variable: Variable) -> Workers | None:
    """Those that look rows up together, and so must fail together."""
    if split := split_of(variable):
        return split.workers
    workers, is_step = current_workers(), tf.distribute.get_replica_context() is not None
    return (
        workers
        if workers and 1 < workers.count == replicas() and is_step and not in_xla()
        else None
    )


def checked_by_all(
    workers: Workers, lookups: Sequence[tuple[str, tf.Tensor, int]]
) -> list[tf.Tensor]:
    """The ids of each lookup, given its name and rows. They exist only if all workers' fit."""
    worst = []
    for _, ids, rows in lookups:
        low, high = (tf.cast(end(ids), tf.int64) for end in (tf.reduce_min, tf.reduce_max))
        worst.append(tf.where(low < 0, low, high * tf.cast(high >= rows, tf.int64)))
    found = tf.unstack(workers.gather(tf.stack(worst)), len(lookups), axis=1)
    checks = [check_ids(own, rows, name) for own, (name, _, rows) in zip(found, lookups)]
    with tf.control_dependencies(checks):
        return [tf.identity(ids) for _, ids, _ in lookups]
