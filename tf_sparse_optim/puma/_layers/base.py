"""What every kind of layer on a chip shares. A kind only says how its inputs and kernel unroll."""

import contextvars
import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras.tree import set_untracked
from tf_sparse_optim._host.keras_api import LayerMixin, Variable, current
from tf_sparse_optim.puma._analog import program as _program
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._crossbar.chip import Chip
from tf_sparse_optim.puma._crossbar.window import Window, shape_of
from tf_sparse_optim.puma._layers import aware, designs
from tf_sparse_optim.puma._layers.designs import Design
from tf_sparse_optim.puma._layers.memory import Memory


@dataclasses.dataclass(frozen=True)
class Placement:
    """The hardware of one kernel, and whether `calibrate` chose its range and step."""

    crossbar: Design
    calibrated: bool = False


class Matrices(NamedTuple):
    """The size of an unrolled kernel."""

    groups: int
    rows: int
    columns: int  # Of each group.


class Site(NamedTuple):
    """One kernel of a layer, which has arrays of its own."""

    layer: "CrossbarLayer"
    name: str

    @property
    def placement(self) -> Placement:
        return self.layer._placements[self.name]

    @property
    def crossbar(self) -> Design:
        return self.placement.crossbar

    @property
    def matrices(self) -> Matrices:
        return self.layer._matrices(self.name)

    def place(self, placement: Placement) -> None:
        placements = {**self.layer._placements, self.name: placement}
        set_untracked(self.layer, "_placements", placements)
        aware.provide(self.layer, self.name, placement.crossbar.training)
        self.memory.follow(placement.crossbar)

    @property
    def memory(self) -> Memory:
        return _memories.setdefault(self.layer, {}).setdefault(self.name, Memory())

    @property
    def in_use(self) -> Placement:
        """With any range that training has learned, as if it had been calibrated. Eager only."""
        if not (learned := aware.learned_range(self.layer, self.name)):
            return self.placement
        return Placement(dataclasses.replace(self.crossbar, input_range=learned), True)

    def replace(self, placement: Placement) -> None:
        """`place`, where the design's range also overrules a learned one."""
        self.place(placement)
        aware.overrule_range(self.layer, self.name, placement.crossbar.input_range)

    def multiply(self, operands: "Operands") -> tf.Tensor:
        x, design, chip = operands.x, self.crossbar, self.memory.chip(self.crossbar)
        learned = None
        if state := aware.state_of(self.layer, self.name):
            x, chip, learned = state.prepare(x, design, chip)
        return designs.multiply(x, operands.kernel, operands.window, design, chip, learned)

    def unrolled(self, kernel: tf.Tensor) -> tf.Tensor:
        """A tensor like the site's variable, as `[groups, rows, columns]`."""
        kernel = self.layer._as_multiplied(self.name, kernel)
        if self.crossbar.row_order == "channels_first" and (taps := kernel.shape.rank - 2):
            kernel = tf.transpose(kernel, [taps, *range(taps), taps + 1])
        return Window(groups=self.matrices.groups).matrices(kernel)


# Outside the layers, so that no copy or file of one gets them.
_memories: "weakref.WeakKeyDictionary[CrossbarLayer, dict[str, Memory]]"
_memories = weakref.WeakKeyDictionary()


def known_sites() -> list[Site]:
    """Of every living layer that has been placed or called."""
    return [site for layer in list(_memories) for site in sites_of(layer)]


@dataclasses.dataclass(frozen=True)
class Operands:
    """Of one product. `filled` is the share of `x` that is not zeros put between its values."""

    x: tf.Tensor
    kernel: tf.Tensor
    window: Window
    filled: Any = 1

    def in_float(self) -> tf.Tensor:
        return self.window.float_product(self.x, self.kernel)

    @property
    def output_shape(self) -> list[Any]:
        return self.window.output_shape(self.x, self.kernel)


# While set, it is called in place of each product.
stand_in: contextvars.ContextVar[Callable[[Site, Operands], tf.Tensor] | None]
stand_in = contextvars.ContextVar("stand_in", default=None)


def refuse(feature: str) -> NoReturn:
    raise ValueError(f"A crossbar layer does not support {feature}: its kernel is what cells hold.")


class CrossbarLayer(LayerMixin):
    """Goes before a stock layer among the bases, and replaces its products.

    `convert` gives built layers such a class, so a kind has no constructor and no state.
    """

    _placements: Mapping[str, Placement] = {}

    def _site_names(self) -> tuple[str, ...]:
        return ("kernel",)

    def _matrices(self, site: str) -> Matrices:
        *rows, columns = getattr(self, site).shape
        return Matrices(1, math.prod(rows), columns)

    def _variable_of(self, site: str) -> Variable:
        return getattr(self, site)

    def _as_multiplied(self, site: str, kernel: tf.Tensor) -> tf.Tensor:
        """A tensor like the site's variable, as `[*taps, channels of a group, filters]`."""
        return kernel

    @property
    def crossbar(self) -> Design:
        """The hardware, with the device's seed filled in. `convert` moves a model to another."""
        return self._placements[self._site_names()[0]].crossbar

    @property
    def crossbars(self) -> dict[str, Design]:
        """The hardware of each kernel, by name. A recurrent cell, for one, has several."""
        return {name: self._placements[name].crossbar for name in self._site_names()}

    def conductances(self, target: bool = False, kernel: str | None = None) -> tf.Tensor:
        """What an `AnalogTile`'s cells hold now, in microsiemens, before the wires.

        The shape is `[2, in, out]` for pairs, positive first, and else `[1, in, out]`. A
        convolution is unrolled. Groups lie side by side, each with any unit column last.

        Args:
            target: True gives what they were asked to hold.
            kernel: One of the names in `crossbars`. None is the first.
        """
        site, tile, weights = self._analog(kernel, "conductances")
        cells = _program.conductances(site.unrolled(weights), Chip.of(tile.device), tile, target)
        return tf.reshape(tf.transpose(cells, [0, 2, 1, 3]), [len(cells), cells.shape[2], -1])

    def effective_kernel(self, kernel: str | None = None) -> tf.Tensor:
        """The weights that an `AnalogTile`'s cells amount to, with wires, compensation and scales.

        It has the shape of the layer's own kernel.

        Args:
            kernel: One of the names in `crossbars`. None is the first.
        """
        site, tile, weights = self._analog(kernel, "effective_kernel")
        held = _program.program(site.unrolled(weights), Chip.of(tile.device), tile)
        matrices = _program.effective_matrices(held, site.matrices.rows, tile)
        return folded(site, matrices, weights)

    def _analog(self, name: str | None, method: str) -> tuple[Site, AnalogTile, tf.Tensor]:
        names = self._site_names()
        site = Site(self, arguments.choice("kernel", name or names[0], names))
        if not isinstance(site.crossbar, AnalogTile):
            raise TypeError(f"`{method}` needs an AnalogTile, and `{self.name}` is on a Crossbar.")
        if not self.built:
            raise ValueError(f"`{self.name}` has no weights yet. Call it once.")
        return site, site.crossbar, self._operand(self._variable_of(site.name))

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        refuse("LoRA")

    @tf.autograph.experimental.do_not_convert
    def _operand(self, value: Any) -> tf.Tensor:
        """An input or a weight. Mixed precision does not shorten the weights first."""
        if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
            raise TypeError(f"`{self.name}` takes dense tensors, got a {type(value).__name__}.")
        dtype = tf.float64 if self.compute_dtype == "float64" else tf.float32
        held = current(value)  # None while Keras 3 builds a model by tracing it.
        return tf.cast(tf.convert_to_tensor(value if held is None else held), dtype)

    @tf.autograph.experimental.do_not_convert
    def _multiply(self, name: str, operands: Operands) -> tf.Tensor:
        if name not in self._placements:
            raise RuntimeError(
                f"`{self.name}` was made by calling the class of a converted layer, and has no "
                "hardware. Make a layer of the original class, and convert it."
            )
        site = Site(self, name)
        designs.check_overflow(site.crossbar, math.prod(operands.kernel.shape[:-1]))
        if (replacement := stand_in.get()) is not None:
            return replacement(site, operands)
        return site.multiply(operands)

    @tf.autograph.experimental.do_not_convert
    def _matmul(self, name: str, inputs: Any, kernel: Any) -> tf.Tensor:
        """The last axis of the inputs, times a matrix."""
        x, matrix = self._operand(inputs), self._operand(kernel)
        leading, (rows, columns) = shape_of(x)[:-1], matrix.shape
        x = tf.reshape(x, [*(leading[:1] or [1]), math.prod(leading[1:]), 1, rows])
        operands = Operands(x, tf.reshape(matrix, [1, 1, rows, columns]), Window())
        return tf.reshape(self._multiply(name, operands), [*leading, columns])

    def _biased(self, outputs: tf.Tensor, bias: Any) -> tf.Tensor:
        """In the layer's own type, which is where every product ends."""
        outputs = outputs if bias is None else outputs + self._operand(bias)
        return tf.cast(outputs, self.compute_dtype)

    def _activated(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs if self.activation is None else self.activation(outputs)


def folded(site: Site, matrices: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The inverse of `site.unrolled`. What that leaves out of `kernel` stays."""
    places = site.unrolled(tf.reshape(tf.range(math.prod(kernel.shape)), kernel.shape))
    flat = tf.reshape(kernel, [-1]), tf.reshape(places, [-1, 1]), tf.reshape(matrices, [-1])
    return tf.reshape(tf.tensor_scatter_nd_update(*flat), kernel.shape)


def sites_of(layer: Any) -> list[Site]:
    """None for a digital layer."""
    names = layer._site_names() if isinstance(layer, CrossbarLayer) else ()
    return [Site(layer, name) for name in names if name in layer._placements]
