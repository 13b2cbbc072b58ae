"""Moves a Keras model onto crossbars."""

import collections
import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from tf_sparse_optim._host.keras.cloning import (
    clone_graph,
    clone_layer,
    copy_states,
    is_graph,
    layers_in,
    live_config,
    members,
)
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.puma._crossbar.config import Crossbar, as_crossbar, with_seed
from tf_sparse_optim.puma._layers.layers import Conv2D, Dense

# By exact type: a subclass may compute anything.
_COUNTERPARTS = {
    keras.layers.Dense: Dense,
    keras.layers.Conv2D: Conv2D,
    Dense: Dense,
    Conv2D: Conv2D,
}


def _counterpart(layer: Any) -> Any:
    if getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None):
        return None
    return _COUNTERPARTS.get(type(layer))


def _own_chip(crossbar: Crossbar, index: int) -> Crossbar:
    """Layers have cells of their own, so one seed must not give them all the same flaws."""
    if crossbar.device is None or crossbar.device.seed is None:
        return crossbar
    return with_seed(crossbar, zlib.crc32(f"{crossbar.device.seed}/{index}".encode()))


def _plan(model: Any, crossbar: Crossbar, named: Mapping[str, Crossbar | None]) -> dict[int, Any]:
    """The crossbar of each layer that gets one, by the layer's id."""
    everyone = members(model)
    names = [member.name for member in everyone]
    if unknown := [name for name in named if name not in names]:
        raise ValueError(f"The model has no layer named {unknown[0]!r}. Its layers are {names}.")
    chosen: dict[int, Crossbar | None] = {}
    # Models come first, so that a layer's own name overrules theirs.
    for member in sorted(everyone, key=lambda member: not is_graph(member)):
        if member.name not in named:
            continue
        covered = members(member) if is_graph(member) else [member]
        if named[member.name] and not any(map(_counterpart, covered)):
            raise ValueError(
                f"`overrides` names {member.name!r}, a {type(member).__name__}. Only plain Dense "
                "and Conv2D layers, and models that hold them, run on a crossbar."
            )
        chosen.update({id(layer): named[member.name] for layer in covered})
    return {
        id(layer): _own_chip(design, index)
        for index, layer in enumerate(filter(_counterpart, everyone))
        if (design := chosen.get(id(layer), crossbar))
    }


def convert(
    model: Any,
    crossbar: Crossbar | None = None,
    *,
    overrides: Mapping[str, Crossbar] | None = None,
    exclude: Iterable[str] = (),
) -> Any:
    """A copy of a model, with its weights, whose Dense and Conv2D layers run on crossbars.

    The original is left alone. Nested models are converted, shared layers stay shared, and layers
    that are on a crossbar already move to the new one. One warning names each layer with weights
    that stays digital. Each layer gets a seed of its own, which follows from the device's.

    Args:
        model: A built Sequential or Functional model.
        crossbar: The hardware; None is `Crossbar()`.
        overrides: Other hardware for some layers or nested models, by name.
        exclude: Names of layers or nested models to copy as they are.

    Returns:
        The new model, not compiled. It is a plain one, without a subclass's `train_step`.

    Example:

    >>> model = keras.Sequential([keras.Input([8]), keras.layers.Dense(4, name="hidden")])
    >>> chip = tso.puma.convert(model, tso.puma.Crossbar(adc_bits=6))
    >>> chip.get_layer("hidden").crossbar.adc_bits
    6
    """
    if not is_graph(model):
        raise TypeError(
            f"`model` must be a Sequential or Functional model, got {type(model).__name__}. In a "
            "model with a `call` of its own, use tso.puma.Dense and tso.puma.Conv2D directly."
        )
    if not model.built:
        raise ValueError("`model` has no weights yet. Give it a keras.Input, or call it once.")
    named: dict[str, Crossbar | None] = {
        name: as_crossbar(design, f"overrides[{name!r}]")
        for name, design in (overrides or {}).items()
    }
    for name in [exclude] if isinstance(exclude, str) else exclude:
        if named.setdefault(name, None) is not None:
            raise ValueError(f"{name!r} is in both `overrides` and `exclude`.")
    plan = _plan(model, as_crossbar(crossbar), named)
    clones: dict[int, Any] = {}

    def clone(layer: Any) -> Any:
        if id(layer) in clones:
            return clones[id(layer)]
        if is_graph(layer):
            new = clone_graph(layer, clone)
        elif id(layer) in plan:
            new = _counterpart(layer)(**{**live_config(layer), "crossbar": plan[id(layer)]})
        else:
            new = clone_layer(layer)
        clones[id(layer)] = new
        return new

    converted = clone(model)
    layers = [layer for layer in [model, *members(model)] if id(layer) in clones]
    pairs = [(layer, clones[id(layer)]) for layer in layers]
    copy_states(pairs)
    leaves = [pair for pair in pairs if not is_graph(pair[0])]
    _warn_of_digital([new for _, new in leaves])
    _warn_of_untied([old for old, _ in leaves])
    return converted


def _warn_of_digital(layers: list[Any]) -> None:
    def label(layer: Any) -> str:
        is_mixed = any(type(inner) in (Dense, Conv2D) for inner in layers_in(layer))
        but = ", but for the crossbar layers in it, which keep their design" * is_mixed
        return f"{layer.name} ({type(layer).__name__}{but})"

    if digital := [label(it) for it in layers if it.weights and type(it) not in (Dense, Conv2D)]:
        warnings.warn(f"These layers stay digital: {', '.join(digital)}.", stacklevel=3)


def _warn_of_untied(layers: list[Any]) -> None:
    holders = collections.Counter(id(weight) for layer in layers for weight in layer.weights)
    if tied := [it.name for it in layers if any(holders[id(w)] > 1 for w in it.weights)]:
        warnings.warn(
            f"The layers {tied} share weights from inside a layer. In the converted model each has "
            "a copy of its own, and training moves the copies apart.",
            stacklevel=3,
        )
