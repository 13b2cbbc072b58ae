"""What a kernel's cells keep from one call to the next. None of it is saved.

The programmed chip lies in a variable beside the kernel that it came from, and every call compares
the two kernels. So it is never stale, whoever changes the weights and however. The seed and the
time are read from a variable too, so that a traced function follows them.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.export import exporting
from tf_sparse_optim._host.scratch import keep_with_trace, scratch_variable
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim.puma._crossbar.chip import Backward, Chip, Program
from tf_sparse_optim.puma._crossbar.config import Crossbar, ceil_div, with_device
from tf_sparse_optim.puma._crossbar.devices import MEASURED
from tf_sparse_optim.puma._layers.designs import Design

# The optimizers that need each vector's input and error. Without one, none is kept.
pulsing: "weakref.WeakSet[Any]" = weakref.WeakSet()

_ALIGNMENT = 16  # A slice that starts at a multiple of this is not copied.


def is_programmed(design: Design) -> bool:
    """Whether programming is a step of its own. A `Device`'s flaws are made within the product."""
    return not isinstance(design, Crossbar) or isinstance(design.device, MEASURED)


class _Kept:
    """The clock's version, a kernel, and what they were programmed to, in one vector."""

    def __init__(self, kernel: tf.TensorSpec, program: Program) -> None:
        self.shapes: list[tf.TensorShape] = []

        def packed(kernel: tf.Tensor, clock: tf.Tensor) -> tf.Tensor:
            chip = Chip(tf.cast(clock[0], tf.int64), clock[1], tf.cast(clock[2], tf.int64))
            parts = [tf.cast(clock[3], kernel.dtype), kernel, *program(kernel, chip)]
            self.shapes = [part.shape for part in parts]
            flat = [tf.reshape(part, [-1]) for part in parts]
            return tf.concat([tf.pad(it, [[0, -it.shape[0] % _ALIGNMENT]]) for it in flat], 0)

        with tf.init_scope():
            traced = tf.function(packed, autograph=False)
            self.program = traced.get_concrete_function(kernel, tf.TensorSpec([4], tf.float64))
        size = self.program.output_shapes[0]
        self.variable = scratch_variable(np.full(size, np.nan, kernel.dtype.name))

    def _part(self, held: tf.Tensor, index: int) -> tf.Tensor:
        sizes = [math.prod(shape) for shape in self.shapes]
        start = sum(ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes[:index])
        return tf.reshape(held[start : start + sizes[index]], self.shapes[index])

    def current(self, kernel: tf.Tensor, clock: tf.Tensor, is_live: bool) -> Sequence[tf.Tensor]:
        if is_live:
            keep_with_trace(self.variable)
            held = self.variable.value()
        else:
            with tf.init_scope():
                value = self.variable.numpy()
            held = tf.constant(value)

        def anew() -> tf.Tensor:
            new = self.program(kernel, clock)
            if is_live:
                self.variable.assign(new, read_value=False)
            return new

        is_same = tf.reduce_all(tf.equal(self._part(held, 1), kernel))
        is_same &= tf.equal(self._part(held, 0), tf.cast(clock[3], kernel.dtype))
        found = tf.stop_gradient(tf.cond(is_same, lambda: held, anew))
        return [self._part(found, index) for index in range(2, len(self.shapes))]


class Memory:
    """Of one kernel."""

    def __init__(self) -> None:
        self.handed: list[Backward] = []  # By the last backward pass.
        self._kept: dict[Any, _Kept] = {}
        self._timeless: Design | None = None
        self._reading = np.zeros(4)  # Seed, time, moment, and a version that float32 holds.
        self._clock: tf.Variable | None = None

    def follow(self, design: Design) -> None:
        chip = Chip.of(design.device)
        if [chip.seed, chip.time, chip.moment] != self._reading[:3].tolist():
            version = (self._reading[3] + 1) % 2**24
            self._reading = np.array([chip.seed, chip.time, chip.moment, version], np.float64)
            if self._clock is not None:
                with tf.init_scope():
                    self._clock.assign(self._reading)
        if isinstance(design.device, MEASURED):
            design = with_device(design, seed=0, time=0)
        if design != self._timeless:
            self._timeless, self._kept = design, {}

    def chip(self, design: Design) -> Chip:
        """For a forward pass."""
        self.handed.clear()
        chip = Chip.of(design.device)
        if pulsing:
            chip = dataclasses.replace(chip, listener=self.handed.append)
        if not is_programmed(design) or in_session() or tf.distribute.has_strategy():
            return chip
        is_live = not exporting()
        # An export can hold the cells only as a constant, whose size only exact wires are worth.
        if not (is_live or getattr(getattr(design, "wires", None), "exact", False)):
            return chip
        self.follow(design)  # A copied layer has not been placed.
        return dataclasses.replace(chip, keep=functools.partial(self._keep, is_live))

    def _keep(self, is_live: bool, kernel: tf.Tensor, program: Program) -> Sequence[tf.Tensor]:
        if (spec := tf.TensorSpec(kernel.shape, kernel.dtype)) not in self._kept:
            self._kept[spec] = _Kept(spec, program)
        if not is_live:
            return self._kept[spec].current(kernel, tf.constant(self._reading), is_live)
        if self._clock is None:
            self._clock = scratch_variable(self._reading)
        keep_with_trace(self._clock)
        return self._kept[spec].current(kernel, self._clock.value(), is_live)
