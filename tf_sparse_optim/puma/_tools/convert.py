"""Moves a Keras model onto crossbars."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras import cloning
from tf_sparse_optim._host.keras.copying import CannotCopy, deep_copy
from tf_sparse_optim._host.keras.tree import children, forget_traces, walk
from tf_sparse_optim._host.keras_api import keras, require_working_keras
from tf_sparse_optim.layers._table_layer import TableLayer
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._analog.program import limits
from tf_sparse_optim.puma._layers.base import Placement, Site, sites_of
from tf_sparse_optim.puma._layers.converted import hold, put_on_chip, stand_in_for
from tf_sparse_optim.puma._layers.designs import Design, as_design, check_overflow
from tf_sparse_optim.puma._layers.kinds import kind_of
from tf_sparse_optim.puma._tools import seeds
from tf_sparse_optim.puma._tools.names import full_names

# What may change without changing the column sums, or the ADC that a step was fitted to.
_NO_PART_IN_A_STEP = (
    *("cols", "device", "adc_step", "range_per", "compensation", "training", "output_bound"),
    *("wires", "ir_drop", "output_noise", "weight_noise"),
)


def _designs(model: Any, named: Mapping[str, Design | None]) -> dict[Any, Design | None]:
    """Of the layers that are singled out."""
    names = {it: name for it, name in full_names(model).items() if it is not model}
    known = {*names.values(), *(it.name for it in names)}
    if unknown := [name for name in named if name not in known]:
        listed = list(dict.fromkeys(names.values()))
        raise ValueError(f"The model has no layer named {unknown[0]!r}. Its layers are {listed}.")
    chosen: dict[Any, Design | None] = {}
    # Those that hold others come first, so that a layer's own name overrules theirs.
    for layer in sorted(names, key=lambda it: not children(it)):
        for name in (name for name in (layer.name, names[layer]) if name in named):
            covered = [it for _, it in walk(layer)]
            if named[name] and not any(map(kind_of, covered)):
                raise ValueError(
                    f"`overrides` names {name!r}, a {type(layer).__name__}, which has no product "
                    "that can run on a crossbar."
                )
            chosen.update(dict.fromkeys(covered, named[name]))
    return chosen


def _fitted_field(design: Design) -> str | None:
    """What `calibrate` sets besides the range."""
    if not isinstance(design, AnalogTile):
        return "adc_step"
    return None if design.mapping == "differential" else "output_bound"


def _carried_over(old: Placement | None, design: Design) -> tuple[Placement, str | None]:
    """The design with what still applies of a calibration, and the name of what does not."""
    if old is None or not old.calibrated:
        return Placement(design), None
    was, field = old.crossbar, _fitted_field(design)
    if design.input_range is None:
        if design.range_per != was.range_per:
            return Placement(design), "`input_range`" + (f" and `{field}`" if field else "")
        design = dataclasses.replace(design, input_range=was.input_range)
    is_same_range = design.input_range == was.input_range
    if field is None or getattr(design, field) != getattr(type(design), field):
        return Placement(design, is_same_range), None
    others: dict[str, Any] = {
        name: getattr(was, name, None) for name in _NO_PART_IN_A_STEP if hasattr(design, name)
    }
    is_alike = type(design) is type(was) and dataclasses.replace(design, **others) == was
    if not is_alike or _offset(design) != _offset(was) or getattr(was, field) is None:
        return Placement(design, is_same_range), f"`{field}`"
    return Placement(dataclasses.replace(design, **{field: getattr(was, field)}), True), None


def _offset(design: Design) -> float:
    """What the lowest conductance adds to an analog tile's sums."""
    g_min, span = limits(design) if isinstance(design, AnalogTile) else (0, 1)
    return g_min / span


def chips_of(
    model: Any, crossbar: Design, named: Mapping[str, Design | None], in_place: bool
) -> dict[Site, Design]:
    """The design of each kernel that is not excluded, with a seed of its own."""
    chosen, layers = _designs(model, named), seeds.in_order(model)
    designs = {it: design for it in layers if (design := chosen.get(it, crossbar))}
    drawn = {} if in_place else seeds.drawn_first(model, designs)
    sites = (Site(layer, site.name) for layer in layers for site in stand_in_for(layer))
    return {
        site: drawn.get(site.layer) or seeds.own_chip(designs[site.layer], index)
        for index, site in enumerate(sites)
        if site.layer in designs
    }


def _plan(
    model: Any, crossbar: Design, named: Mapping[str, Design | None], in_place: bool
) -> dict[Site, Placement]:
    """It changes nothing, so that an error leaves a model as it was."""
    names, plan = full_names(model), {}
    lost: dict[str, None] = {}
    for site, design in chips_of(model, crossbar, named, in_place).items():
        twin = next(it for it in stand_in_for(site.layer) if it.name == site.name)
        old = twin.in_use if twin.name in twin.layer._placements else None
        plan[site], dropped = _carried_over(old, design)
        if site.layer.built:
            check_overflow(plan[site].crossbar, twin.matrices.rows)
        if dropped:
            lost[f"{dropped} of {names[site.layer]}"] = None
    if lost:
        warnings.warn(
            f"The calibration does not apply to the new design, and was dropped: "
            f"{', '.join(lost)}. Call tso.puma.calibrate again.",
            stacklevel=3,
        )
    return plan


def _copy(model: Any) -> Any:
    try:
        copy = deep_copy(model)
    except CannotCopy as cause:
        if not cloning.is_graph(model):
            raise ValueError(
                f"`model` cannot be copied, as {cause}. Pass `in_place=True`."
            ) from None
        copy = cloning.clone_by_config(model)
        if len(set(map(id, copy.weights))) > len(set(map(id, model.weights))):
            warnings.warn(
                f"`model` was rebuilt from its config, as {cause}. Layers that shared weights now "
                "have copies, which training moves apart. `in_place=True` keeps them shared.",
                stacklevel=3,
            )
        return copy
    for _, layer in walk(copy):
        if isinstance(layer, TableLayer):
            layer._expect_lookups()
    return _loadable(copy, {})


def _loadable(layer: Any, done: dict[Any, Any]) -> Any:
    """With plain graphs in place of subclasses of them that Keras could not load."""
    if layer not in done:
        done[layer] = layer
        graphs = [layer, *cloning.members(layer)] if cloning.is_graph(layer) else []
        if not all(cloning.is_known(it) for it in graphs if cloning.is_graph(it)):
            with contextlib.suppress(TypeError):  # Keras 3.3 calls the subclass's own constructor.
                done[layer] = cloning.clone_graph(layer, lambda it: _loadable(it, done))
    return done[layer]


def convert(
    model: Any,
    crossbar: Design | None = None,
    *,
    overrides: Mapping[str, Design] | None = None,
    exclude: Iterable[str] = (),
    in_place: bool = False,
) -> Any:
    """A copy of a model, with its weights, whose products with a weight run on crossbars.

    It reaches, at any depth: `Dense`, `EinsumDense` and so attention, every convolution, the cells
    of `SimpleRNN`, `LSTM`, `GRU` and `ConvLSTM`, the head of a `ReversibleEmbedding`, and
    subclasses that use these layers' own products. Shared layers and tied weights stay shared. One
    warning names each layer with weights that stays digital. Each kernel gets a seed of its own,
    which follows from the device's.

    Layers that are on a crossbar already move to the new one. They keep their calibration where it
    still applies, and a warning says where it does not. A learned input range counts as one.

    Args:
        model: Any built model: Sequential, Functional or subclassed.
        crossbar: A `Crossbar` or an `AnalogTile`; None is `Crossbar()`.
        overrides: Other hardware for some layers and all in them, by name. A layer inside another
            also goes by both names, as in `"attention/query"`.
        exclude: Names of layers to leave as they are, with all in them.
        in_place: Change `model` itself, for one that cannot be copied or is too big to.

    Returns:
        The copy, not compiled; or with `in_place`, the model. A subclass of a Sequential or
        Functional model that has no `call` of its own, and is not registered with Keras, comes back
        as from `keras.models.clone_model`: most often plain, without its `train_step`.

    Example:

    >>> model = keras.Sequential([keras.Input([8]), keras.layers.Dense(4, name="hidden")])
    >>> chip = tso.puma.convert(model, tso.puma.Crossbar(adc_bits=6))
    >>> chip.get_layer("hidden").crossbar.adc_bits
    6
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model, got {type(model).__name__}.")
    require_working_keras(model)
    if not model.built:
        raise ValueError("`model` has no weights yet. Give it a keras.Input, or call it once.")
    crossbar = as_design(crossbar)
    named: dict[str, Design | None] = {
        name: as_design(design, f"overrides[{name!r}]")
        for name, design in (overrides or {}).items()
    }
    for name in [exclude] if isinstance(exclude, str) else exclude:
        if named.setdefault(name, None) is not None:
            raise ValueError(f"{name!r} is in both `overrides` and `exclude`.")
    chip = model if arguments.flag("in_place", in_place) else _copy(model)
    for site, placement in _plan(chip, crossbar, named, in_place).items():
        put_on_chip(site.layer)
        site.replace(placement)
    for _, layer in list(walk(chip)):
        if any(sites_of(inner) for path, inner in walk(layer) if path):
            hold(layer)
    forget_traces(chip)
    _warn_of_digital(chip)
    return chip


def _owns_weights(layer: Any) -> bool:
    def ids(it: Any) -> set[int]:
        return set(map(id, it.weights)) if it.built or not isinstance(it, keras.Model) else set()

    return bool(ids(layer).difference(*(ids(child) for _, child in children(layer))))


def _warn_of_digital(chip: Any) -> None:
    digital = []
    for layer, name in full_names(chip).items():
        if not sites_of(layer) and _owns_weights(layer):
            digital.append(f"{name} ({type(layer).__name__})")
        elif not sites_of(layer) and cloning.may_create_layers(layer) and not children(layer):
            digital.append(f"{name} ({type(layer).__name__}, which has never been called)")
    if digital:
        warnings.warn(f"These layers stay digital: {', '.join(digital)}.", stacklevel=3)
