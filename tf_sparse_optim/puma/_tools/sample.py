"""A few input vectors of one kernel, on which single conversions and other designs are tried."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim.puma._analog import product as _analog
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._crossbar import codes as _codes
from tf_sparse_optim.puma._crossbar import measured as _measured
from tf_sparse_optim.puma._crossbar import product as _product
from tf_sparse_optim.puma._crossbar import steps as _steps
from tf_sparse_optim.puma._crossbar.chip import Chip
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, ceil_div
from tf_sparse_optim.puma._crossbar.window import Window
from tf_sparse_optim.puma._layers.base import Operands
from tf_sparse_optim.puma._layers.designs import Design

# A sample has about this many vectors times columns times tiles.
_SAMPLE_COLUMNS = 2**15


class Sample:
    """Drawn evenly from every batch. It is a grouped 1 x 1 product, with a vector an example."""

    def __init__(self, operands: Operands, crossbar: Design) -> None:
        self._channels_first = crossbar.row_order == "channels_first"
        self.window = Window(groups=operands.window.groups)
        self.kernel = operands.window.unrolled_kernel(operands.kernel, self._channels_first)
        rows, columns = self.kernel.shape[2:]
        self._width = ceil_div(rows, crossbar.rows) * columns
        self._size = int(np.clip(_SAMPLE_COLUMNS // self._width, 32, 1024))
        self._random = np.random.default_rng(0)
        self._tickets, self._peaks = np.zeros(0), np.zeros(0)
        self.x = np.zeros((0, 1, 1, rows * self.window.groups), operands.x.dtype.name)

    def add(self, operands: Operands) -> None:
        """Gives each vector a random ticket, and keeps those with the lowest so far."""
        x, shape = np.asarray(operands.x), operands.output_shape[:-1]
        tickets = self._random.random(math.prod(shape))
        drawn = np.flatnonzero(tickets < (self._tickets[-1] if len(self.x) == self._size else 1))
        if len(drawn) > self._size:
            drawn = drawn[np.argpartition(tickets[drawn], self._size)[: self._size]]
        if not len(drawn):
            return
        example, *position = np.unravel_index(drawn, shape)
        patches = operands.window.patches(x, example, *position)
        if self._channels_first:
            patches = np.moveaxis(patches, -1, 1)
        else:
            grouped = patches.reshape(len(drawn), -1, self.window.groups, operands.kernel.shape[-2])
            patches = grouped.swapaxes(1, 2)
        whole = x.reshape(len(x), -1)
        peaks = np.maximum(whole.max(1), -whole.min(1))[example]
        tickets = np.concatenate([self._tickets, tickets[drawn]])
        kept = np.argsort(tickets)[: self._size]
        self._tickets, self._peaks = tickets[kept], np.concatenate([self._peaks, peaks])[kept]
        self.x = np.concatenate([self.x, patches.reshape(len(drawn), 1, 1, -1)])[kept]

    def _peaks_for(self, crossbar: Design) -> tf.Tensor | None:
        return tf.constant(self._peaks) if crossbar.range_per == "example" else None

    def squared_error(self, crossbar: Design) -> float:
        """Of a mean vector's outputs, apart from what clipping the inputs loses."""
        limit = crossbar.input_range or np.inf
        x, peaks = (
            tf.constant(np.clip(self.x, -limit, limit), self.x.dtype),
            self._peaks_for(crossbar),
        )
        forward: Any = _analog.forward if isinstance(crossbar, AnalogTile) else _product.forward
        outputs = forward(x, self.kernel, self.window, crossbar, peaks)
        difference = outputs - self.window.float_product(x, self.kernel)
        return float(np.square(difference, dtype=np.float64).sum() / len(self.x))

    def sums(self, tile: AnalogTile, chip: Chip | None = None) -> np.ndarray:
        """The magnitudes that reach an analog tile's ADCs."""
        x, peaks, chip = tf.constant(self.x), self._peaks_for(tile), chip or Chip.of(tile.device)
        return np.abs(_analog.unclipped_sums(x, self.kernel, self.window, tile, peaks, chip))

    def may_clip(self, crossbar: Crossbar) -> bool:
        """Whether any input could take a column above the ADC's top, with these weights."""
        form = Format(dataclasses.replace(crossbar, adc_step=1))
        if crossbar.adc_bits is None or form.lossless(min(crossbar.rows, self.kernel.shape[2])):
            return False
        if form.measured or not form.ideal:
            return True
        limit = _codes.range_of(self.kernel, crossbar.weight_range)
        codes = _codes.encode(self.kernel, limit, crossbar.weight_bits)
        return _steps.largest_sum(codes[0, 0].numpy(), form) > form.adc_top

    def levels(self, crossbar: Crossbar, most_columns: int | None = None) -> Iterator[np.ndarray]:
        """Each conversion's level before clipping, of all vectors or of as many as fit."""
        count = len(self.x) if most_columns is None else max(most_columns // self._width, 2)
        x, peaks = tf.constant(self.x[:count]), self._peaks_for(crossbar)
        x_range, w_range = _product.ranges(
            x, self.kernel, crossbar, peaks if peaks is None else peaks[:count]
        )
        vectors = self.window.vectors(_codes.encode(x, x_range, crossbar.input_bits))
        matrices = self.window.matrices(_codes.encode(self.kernel, w_range, crossbar.weight_bits))
        if (form := Format(crossbar)).measured:
            held = _measured.program(matrices, form, x.dtype)
            return map(np.asarray, _measured.unclipped_levels(vectors, held, form))
        return map(np.asarray, _steps.unclipped_levels(vectors, matrices, form))
