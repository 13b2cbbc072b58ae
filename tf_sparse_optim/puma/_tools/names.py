"""The names by which users know the layers of a model, at any depth."""

import itertools
from typing import Any

from tf_sparse_optim._host.keras.cloning import is_graph, layers_in
from tf_sparse_optim._host.keras.tree import Path, walk
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.puma._layers.base import Site, sites_of
from tf_sparse_optim.puma._layers.converted import PUBLIC, Converted


def full_names(model: Any) -> dict[Any, str]:
    """A layer in another is "attention/query". Graphs add nothing, and nor does an RNN's cell."""
    above: dict[Path, Any] = {}
    names = {}
    for path, layer in walk(model):
        above[path] = layer
        chain = [above[path[:end]] for end in range(1, len(path)) if path[:end] in above]
        holders = [it for it in chain if not is_graph(it)]
        if type(layer) in PUBLIC.values():  # One that the user put there goes by its own name.
            holders = [it for it in holders if isinstance(it, Converted)]
        is_cell = holders and isinstance(holders[-1], keras.layers.RNN) and path[-1] == "cell"
        names[layer] = "/".join(it.name for it in holders + ([] if is_cell else [layer]))
    return names


def report_names(model: Any) -> dict[Any, str]:
    """Of each site, and of each layer. A name that is repeated gets a number."""
    names, taken = full_names(model), set()
    found: dict[Any, str] = {}
    listed = [it for it in layers_in(model) if it in names]
    for layer in sorted(dict.fromkeys([*listed, *names]), key=lambda it: not sites_of(it)):
        stem = names[layer]
        numbered = (f"{stem} ({n})" if n > 1 else stem for n in itertools.count(1))
        taken.add(name := next(it for it in numbered if it not in taken))
        found[layer] = name
    ordered: dict[Any, str] = {}
    for layer in names:
        sites: list[Site] = sites_of(layer)
        ordered[layer] = name = found[layer]
        ordered.update({it: name if len(sites) == 1 else f"{name}/{it.name}" for it in sites})
    return ordered
