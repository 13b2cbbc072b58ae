"""A saved ledger that the model cannot take over: it has no optimizer, other shards or other betas.

The rows are loaded beside the model, as they were left, and handed to it caught up.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim._table.ledger import Ledger
from tf_sparse_optim.ops._rows import Rows, read
from tf_sparse_optim.tables._checkpoints.entry import Entry
from tf_sparse_optim.tables._checkpoints.inventory import Books

_ELEMENTS = 2**20  # That are caught up at a time.


class Shadow:
    """Of one shard of one table.

    Attributes:
        entries: Where saved blocks go, by their array's name and their shard's first row.
    """

    def __init__(self, saved: Mapping[str, Any], table: Entry) -> None:
        shape, dtype = [saved["rows"], *table.shape[1:]], raw(table.parts[0]).dtype
        with tf.device("CPU:0"):
            arrays = [tf.Variable(lambda: tf.zeros(shape, dtype), False) for _ in saved["arrays"]]
        coasting = Coasting(**{**saved["coasting"], "rates": tuple(saved["coasting"]["rates"])})
        ledger = Ledger(arrays[0], arrays[1:], coasting)
        self._books = books = Books(ledger, saved["arrays"], saved["offset"], saved["rows"])
        self._block, self._step = max(_ELEMENTS // int(np.prod(shape[1:])), 1), 0
        self.entries = {(entry.name, 0): entry for entry in books.entries().values()}
        for name, array in zip(books.arrays, arrays):
            self.entries[name, books.offset] = Entry(name, [array])

    def hand_over(self, entries: Mapping[str, Entry], is_all: bool) -> None:
        """Unless `is_all`, only the rows that may have moved since the last time."""
        books, ledger = self._books, self._books.ledger
        ids = np.arange(books.rows) if is_all else ledger.moved_since(self._step)
        for start in range(0, len(ids), self._block):
            some = ids[start : start + self._block]
            for name, values in zip(books.arrays, ledger.caught_up(Rows(tf.constant(some)))):
                if name in entries:
                    entries[name].write(some + books.offset, values)
        self._step = int(read(ledger.state()["clock"]))
