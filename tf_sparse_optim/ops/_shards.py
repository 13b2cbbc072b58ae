"""A table whose rows lie in one variable or several: which shard holds an id, and row access."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.distribute.sharding import is_sharded
from tf_sparse_optim._host.distribute.variables import on_server
from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._host.patches.access import announce
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.ops._checks import integers, require
from tf_sparse_optim.ops._rows import end_sparse_access

Partition = str | Callable[[tf.Tensor], tuple[Any, Any]]


def split(tensors: Sequence[tf.Tensor], shard: tf.Tensor, count: int) -> list[tuple]:
    """For each of `count` shards, the rows of all the tensors that belong to it."""
    if count == 1:
        return [tuple(tensors)]
    shard = tf.cast(shard, tf.int32)
    return list(zip(*(tf.dynamic_partition(tensor, shard, count) for tensor in tensors)))


def collect(
    reads: Sequence[Callable[[tf.Tensor], tf.Tensor]], keys: tf.Tensor, shard: tf.Tensor
) -> tf.Tensor:
    """Reads each key from its shard, and returns the rows in the order of the keys."""
    if len(reads) == 1:
        return reads[0](keys)
    parts, places = zip(*split([keys, tf.range(tf.size(keys))], shard, len(reads)))
    return tf.dynamic_stitch(list(places), [read(part) for read, part in zip(reads, parts)])


def write_rows(
    op: Callable[..., Any],
    variable: tf.Variable,
    rows: tf.Tensor,
    values: tf.Tensor,
    stay_sparse: bool = False,
) -> None:
    """Applies a raw `ResourceScatterNd` op, which locks the variable and reads nothing back."""

    def write() -> None:
        op(ref=variable.handle, indices=rows[:, None], updates=values)

    announce(variable, True, lambda: rows)
    if tf.executing_eagerly() and on_server(variable):
        # Outside a graph, the op mistakes the shape of a remote handle for the variable's.
        tf.function(write, autograph=False).get_concrete_function()()
    else:
        write()
    if not (stay_sparse or on_server(variable)):
        end_sparse_access(variable)


def _variables(table: Any, partition: Partition) -> list[tf.Variable]:
    if is_sharded(table):
        if partition != "contiguous":
            raise ValueError(f"A ShardedVariable is contiguous, got `partition={partition!r}`.")
        table = table.variables
    shards = [raw(shard) for shard in (table if isinstance(table, Sequence) else [table])]
    if not shards or not all(isinstance(shard, tf.Variable) for shard in shards):
        raise TypeError(
            "`table` must be a variable, a ShardedVariable or a non-empty list of variables, "
            f"got {[type(shard).__name__ for shard in shards]}."
        )
    if not all(shard.shape.is_fully_defined() and shard.shape.rank for shard in shards):
        raise ValueError(
            f"`table` must have a known shape with rows, got {[s.shape for s in shards]}."
        )
    if len({(shard.dtype, tuple(shard.shape[1:])) for shard in shards}) > 1:
        raise ValueError(
            "The shards of `table` must agree in dtype and in the shape of a row, got "
            f"{[(shard.dtype.name, tuple(shard.shape)) for shard in shards]}."
        )
    return shards


def _copies(shard: tf.Variable) -> Sequence[tf.Variable]:
    """Each device's copy of a mirrored variable."""
    if not isinstance(shard, tf.distribute.DistributedValues):
        return [shard]
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        raise ValueError(
            "A mirrored `table` cannot be written inside `strategy.run`, where its copies would "
            "drift apart. Gather the ids and updates, and write them outside."
        )
    return shard.distribute_strategy.experimental_local_results(shard)


class Shards:
    """The variables of a table. Ids are int64 vectors; a bad one fails before any is used."""

    def __init__(self, table: Any, partition: Partition = "contiguous") -> None:
        if not callable(partition):
            arguments.choice("partition", partition, ("contiguous", "modulo"))
        self.variables = _variables(table, partition)
        self.dtype = self.variables[0].dtype
        self.row_shape = self.variables[0].shape[1:]
        self._partition = partition
        self._sizes = [variable.shape[0] for variable in self.variables]

    def _place(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        count = len(self.variables)
        if callable(self._partition):
            place = self._partition(ids)
            if not isinstance(place, tuple | list) or len(place) != 2:
                raise TypeError(f"`partition` must return (shards, rows), got {place!r}.")
            shard, row = (
                tf.broadcast_to(integers("partition(ids)", part), tf.shape(ids)) for part in place
            )
            return shard, row
        if count == 1:
            return tf.zeros_like(ids), ids
        if self._partition == "modulo":
            return ids % count, ids // count
        starts = tf.constant([0, *itertools.accumulate(self._sizes[:-1])], tf.int64)
        shard = tf.searchsorted(starts[1:], ids, side="right", out_type=tf.int64)
        return shard, ids - tf.gather(starts, shard)

    def _locate(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each id's shard and its row there. Under XLA, one bad id makes every shard -1."""
        shard, row = self._place(ids)
        known = tf.clip_by_value(shard, 0, len(self._sizes) - 1)
        sizes = tf.gather(tf.constant(self._sizes, tf.int64), known)
        valid = tf.equal(shard, known) & (row >= 0) & (row < sizes)
        if in_xla():
            return tf.where(tf.reduce_all(valid), shard, tf.constant(-1, tf.int64)), row
        rows = " + ".join(map(str, self._sizes))
        check = require(valid, f"These ids have no row in the table of {rows} rows:", ids)
        with tf.control_dependencies([check]):
            return tf.identity(shard), tf.identity(row)

    def gather(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows of these ids. Not for XLA."""
        shard, row = self._locate(ids)
        return collect([variable.sparse_read for variable in self.variables], row, shard)

    def scatter(
        self, op: Callable[..., Any], ids: tf.Tensor, updates: tf.Tensor, stay_sparse: bool = False
    ) -> None:
        """Calls `write_rows` on each shard with its share of the updates."""
        copies = [_copies(variable) for variable in self.variables]
        shard, row = self._locate(ids)
        if in_xla():
            # Shapes stay static: each shard gets every update, and XLA drops those past its end.
            parts = [
                (tf.where(tf.equal(shard, i), row, tf.constant(size, tf.int64)), updates)
                for i, size in enumerate(self._sizes)
            ]
        else:
            parts = split([row, updates], shard, len(copies))
        for variables, size, (rows, values) in zip(copies, self._sizes, parts):
            for variable in variables if size else ():
                write_rows(op, variable, rows, values, stay_sparse)
