"""Which chip each kernel gets. A program must get the same one from every release."""

import contextlib
import zlib
from collections.abc import Mapping
from typing import Any

from tf_sparse_optim._host.keras import cloning
from tf_sparse_optim._host.keras.tree import walk
from tf_sparse_optim.puma._crossbar.config import seeded, with_device
from tf_sparse_optim.puma._layers.converted import PUBLIC
from tf_sparse_optim.puma._layers.designs import Design
from tf_sparse_optim.puma._layers.kinds import kind_of


def _leading(model: Any) -> list[Any]:
    """A graph's plain Dense and Conv2D layers, which were the first to have seeds."""
    members = cloning.members(model) if cloning.is_graph(model) else []
    return [it for it in members if type(it) in (*PUBLIC, *PUBLIC.values()) and kind_of(it)]


def in_order(model: Any) -> list[Any]:
    """The layers that have a kind, as they are numbered."""
    # By path, as loading may set a layer's attributes in another order.
    rest = sorted(walk(model), key=lambda it: [(isinstance(step, str), step) for step in it[0]])
    return list(dict.fromkeys([*_leading(model), *(it for _, it in rest if kind_of(it))]))


def own_chip(crossbar: Design, index: int) -> Design:
    """Kernels have cells of their own, so one seed must not give them all the same flaws."""
    if crossbar.device is None or crossbar.device.seed is None:
        return seeded(crossbar)
    return with_device(crossbar, seed=zlib.crc32(f"{crossbar.device.seed}/{index}".encode()))


def drawn_first(model: Any, designs: Mapping[Any, Design]) -> dict[Any, Design]:
    """Seeds for the leading layers whose device has none.

    Their draws come between those that Keras's initializers make while a graph is cloned, so it is
    cloned for that alone. One that cannot be has no earlier draws to agree with.
    """
    unseeded = {
        it for it, design in designs.items() if design.device and design.device.seed is None
    }
    unseeded &= set(_leading(model))
    clones: dict[Any, Any] = {}
    drawn = {}

    def clone(layer: Any) -> Any:
        if layer not in clones:
            is_graph = cloning.is_graph(layer)
            clones[layer] = (
                cloning.clone_graph(layer, clone) if is_graph else cloning.clone_layer(layer)
            )
            if layer in unseeded:
                drawn[layer] = seeded(designs[layer])
        return clones[layer]

    if unseeded:
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            clone(model)
    return drawn
