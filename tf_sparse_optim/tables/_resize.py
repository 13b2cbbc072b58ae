"""Grows the tables of a model that is in training."""

from collections.abc import Mapping
from typing import Any

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.keras import stock
from tf_sparse_optim._host.keras.cloning import (
    clone_graph,
    clone_layer,
    compile_like,
    copy_states,
    copy_values,
    is_graph,
    layers_in,
    live_config,
)
from tf_sparse_optim._host.keras_api import Model, keras, path_of
from tf_sparse_optim.layers._collection import EmbeddingCollection
from tf_sparse_optim.layers._sampled_softmax import SampledSoftmax


def _sizes(model: Model, rows: Mapping[str, int]) -> dict[int, int]:
    """By the id of each table."""
    tables = [layer for layer in layers_in(model) if isinstance(layer, keras.layers.Embedding)]
    sizes = {}
    for name, count in rows.items():
        if len(found := [table for table in tables if table.name == name]) != 1:
            names = [table.name for table in tables]
            raise ValueError(f"The model must have one table named {name!r}. It has {names}.")
        hint = "A table can only grow."
        sizes[id(found[0])] = integer(
            f"rows[{name!r}]", count, at_least=found[0].input_dim, hint=hint
        )
    return sizes


def resize(model: Model, rows: Mapping[str, int]) -> Model:
    """A compiled copy of a model with larger tables, and with its weights and optimizer state.

    New rows start from their table's initializer, with fresh slots. The original is left alone.

    Args:
        model: A built Sequential or Functional model.
        rows: Maps the names of tables, ours or stock, to their new numbers of rows.

    >>> model = keras.Sequential([keras.Input([3]), tso.layers.Embedding(10, 2, name="items")])
    >>> tso.tables.resize(model, {"items": 25}).get_layer("items").input_dim
    25
    """
    if not is_graph(model) or not model.built:
        raise TypeError(
            f"`model` must be a built Sequential or Functional model, got {type(model).__name__}. "
            "A model with a `call` of its own decides the size of its tables itself."
        )
    sizes = _sizes(model, rows)
    pairs: dict[int, tuple[Any, Any]] = {}

    def clone(layer: Any) -> Any:
        if id(layer) not in pairs:
            if is_graph(layer):
                new = clone_graph(layer, clone)
            elif isinstance(layer, EmbeddingCollection | SampledSoftmax):
                new = type(layer).from_config(layer._config_with(clone))
            elif id(layer) in sizes:
                new = type(layer).from_config({**live_config(layer), "input_dim": sizes[id(layer)]})
            else:
                new = clone_layer(layer)
            pairs[id(layer)] = layer, new
        return pairs[id(layer)][1]

    copy = clone(model)
    grown = {key for key, size in sizes.items() if key in pairs and pairs[key][1].input_dim == size}
    if hidden := [it.name for it in layers_in(model) if id(it) in sizes.keys() - grown]:
        raise ValueError(f"The tables {hidden} are inside a layer that decides their size itself.")
    copy_states([pair for pair in pairs.values() if isinstance(pair[0], keras.layers.Layer)])
    if getattr(model, "optimizer", None) is not None:
        compile_like(model, copy)
        _copy_optimizer(model, copy)
    return copy


def _copy_optimizer(model: Model, copy: Model) -> None:
    if stock.is_built(model.optimizer):
        stock.build(copy.optimizer, copy.trainable_variables)
        old, new = (stock.state_of(each.optimizer) for each in (model, copy))
        if [tuple(v.shape)[1:] for v in old] != [tuple(v.shape)[1:] for v in new]:
            names = [path_of(variable) for variable in model.trainable_variables]
            raise ValueError(f"The optimizer was built for other variables than {names}.")
        copy_values(old, new)
