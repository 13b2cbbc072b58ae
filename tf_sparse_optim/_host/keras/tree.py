"""The layers in a layer, each with a path that is the same after saving and loading."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras.cloning import has_graph
from tf_sparse_optim._host.keras_api import KERAS_3, keras

# Names of attributes, keys and indices. A layer's own name will not do, as most are generated.
Path = tuple[str | int, ...]

# Private: where Keras and TensorFlow list a layer's parts a second time.
_BOOKKEEPING = ("_layers", "_functional", "_compiled_trainable_state", "_layer_call_argspecs")


def set_untracked(layer: Any, name: str, value: Any) -> None:
    """Keras would wrap a container, and refuses new state in a built layer."""
    if name == "__class__":  # A class may hide it behind a property.
        vars(object)[name].__set__(layer, value)
    else:
        object.__setattr__(layer, name, value)


def show_to_checkpoints(layer: Any, parts: Mapping[str, Any]) -> None:
    """Private: `tf.train.Checkpoint` does not look into the lists of Keras 3."""
    for name, part in parts.items() if KERAS_3 else ():
        layer._track_trackable(part, name)


class Attachment(keras.layers.Layer):
    """Further weights of a layer, whose own saving knows only those that it was born with."""


def attach(layer: Any, name: str, part: Attachment | None) -> None:
    """Puts it in place of any that a layer has under this name, even if the layer is built."""
    if (old := vars(layer).get(name)) is not None:
        if KERAS_3:  # Private, here and below: Keras 3 offers no way to change a built layer.
            layer._layers[:] = [it for it in layer._layers if it is not old]
            layer._tracker.stored_ids["layers"].discard(id(old))
        delattr(layer, name)
    if part is None:
        return
    if was_locked := KERAS_3 and layer._tracker.locked:
        layer._tracker.unlock()
    setattr(layer, name, part)
    if was_locked:
        layer._tracker.lock()


def _is_part(value: Any) -> bool:
    others = keras.metrics.Metric | keras.layers.InputLayer | Attachment
    return isinstance(value, keras.layers.Layer) and not isinstance(value, others)


def _is_data(items: list[Any] | tuple[Any, ...]) -> bool:
    """Such as a vocabulary, which may be long."""
    return isinstance(items[0], str | float) or all(isinstance(items[i], int) for i in (0, -1))


def within(
    value: Any, path: Path = (), is_wanted: Callable[[Any], bool] = _is_part, short: int = 0
) -> Iterator[tuple[Path, Any]]:
    """The layers, or whatever is wanted, in a nest. Data is passed over unless it is so `short`."""
    if is_wanted(value):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            for inner, part in within(item, (), is_wanted, short):
                yield (*path, str(key), *inner), part  # Only now: printing a key may read a table.
    elif isinstance(value, list | tuple) and (len(value) <= short or not _is_data(value)):
        for index, item in enumerate(value):
            yield from within(item, (*path, index), is_wanted, short)


def attributes_of(holder: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(holder).items()
        if name not in _BOOKKEEPING and not name.startswith("_self_")
    }


def children(layer: Any) -> list[tuple[Path, Any]]:
    """The layers that a layer holds itself, each once."""
    found = [*within([*filter(_is_part, layer.layers)], ("layers",))] if has_graph(layer) else []
    found += within(attributes_of(layer))
    # Private: those that Keras tracks under no attribute, or inside a `tf.Module`.
    tracked = layer._flatten_layers(include_self=False, recursive=False)
    found += within([*filter(_is_part, tracked)], ("tracked",))
    first: dict[int, tuple[Path, Any]] = {}
    for path, child in found:
        first.setdefault(id(child), (path, child))
    return list(first.values())


def walk(root: Any) -> Iterator[tuple[Path, Any]]:
    """The layer and all that it holds, each once, a layer before its parts."""
    waiting: list[tuple[Path, Any]] = [((), root)]
    seen = set()
    while waiting:
        path, layer = waiting.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            waiting += [(path + step, child) for step, child in reversed(children(layer))]


def forget_traces(root: Any) -> None:
    """Makes Keras, and the layers' own `tf.function`s, trace the changed layers anew."""
    for _, layer in walk(root):
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None
        for name, value in list(vars(layer).items()):
            if isinstance(value, tf.types.experimental.GenericFunction):
                set_untracked(layer, name, value._clone(value.python_function))  # Private.
        for cls in type(layer).__mro__:
            for value in vars(cls).values():
                if isinstance(value, tf.types.experimental.GenericFunction):
                    value._descriptor_cache.pop(layer, None)  # Private: a method's traces.
