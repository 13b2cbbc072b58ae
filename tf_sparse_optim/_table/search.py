"""Finds each query's best rows of a table, a block at a time, natively or with TensorFlow's ops."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import parts
from tf_sparse_optim._host.distribute.variables import local
from tf_sparse_optim._host.distribute.workers import Workers, split_of
from tf_sparse_optim._host.keras_api import Variable, substitute
from tf_sparse_optim._host.tapes import unrecorded
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.array import Array, chosen
from tf_sparse_optim._table.keyed.contents import Contents
from tf_sparse_optim._table.keyed.key_map import KeyMap
from tf_sparse_optim._table.lookup import expect_lookups, plain_table
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._id_lists import PADDING, IdLists

SCORES = ("dot", "cosine")
_ELEMENTS = 2**21  # Of a block of rows, or of scores.
_KEYS = 2**18  # In a block whose rows stay in place.

Found = tuple[tf.Tensor, tf.Tensor]  # Scores and ids.


@dataclasses.dataclass(frozen=True)
class Catalogue:
    """The rows of a table that a search may return.

    Attributes:
        first: Earlier rows are padding, or the fallback.
        key_map: A keyed table's.
        computed: Gives the rows for a vector of ids, if they are more than the variable's.
    """

    variable: Variable
    first: int
    key_map: KeyMap | None = None
    computed: Callable[[tf.Tensor], tf.Tensor] | None = None

    def end(self) -> tf.Tensor:
        if self.key_map is None:
            return tf.constant(self.variable.shape[0], tf.int64)
        return self.key_map.store.counters().used + 1

    def keys(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """What these rows are returned as, and whether they may be."""
        if self.key_map is None:
            return rows, tf.ones_like(rows, tf.bool)
        keys, use = tf.unstack(self.key_map.store.records.read(rows), 2, axis=1)
        return keys, (use > 0) & Contents(self.key_map).is_live(use)

    def read(self, rows: tf.Tensor) -> tf.Tensor:
        """For sorted rows."""
        if self.computed is not None:
            return self.computed(rows)
        if (given := substitute(self.variable)) is not None:
            return tf.gather(given, rows)
        expect_lookups(self.variable)
        for part in parts(self.variable):
            Table.of(part).for_a_read()  # So a trace hears of an exact optimizer that comes later.
        each = Array(self.variable).rows_in_each(rows)
        return tf.concat([Table.of(part).read(some) for part, some in each], 0)

    def in_place(self) -> list[tf.Tensor]:
        """The variable's handle, if its bytes are the rows as float32. Else nothing."""
        table = None if self.computed else plain_table(self.variable)
        if table is None or local(self.variable).dtype != tf.float32:
            return []
        state, _ = table.for_a_read()
        return state if len(state) == 1 else []

    def rows_in_a_block(self, width: int) -> int:
        """Catching rows up takes several times their memory."""
        is_coasting = any(Table.of(part).is_coasting for part in parts(self.variable))
        return max(_ELEMENTS // width // (8 if is_coasting else 1), 1)


def search(
    catalogue: Catalogue, queries: tf.Tensor, k: Any, score: str, excluded: IdLists | None
) -> Found:
    """For a matrix of queries in the table's working precision. It has no gradient."""
    if split := split_of(catalogue.variable):
        with unrecorded():
            return _on_all(split.workers, catalogue, tf.stop_gradient(queries), k, score, excluded)
    return _here(catalogue, queries, k, score, excluded)


def _on_all(
    workers: Workers,
    share: Catalogue,
    queries: tf.Tensor,
    k: Any,
    score: str,
    excluded: IdLists | None,
) -> Found:
    """Each worker searches its share for the queries of all, and each merges what its own get."""
    [joined], counts = workers.gather_rows([queries])
    count, index, is_plain = workers.count, workers.index, share.key_map is None
    if excluded is not None:
        owners = excluded.owners + tf.reduce_sum(counts[0, :index])
        pairs = tf.boolean_mask(tf.stack([excluded.ids, owners], 1), excluded.is_real)
        ids, owners = tf.unstack(workers.gather_rows([pairs])[0][0], 2, axis=1)
        is_here = tf.equal(ids % count, index) if is_plain else tf.ones_like(ids, tf.bool)
        excluded = IdLists(ids // count if is_plain else ids, owners, is_here)
    share = dataclasses.replace(share, first=0) if is_plain and index else share
    scores, ids = _here(share, joined, k, score, excluded)
    sizes = tf.broadcast_to(counts * tf.cast(k, tf.int64), [2, count, count])
    found = [tf.reshape(it, [-1]) for it in (scores, ids * count + index if is_plain else ids)]
    scores, ids = (
        tf.concat(tf.unstack(tf.reshape(it, [count, tf.shape(queries)[0], k])), 1)
        for it in workers.swap(found, sizes)
    )
    order = _ascending(ids)
    scores, ids = (tf.gather(it, order, batch_dims=1) for it in (scores, ids))
    scores, columns = tf.math.top_k(scores, k)
    ids = tf.gather(ids, columns, batch_dims=1)
    return scores, tf.where(scores > -math.inf, ids, tf.constant(PADDING, tf.int64))


def _here(
    catalogue: Catalogue, queries: tf.Tensor, k: Any, score: str, excluded: IdLists | None
) -> Found:
    with unrecorded():
        queries, shape = tf.stop_gradient(queries), [tf.shape(queries)[0], k]
        empty = (
            tf.fill(shape, tf.constant(-math.inf, queries.dtype)),
            tf.fill(shape, tf.constant(PADDING, tf.int64)),
        )
        ops = kernels(local(parts(catalogue.variable)[0])) if queries.dtype == tf.float32 else None
        if ops:
            found = _natively(ops, catalogue, queries, score, excluded, empty)
        else:
            found = _with_tensorflow(catalogue, queries, k, score, excluded, empty)
        return tf.stop_gradient(found[0]), found[1]


def _by_blocks(
    first: int, end: tf.Tensor, size: Any, merge: Callable[[tf.Tensor, Found], Found], best: Found
) -> Found:
    def step(start: tf.Tensor, *so_far: tf.Tensor) -> tuple[tf.Tensor, ...]:
        merged = merge(start, (so_far[0], so_far[1]))
        return start + size, *(tf.ensure_shape(new, old.shape) for new, old in zip(merged, best))

    start = tf.constant(first, tf.int64)
    _, scores, ids = tf.while_loop(
        lambda start, *_: start < end, step, (start, *best), parallel_iterations=1
    )
    return scores, ids


def _natively(
    ops: Any,
    catalogue: Catalogue,
    queries: tf.Tensor,
    score: str,
    excluded: IdLists | None,
    best: Found,
) -> Found:
    table, end, none = catalogue.in_place(), catalogue.end(), tf.zeros([0], tf.int64)
    ids = splits = none
    if excluded is not None:
        real, bounds = chosen(excluded.is_real), tf.range(tf.shape(queries, tf.int64)[0] + 1)
        ids, owners = tf.gather(excluded.ids, real), tf.gather(excluded.owners, real)
        splits = tf.searchsorted(owners, bounds, out_type=tf.int64)

    def merge(start: Any, count: Any, so_far: Found) -> Found:
        rows = none if table and not catalogue.key_map else tf.range(start, start + count)
        values = [] if table else tf.cast(catalogue.read(rows), tf.float32)
        keys = catalogue.keys(rows) if catalogue.key_map else (none, [])
        block = table, values, start, count, *keys
        options = {"cosine": score == "cosine", "threads": threads()}
        return ops.tso_search(*block, queries, ids, splits, *so_far, **options)

    if table and not catalogue.key_map:
        return merge(catalogue.first, catalogue.variable.shape[0] - catalogue.first, best)
    size = _KEYS if table else catalogue.rows_in_a_block(queries.shape[1])
    return _by_blocks(
        catalogue.first, end, size, lambda at, old: merge(at, tf.minimum(end - at, size), old), best
    )


def _with_tensorflow(
    catalogue: Catalogue,
    queries: tf.Tensor,
    k: Any,
    score: str,
    excluded: IdLists | None,
    best: Found,
) -> Found:
    """Every shape is static if the batch's is, so the last block repeats a row."""
    end, lowest = catalogue.end(), tf.constant(-math.inf, queries.dtype)
    size = _block_size(catalogue, queries)
    prepare = _units if score == "cosine" else tf.identity
    queries = prepare(queries)
    if excluded is not None:
        unwanted = catalogue.key_map.find(excluded.ids) if catalogue.key_map else excluded.ids

    def merge(start: tf.Tensor, so_far: Found) -> Found:
        places = start + tf.range(size, dtype=tf.int64)
        rows = tf.minimum(places, end - 1)
        values, (ids, is_live) = tf.cast(catalogue.read(rows), queries.dtype), catalogue.keys(rows)
        is_live &= places < end
        if catalogue.key_map:
            order = _ascending(ids)
            values, ids, is_live = (tf.gather(each, order) for each in (values, ids, is_live))
        scores = tf.matmul(queries, prepare(values), transpose_b=True)
        scores += tf.where(is_live, tf.zeros_like(lowest), lowest)  # Also turns -0 into 0.
        scores = tf.where(tf.math.is_nan(scores), lowest, scores)
        if excluded is not None:
            is_here = excluded.is_real & (unwanted >= start) & (unwanted < start + size)
            columns = (unwanted - start) * tf.cast(is_here, tf.int64)
            if catalogue.key_map:
                columns = tf.cast(tf.gather(tf.math.invert_permutation(order), columns), tf.int64)
            cells = tf.stack([excluded.owners, columns], 1)
            scores = tf.tensor_scatter_nd_min(scores, cells, tf.where(is_here, lowest, -lowest))
        scores, columns = tf.math.top_k(scores, tf.minimum(k, tf.cast(size, tf.int32)))
        scores, ids = (
            tf.concat(pair, 1) for pair in zip(so_far, (scores, tf.gather(ids, columns)))
        )
        if catalogue.key_map:
            order = _ascending(ids)
            scores, ids = (tf.gather(each, order, batch_dims=1) for each in (scores, ids))
        scores, columns = tf.math.top_k(scores, k)  # Of equals, it takes the first.
        return scores, tf.gather(ids, columns, batch_dims=1)

    scores, ids = _by_blocks(catalogue.first, end, size, merge, best)
    return scores, tf.where(scores > lowest, ids, tf.constant(PADDING, tf.int64))


def _block_size(catalogue: Catalogue, queries: tf.Tensor) -> Any:
    most = min(catalogue.rows_in_a_block(queries.shape[1]), catalogue.variable.shape[0])
    if queries.shape[0] is not None or in_xla():
        return min(max(_ELEMENTS // (queries.shape[0] or 1024), 256), most)
    batch = tf.maximum(tf.shape(queries, tf.int64)[0], 1)
    return tf.minimum(tf.maximum(_ELEMENTS // batch, 256), most)


def _ascending(keys: tf.Tensor) -> tf.Tensor:
    """`tf.argsort` would overflow on keys that span the range of int64."""
    return tf.math.top_k(tf.bitwise.invert(keys), tf.shape(keys)[-1]).indices


def _units(rows: tf.Tensor) -> tf.Tensor:
    """Zeros stay zeros. The first division keeps the squares within range."""
    largest = tf.reduce_max(tf.abs(rows), 1, keepdims=True)
    rows /= tf.where(tf.equal(largest, 0), tf.ones_like(largest), largest)
    squares = tf.maximum(tf.reduce_sum(rows * rows, 1, keepdims=True), 0.25)
    # `rsqrt` may be approximate, and then depends on the place in the block.
    return rows / tf.sqrt(squares)
