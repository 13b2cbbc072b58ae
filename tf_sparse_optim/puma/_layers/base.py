"""What every kind of layer on a chip shares. A kind only says how its inputs and kernel unroll."""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from tf_sparse_optim._host.keras.tree import set_untracked
from tf_sparse_optim._host.keras_api import current, keras
from tf_sparse_optim.puma._crossbar import product as _product
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format
from tf_sparse_optim.puma._crossbar.window import Window, shape_of


@dataclasses.dataclass(frozen=True)
class Placement:
    """The hardware of one kernel, and whether `calibrate` chose its range and step."""

    crossbar: Crossbar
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
    def crossbar(self) -> Crossbar:
        return self.placement.crossbar

    @property
    def matrices(self) -> Matrices:
        return self.layer._matrices(self.name)

    def place(self, placement: Placement) -> None:
        placements = {**self.layer._placements, self.name: placement}
        set_untracked(self.layer, "_placements", placements)


@dataclasses.dataclass(frozen=True)
class Operands:
    """Of one product. `filled` is the share of `x` that is not zeros put between its values."""

    x: tf.Tensor
    kernel: tf.Tensor
    window: Window
    filled: Any = 1

    def on(self, crossbar: Crossbar) -> tf.Tensor:
        return _product.multiply(self.x, self.kernel, self.window, crossbar)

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


class CrossbarLayer(keras.layers.Layer):
    """Goes before a stock layer among the bases, and replaces its products.

    `convert` gives built layers such a class, so a kind has no constructor and no state.
    """

    _placements: Mapping[str, Placement] = {}

    def _site_names(self) -> tuple[str, ...]:
        return ("kernel",)

    def _matrices(self, site: str) -> Matrices:
        *rows, columns = getattr(self, site).shape
        return Matrices(1, math.prod(rows), columns)

    @property
    def crossbar(self) -> Crossbar:
        """The hardware, with the device's seed filled in. `convert` moves a model to another."""
        return self._placements[self._site_names()[0]].crossbar

    @property
    def crossbars(self) -> dict[str, Crossbar]:
        """The hardware of each kernel, by name. A recurrent cell, for one, has several."""
        return {name: self._placements[name].crossbar for name in self._site_names()}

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
        Format(site.crossbar).check_overflow(math.prod(operands.kernel.shape[:-1]))
        if (replacement := stand_in.get()) is not None:
            return replacement(site, operands)
        return operands.on(site.crossbar)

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


def sites_of(layer: Any) -> list[Site]:
    """None for a digital layer."""
    names = layer._site_names() if isinstance(layer, CrossbarLayer) else ()
    return [Site(layer, name) for name in names if name in layer._placements]
