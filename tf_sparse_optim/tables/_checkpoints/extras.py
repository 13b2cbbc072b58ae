"""What decides a model's outputs and is no variable.

Vocabularies and hash tables may be large, so only a whole save holds them.
The rest is in every save's notes.
"""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras import adapted, hash_tables
from tf_sparse_optim._host.keras.cloning import finalize_states
from tf_sparse_optim._host.keras.records import records_of, restore_records
from tf_sparse_optim._host.keras.tree import forget_traces, set_untracked
from tf_sparse_optim._host.keras_api import Model
from tf_sparse_optim._host.patches.fit import trace_anew
from tf_sparse_optim.tables._checkpoints import matching

ADAPTED = "adapted/"


@dataclasses.dataclass(frozen=True)
class Vector:
    """A block that is in memory already."""

    name: str
    tensor: tf.Tensor
    offset: int = 0

    @property
    def rows(self) -> range:
        return range(len(self.tensor))

    @property
    def size(self) -> int:
        if self.tensor.dtype == tf.string:
            return int(tf.strings.length(self.tensor).numpy().sum(dtype="int64"))
        return self.tensor.shape.num_elements() * self.tensor.dtype.size

    def values(self) -> tf.Tensor:
        return self.tensor


def stamp_of(model: Model) -> list[Any]:
    """Equal for as long as the vectors are."""
    tables = hash_tables.hash_tables_in(model)
    return [*adapted.stamp_of(model), *map(hash_tables.digest_of, tables)]


def _names_of_table(index: int) -> list[str]:
    return [f"{ADAPTED}hash table {index}/{part}" for part in ("keys", "values")]


def _kinds_of_tables(model: Model) -> list[str]:
    return [*map(hash_tables.kind_of, hash_tables.hash_tables_in(model))]


def vectors_of(model: Model) -> list[Vector]:
    vectors = [
        Vector(f"{ADAPTED}{index}/{name}", tensor)
        for index, layer in enumerate(adapted.adapted_in(model))
        for name, tensor in adapted.state_of(layer).items()
    ]
    for index, table in enumerate(hash_tables.hash_tables_in(model)):
        vectors += map(Vector, _names_of_table(index), table.export())
    return vectors


def notes_of(model: Model) -> dict[str, Any]:
    aliases = matching.aliases_of(model, layers := adapted.adapted_in(model))
    return {
        "adapted": [[adapted.kind_of(it), own] for it, own in zip(layers, aliases)],
        "hash tables": _kinds_of_tables(model),
        "concatenation": matching.concatenation_of(model),
        "records": {key: base64.b64encode(it).decode() for key, it in records_of(model).items()},
    }


def _pairs(model: Model, notes: Mapping[str, Any]) -> list[tuple[Any, int]]:
    """Each adapted layer with the number of the saved one.

    A server may have layers in front that the trainer had in its dataset, or the other way round.
    So where the two differ in number, only those with one name are the same.
    """
    layers, saved = adapted.adapted_in(model), notes.get("adapted", [])
    ours, theirs = matching.aliases_of(model, layers), [aliases for _, aliases in saved]
    if len(layers) == len(saved):
        return [(layers[i], at) for at, i in enumerate(matching.order_like(ours, theirs))]
    named = [(it, own) for it, own in zip(layers, ours) if own and theirs.count(own) == 1]
    return [(layer, theirs.index(own)) for layer, own in named]


def difference(model: Model, notes: Mapping[str, Any]) -> str | None:
    """Why these notes are not of this model, or None if they are."""
    pairs, saved = _pairs(model, notes), notes.get("adapted", [])
    for layer, at in pairs:
        if saved[at][0] != adapted.kind_of(layer):
            return f"'{layer.name}' holds {saved[at][0]} there, and {adapted.kind_of(layer)} here"
    if len(pairs) < min(len(saved), count := len(adapted.adapted_in(model))):
        return (
            f"there are {len(saved)} vocabularies there and {count} here, and their layers have no "
            "names to match them by"
        )
    theirs, ours = notes.get("hash tables"), _kinds_of_tables(model)
    if theirs and ours and theirs != ours:
        return f"its `tf.lookup` tables are {theirs} there, and {ours} here"
    return None


def restore(model: Model, notes: Mapping[str, Any], vectors: Mapping[str, tf.Tensor]) -> bool:
    """After the weights. Returns whether older traces are now wrong.

    `vectors` is empty unless a whole save was loaded.
    """
    moments = adapted.moments_of(model)
    finalize_states(model)
    changes = [moments != adapted.moments_of(model)]
    changes.append(matching.concatenate_like(model, notes.get("concatenation", [])))
    for layer, at in _pairs(model, notes) if vectors else ():
        own = f"{ADAPTED}{at}/"
        state = {name.removeprefix(own): it for name, it in vectors.items() if name.startswith(own)}
        changes.append(adapted.set_state(layer, state))
    for index, table in enumerate(hash_tables.hash_tables_in(model)):
        if saved := [vectors[name] for name in _names_of_table(index) if name in vectors]:
            hash_tables.fill(table, *saved)
    restore_records(model, {k: base64.b64decode(it) for k, it in notes.get("records", {}).items()})
    if any(changes):
        training = model.train_function  # A running `fit` is about to call it.
        forget_traces(model)
        set_untracked(model, "train_function", training)
        trace_anew(model)
    return any(changes)
