"""TensorFlow's `ShardedVariable`, which it creates for users but names only in `__internal__`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def is_sharded(value: Any) -> bool:
    """Whether this is a table whose rows lie in several variables, in contiguous blocks."""
    return isinstance(value, tf.__internal__.distribute.ShardedVariable)


def parts(table: Any) -> list[Any]:
    """The shards of a table, or the table alone."""
    return list(table.variables) if is_sharded(table) else [table]


def join(shards: Sequence[tf.Variable], name: str) -> Any:
    """One table of these blocks of rows. Its checkpoint loads into any number of shards."""
    return tf.__internal__.distribute.ShardedVariable(list(shards), name=name)
