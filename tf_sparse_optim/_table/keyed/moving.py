"""Deals the keys of a saved table out anew, for another number of workers."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.distribute.workers import split_of
from tf_sparse_optim._host.keras_api import path_of
from tf_sparse_optim._table.keyed.contents import Contents
from tf_sparse_optim._table.keyed.design import Counters
from tf_sparse_optim._table.keyed.key_map import KeyMap
from tf_sparse_optim._table.routing import owners_of

_TOTALS = ("admitted", "evicted", "lookups", "fallbacks")


class Move:
    """A share that would overflow keeps the keys of most worth, as it would in training.

    Attributes:
        rows: For each saved share, this worker's row for each of its rows, or -1.
    """

    def __init__(
        self, key_map: KeyMap, records: Sequence[np.ndarray], counters: Sequence[np.ndarray]
    ) -> None:
        """Of each saved share, or of the whole table."""
        self._map, design, split = key_map, key_map.design, split_of(key_map.table.variable)
        index, count = (split.workers.index, split.workers.count) if split else (0, 1)
        held = np.flatnonzero(np.concatenate([each[:, 1] for each in records]))
        keys, use = np.concatenate(records)[held].T
        owners = owners_of(tf.constant(keys), count).numpy()
        capacity = split.rows - 1 if split else design.capacity
        room = [len(range(owner, capacity, count)) for owner in range(count)]
        if design.evict is None and (np.bincount(owners, minlength=count) > room).any():
            raise ValueError(
                f"'{path_of(key_map.table.variable)}' evicts nothing, and is too full to be split "
                f"among {count} workers. Restore it in one process, and `resize` it first."
            )
        own = np.flatnonzero(owners == index)
        worth = design.worth(tf.constant(use[own])).numpy()
        kept = np.sort(own[np.argsort(-worth, kind="stable")[: design.capacity]])
        rows = np.full(sum(map(len, records)), -1)
        rows[held[kept]], rows[0] = np.arange(len(kept)) + 1, -1 if index else 0
        self.rows = np.split(rows, np.cumsum([len(each) for each in records[:-1]], dtype=int))
        self._keys, self._use = tf.constant(keys[kept]), tf.constant(use[kept])
        now, totals = Counters(*counters[0][0]), Counters(*np.sum(counters, 0)[0] * (index == 0))
        now = now._replace(**{name: getattr(totals, name) for name in _TOTALS})
        now = now._replace(evicted=now.evicted + len(own) - len(kept))
        self._now = Counters(*tf.unstack(np.array(now, np.int64)))

    def write(self) -> None:
        Contents(self._map).refill(self._keys, self._use, self._now)
