"""The `tf.lookup` tables that a model's own layers hold and may change."""

import hashlib
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras.cloning import layers_in
from tf_sparse_optim._host.keras.tree import attributes_of, within
from tf_sparse_optim._host.keras_api import Model, keras

_KINDS = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
_COUNTING = (keras.layers.StringLookup, keras.layers.IntegerLookup)  # Theirs serve `adapt` alone.


def _may_hold(value: Any) -> bool:
    """A table, or a module that is no layer."""
    return isinstance(value, (*_KINDS, tf.Module)) and not isinstance(value, keras.layers.Layer)


def hash_tables_in(model: Model) -> list[Any]:
    found: dict[int, Any] = {}

    def search(holder: Any) -> None:
        for _, it in within(attributes_of(holder), is_wanted=_may_hold, short=100):
            if id(it) not in found:
                found[id(it)] = it
                if not isinstance(it, _KINDS):
                    search(it)

    for layer in layers_in(model):
        if not isinstance(layer, _COUNTING):
            search(layer)
    return [it for it in found.values() if isinstance(it, _KINDS)]


def kind_of(table: Any) -> str:
    return f"{type(table).__name__} from {table.key_dtype.name} to {table.value_dtype.name}"


def digest_of(table: Any) -> bytes:
    parts = (tf.io.serialize_tensor(part).numpy() for part in table.export())
    return hashlib.sha256(b"".join(parts)).digest()


def fill(table: Any, keys: tf.Tensor, values: tf.Tensor) -> None:
    """With what `export` gave, in place of all that it has."""
    tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=values)
