"""Loads checkpoints that were written with TensorFlow Addons' `LazyAdam`."""

import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.checkpoint import SavedObject, read_objects
from tf_sparse_optim._host.keras.cloning import finalize_states
from tf_sparse_optim._host.keras.stock import innermost
from tf_sparse_optim._host.keras_api import keras, path_of, raw
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim.optimizers._rules.adam import SparseAdam

_SLOTS = {"m": "momentum", "v": "velocity", "vhat": "velocity_hat"}
_LAYER = re.compile(r"layer_with_weights-(\d+)")


def load_addons_checkpoint(path: str | os.PathLike[str], model: Any, optimizer: Any = None) -> None:
    """Loads weights, Adam's slots and the step count from a checkpoint of Addons' `LazyAdam`.

    Addons need not be installed, and the running Keras may be Keras 3. The checkpoint may come from
    `model.save_weights` in TensorFlow's format, or from a `tf.train.Checkpoint` of the model and
    the optimizer. Layers are matched by their order, or in a subclassed model by attribute, and
    weights by name. Everything is checked before anything is written. A learning rate that is a
    number is loaded too; betas that differ from the saved ones bring a warning.

    Args:
        path: The checkpoint's prefix, or a folder whose latest checkpoint is meant.
        model: A built model of the same architecture.
        optimizer: A `LazyAdam` or a `SparseAdam`. By default, the model's own.
    """
    refuse_sessions("`load_addons_checkpoint`", "Use `tf.train.Checkpoint`")
    optimizer = optimizer or getattr(model, "optimizer", None)
    adam = innermost(optimizer)[0]
    if not isinstance(adam, SparseAdam):
        raise TypeError(
            "Compile the model with, or pass as `optimizer`, a tso.optimizers.LazyAdam or "
            f"SparseAdam, got {optimizer!r}."
        )
    if not model.weights:
        raise ValueError("`model` has no weights yet. Build it, or call it once.")
    objects = read_objects(os.fspath(path))
    saved = [o for o in objects if o.slots and {"iter", "beta_1"} <= o.children.keys()]
    if len(saved) != 1:
        raise ValueError(
            f"{path} must hold the state of one LazyAdam outside any wrapper, and holds "
            f"{len(saved)}."
        )
    state, sources = saved[0], _find_model(objects, model)

    optimizer.build(model.trainable_variables)
    writes = list(sources)
    for variable, source in sources:
        for old, new in _SLOTS.items():
            if (slot := adam._state.find(new, variable)) is not None and source in state.slots:
                if old not in state.slots[source]:
                    raise ValueError(f"{path} has no slot '{old}'. Was it trained with `amsgrad`?")
                writes.append((slot, state.slots[source][old]))
    for target, source in writes:
        if source.shape != tuple(target.shape):
            raise ValueError(
                f"'{path_of(target)}' has shape {tuple(target.shape)}, but {source.key} in the "
                f"checkpoint has {source.shape}."
            )
    for name in ("beta_1", "beta_2", "decay"):
        value, own = state.children[name].read(), getattr(adam, name, 0.0)
        if not np.isclose(value, own):
            warnings.warn(f"The checkpoint's `{name}` is {value:g}; keeping {own}.", stacklevel=2)

    adam.reset_slots()
    for target, source in writes:
        raw(target).assign(tf.cast(source.read(), raw(target).dtype))
    finalize_states(model)
    adam._counter.assign(state.children["iter"].read())
    rate = state.children.get("learning_rate")
    if rate is not None and rate.key and isinstance(adam._rate_config(), float):
        adam.learning_rate = float(rate.read())


def _find_model(objects: list[SavedObject], model: Any) -> list[tuple[Any, SavedObject]]:
    """(variable, its saved twin) for every weight, from the outermost object that has them all."""
    best: dict[int, tuple[Any, SavedObject]] = {}
    wanted = {id(raw(variable)): variable for variable in model.weights}
    for candidate in objects:
        found = {id(raw(variable)): (variable, twin) for variable, twin in _match(model, candidate)}
        if found.keys() >= wanted.keys():
            if _count_layers(candidate) not in (0, len(_weighted_layers(model))):
                raise ValueError(
                    f"The checkpoint's model has {_count_layers(candidate)} layers with weights, "
                    f"and this one has {len(_weighted_layers(model))}."
                )
            return list(found.values())
        best = max(best, found, key=len)
    missing = [path_of(variable) for key, variable in wanted.items() if key not in best]
    raise ValueError(f"The checkpoint has nothing for {missing}. Is it of the same architecture?")


def _weighted_layers(model: Any) -> list[Any]:
    return [layer for layer in getattr(model, "layers", ()) if layer.weights]


def _count_layers(saved: SavedObject) -> int:
    return sum(bool(_LAYER.fullmatch(name)) for name in saved.children)


def _match(live: Any, saved: SavedObject, depth: int = 0) -> Iterator[tuple[Any, SavedObject]]:
    if isinstance(raw(live), tf.Variable):
        if saved.key:
            yield live, saved
        return
    if not isinstance(live, keras.layers.Layer | list | tuple | dict) or depth > 32:
        return
    for name, child in saved.children.items():
        yield from _match(_child(live, name), child, depth + 1)


def _child(live: Any, name: str) -> Any:
    if isinstance(live, dict):
        return live.get(name)
    layer = _LAYER.fullmatch(name)
    if layer or name.isdigit():
        items = _weighted_layers(live) if layer else live
        index = int(layer.group(1) if layer else name)
        return items[index] if isinstance(items, list | tuple) and index < len(items) else None
    # Keras 2 keeps some sublayers under a private name, and Keras 3 under the public one.
    found = getattr(live, name, None)
    return getattr(live, name.lstrip("_"), None) if found is None else found
