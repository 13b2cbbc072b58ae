"""Makes what Keras 2 saves load, and train on as it would have.

Its `.keras` files skip every `OptimizerV2`, its SavedModels load none, and no `.keras` or `.h5`
loads bfloat16 or another number of shards. No object of ours is asked on the way, so private
functions of Keras's are wrapped. A model with nothing of the kind is saved and loaded as before.
"""

import functools
import importlib
import posixpath
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.checkpoint import SavedObject, read_objects
from tf_sparse_optim._host.distribute.sharding import is_sharded, parts
from tf_sparse_optim._host.distribute.variables import key_of, whole
from tf_sparse_optim._host.keras import stock
from tf_sparse_optim._host.keras.variables_of import own_state_of, weights_of
from tf_sparse_optim._host.keras_api import PACKAGE, Model, Optimizer, Variable, keras
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._host.state import State

_GROUP = "tf_sparse_optim_state"  # Its name and its keys are a file format.


def mend_files() -> None:
    for module, name, wrapper in (
        ("saving_lib", "save_model", _save_model),
        ("saving_lib", "_save_state", _save_state),
        ("saving_lib", "_load_state", _load_state),
        ("legacy.hdf5_format", "save_model_to_hdf5", _save_model),
        ("legacy.hdf5_format", "preprocess_weights_for_loading", _preprocess),
        ("legacy.saved_model.load", "load", _load_saved_model),
    ):
        holder = importlib.import_module(f"{PACKAGE.__name__}.src.saving.{module}")
        setattr(holder, name, functools.partial(wrapper, getattr(holder, name)))


# Weights.


def _save_model(usual: Callable[..., Any], model: Model, *args: Any, **kwargs: Any) -> Any:
    for layer, weight in weights_of(model) if model.built else ():
        if len(parts(weight)) > 1 and not weight.dtype.is_floating:
            raise ValueError(
                f"The keys of '{layer.name}' are sharded, and a .keras or .h5 file would not load "
                "elsewhere. Use tso.tables.Checkpoints, tf.train.Checkpoint or a SavedModel."
            )
    return usual(model, *args, **kwargs)


def _typed(value: Any) -> Any:
    """HDF5 has no bfloat16, and holds it as two opaque bytes."""
    is_opaque = value.dtype.kind == "V" and value.dtype.itemsize == 2
    return np.asarray(value).view(tf.bfloat16.as_numpy_dtype) if is_opaque else value


def _fitted(saved: Iterable[Any], weights: Sequence[Variable]) -> list[Any]:
    """The saved shards, joined or split like these weights. As they are, if they do not add up."""
    values = list(map(_typed, saved))
    if len(values) == len(weights) or not all(map(tf.is_tensor, weights)):
        return values
    left, fitted = list(values), list[Any]()
    for table in {key_of(whole(weight)): whole(weight) for weight in weights}.values():
        shape, taken = tuple(table.shape), left[:1]
        while shape and 0 < len(taken) < len(left) and sum(_rows(it) for it in taken) < shape[0]:
            taken.append(left[len(taken)])
        fits = all(it.shape[1:] == shape[1:] and len(it.shape) == len(shape) for it in taken)
        if not (taken and fits) or (shape and sum(map(_rows, taken)) != shape[0]):
            return values
        del left[: len(taken)]
        joined = np.concatenate(taken) if len(taken) > 1 else taken[0]
        is_split = is_sharded(table) and not any(table is weight for weight in weights)
        ends = np.cumsum([_rows(part) for part in parts(table)])[:-1]
        fitted += np.split(np.asarray(joined), ends) if is_split else [joined]
    return values if left else fitted


def _rows(array: Any) -> int:
    return int(array.shape[0]) if len(array.shape) else 1


def _preprocess(usual: Callable[..., Any], layer: Any, weights: Any, *args: Any, **kw: Any) -> Any:
    own = layer.trainable_weights + layer.non_trainable_weights
    return usual(layer, _fitted(weights, own), *args, **kw)


class _FittingStore:
    """The weights of a `.keras` file, with those at one path fitted to their layer."""

    def __init__(self, store: Any, path: str, layer: Any) -> None:
        self.store: Any = store.store if isinstance(store, _FittingStore) else store
        self._path, self._layer = path, layer

    def get(self, path: str) -> Any:
        held = self.store.get(path)
        names = [str(index) for index in range(len(held.keys()))]
        if path != self._path or {*names} != {*held.keys()}:
            return held
        weights = self._layer._trainable_weights + self._layer._non_trainable_weights
        return {str(i): it for i, it in enumerate(_fitted((held[n] for n in names), weights))}


# The optimizer.


def _ours_in(model: Any) -> list[Optimizer]:
    layers = stock.layers_of(model.optimizer) if isinstance(model, keras.Model) else ()
    return [layer for layer in layers if isinstance(getattr(layer, "_state", None), State)]


def _shards_of(model: Model) -> list[Variable]:
    return [part for _, weight in weights_of(model) for part in parts(weight)]


def _state_of(model: Model) -> dict[str, Variable]:
    """By names that depend neither on Keras's, nor on the order in which slots were created."""
    found, shards = dict[str, Variable](), _shards_of(model)
    for depth, layer in enumerate(stock.layers_of(model.optimizer)):
        if isinstance(layer, keras.mixed_precision.LossScaleOptimizer):
            found.update((f"{depth}.{i}", it) for i, it in enumerate(own_state_of(layer)))
            continue
        children = layer._trackable_children().items()
        found.update((f"{depth}.{n}", it) for n, it in children if isinstance(it, tf.Variable))
        for index, shard in enumerate(shards):
            slots = layer._slots.get(key_of(shard), {})
            found.update((f"{depth}.{index}.{name}", slot) for name, slot in slots.items())
    return found


def _save_state(
    usual: Callable[..., Any],
    trackable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    visited_trackables: set[int],
) -> None:
    ours = [] if id(trackable) in visited_trackables else _ours_in(trackable)
    usual(trackable, weights_store, assets_store, inner_path, visited_trackables)
    if ours and weights_store and not ours[0]._lacks_its_state():
        store, known = (
            weights_store.make(posixpath.join(inner_path, _GROUP)),
            ours[0]._state.variables,
        )
        store["trained"] = np.flatnonzero([key_of(it) in known for it in _shards_of(trackable)])
        for name, variable in _state_of(trackable).items() if known else ():
            store[name] = keras.backend.get_value(variable)


def _load_state(
    usual: Callable[..., Any],
    trackable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    **options: Any,
) -> None:
    is_new = id(trackable) not in (options.get("visited_trackables") or ())
    if weights_store and isinstance(trackable, keras.layers.Layer):
        weights_store = _FittingStore(weights_store, inner_path, trackable)
    usual(trackable, weights_store, assets_store, inner_path, **options)
    if is_new and weights_store and (ours := _ours_in(trackable)):
        saved = weights_store.get(posixpath.join(inner_path, _GROUP))
        if stack.called_from(f"{PACKAGE.__name__}.src.saving.saving_lib", "load_model"):
            ours[0]._state.is_lost = not _resume(trackable, saved, may_build=True)
        elif ours[0]._state.variables and not _resume(trackable, saved, may_build=False):
            warnings.warn(
                "Skipping variable loading for the optimizer, whose state is not in the file.",
                stacklevel=2,
            )


def _resume(model: Model, saved: Any, may_build: bool) -> bool:
    """Whether the optimizer now has the saved state. If not, nothing was set."""
    if not (names := {*saved.keys()}):
        return False
    trained, shards = np.asarray(saved["trained"]), _shards_of(model)
    if not len(trained) or trained[-1] >= len(shards):
        return may_build and not len(trained)
    if may_build:
        stock.build(_ours_in(model)[0], [shards[index] for index in trained])
    state = _state_of(model)
    if {*state, "trained"} != names or any(state[n].shape != saved[n].shape for n in state):
        return False
    for name, variable in state.items():
        keras.backend.batch_set_value([(variable, np.asarray(_typed(saved[name])))])
    return True


def _load_saved_model(usual: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    model = usual(path, *args, **kwargs)
    if ours := _ours_in(model):
        saved = read_objects(f"{path}/variables/variables")[0].children.get("optimizer")
        ours[0]._state.is_lost = _has_stepped(saved)
    return model


def _has_stepped(saved: SavedObject | None) -> bool:
    """Or has accumulated gradients for its first step."""
    return any(
        it.read() if name in ("iter", "calls") else "optimizer" in name and _has_stepped(it)
        for name, it in (saved.children.items() if saved else ())
    )
