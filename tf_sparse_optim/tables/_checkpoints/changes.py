"""What has changed in a model since some moment, as blocks to write."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of, local
from tf_sparse_optim._table.coasting import HISTORY
from tf_sparse_optim._table.journal import Changes
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._rows import read
from tf_sparse_optim.tables._checkpoints.entry import Block
from tf_sparse_optim.tables._checkpoints.inventory import (
    MANY_ROWS,
    Books,
    Inventory,
)

_OLDER_TRACE = (
    "a function that writes it was traced before the Checkpoints knew the table. Build the model "
    "and create the Checkpoints before that function's first call"
)


def blocks_of(inventory: Inventory, changes: Mapping[str, Changes] | None = None) -> list[Block]:
    """`changes` is by the key of each shard. One that it lacks is taken whole."""
    ledgers = [entry for books in inventory.books.values() for entry in books.entries().values()]
    return [
        block
        for entry in (*inventory.entries.values(), *ledgers)
        for offset, part in entry.shards()
        for block in entry.blocks(offset, part, (changes or {}).get(key_of(part)))
    ]


def _clock_and_history(books: Books) -> tuple[int, np.ndarray]:
    state = books.ledger.state()
    return int(read(local(state["clock"]))), read(local(state["history"])).numpy()


class Mark:
    """The moment at which it is created."""

    def __init__(self, inventory: Inventory) -> None:
        for table in inventory.tables:
            table.journal().forget(self)
        self._ledgers = {name: _clock_and_history(b) for name, b in inventory.books.items()}

    def is_current(self, inventory: Inventory) -> bool:
        """Whether no table has been written since."""
        changes = (table.journal().changes(self) for table in inventory.tables)
        return not any(rows is None or len(rows) for rows in changes)

    def delta(self, inventory: Inventory, warn: Callable[[str], None]) -> list[Block]:
        """The inventory must have the layout that it had then."""
        of_tables = {table: self._rows(table, inventory, warn) for table in inventory.tables}
        changes: dict[str, Changes] = {}
        for books in inventory.books.values():
            state = books.ledger.state()
            table = inventory.table_of[key_of(state["stamps"])]
            if (rows := of_tables[table]) is not None:
                (then, old), (now, new) = self._ledgers[books.name], _clock_and_history(books)
                steps = tf.range(then, min(now, then + HISTORY), dtype=tf.int64) + 1
                of_tables[table] = np.union1d(rows, np.asarray(books.ledger.turns(steps).ids))
                changes[key_of(state["history"])] = np.flatnonzero((old != new).any(1))
        changes.update((key, of_tables[table]) for key, table in inventory.table_of.items())
        return blocks_of(inventory, changes)

    def _rows(self, table: Table, inventory: Inventory, warn: Callable[[str], None]) -> Changes:
        journal, cause = table.journal(), inventory.always_whole.get(table)
        rows = journal.changes(self)
        cause = cause or (_OLDER_TRACE if rows is None and journal.has_lost_track else None)
        is_table = table.is_looked_up or table.name.endswith("embeddings")
        if cause and is_table and table.variable.shape[0] >= MANY_ROWS:
            warn(f"Every delta holds all of '{table.name}', because {cause}.")
        return None if cause else rows
