"""The geometry of a convolution without padding. A matrix product is the 1 x 1 case.

Images are `[examples, height, width, channels]`, and kernels are laid out as Keras's.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf


def shape_of(x: tf.Tensor) -> list[Any]:
    """The shape, as Python numbers where they are known."""
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


@dataclasses.dataclass(frozen=True)
class Window:
    size: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def _span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def positions(self, x: tf.Tensor) -> list[Any]:
        """The height and width of the output."""
        sizes = shape_of(x)[1:3]
        return [(sizes[axis] - self._span(axis)) // self.strides[axis] + 1 for axis in (0, 1)]

    def pad_same(self, x: tf.Tensor) -> tf.Tensor:
        """Adds the zeros of `padding="same"`."""
        pads = []
        for axis, size in enumerate(shape_of(x)[1:3]):
            missing = self._span(axis) - 1 - (size - 1) % self.strides[axis]
            missing = max(missing, 0) if isinstance(missing, int) else tf.maximum(missing, 0)
            pads.append([missing // 2, missing - missing // 2])
        return tf.pad(x, [[0, 0], *pads, [0, 0]])

    def vectors(self, x: tf.Tensor) -> tf.Tensor:
        """Every patch, unrolled: `[groups, examples * positions, rows]`."""
        examples, _, _, channels = shape_of(x)
        height, width = self.positions(x)

        def taps(axis: int, count: Any) -> list[slice]:
            step, starts = self.strides[axis], range(0, self._span(axis), self.dilation[axis])
            return [slice(start, start + (count - 1) * step + 1, step) for start in starts]

        count, channels = examples * height * width, channels // self.groups
        patches = [
            tf.reshape(x[:, down, across], [count, self.groups, channels])
            for down in taps(0, height)
            for across in taps(1, width)
        ]
        return tf.transpose(tf.concat(patches, axis=2), [1, 0, 2])

    def patches(self, x: np.ndarray, example: Any, down: Any, across: Any) -> tf.Tensor:
        """What the window covers at some positions of the output, each as an image of its own."""
        spans = self._span(0), self._span(1)
        views = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(1, 2))
        chosen = views[example, down * self.strides[0], across * self.strides[1]]
        return tf.constant(np.moveaxis(chosen, 1, 3))

    def matrices(self, kernel: tf.Tensor) -> tf.Tensor:
        """The kernel, unrolled: `[groups, rows, columns]`."""
        height, width, channels, filters = shape_of(kernel)
        shape = [height * width * channels, self.groups, filters // self.groups]
        return tf.transpose(tf.reshape(kernel, shape), [1, 0, 2])

    def output_shape(self, x: tf.Tensor, kernel: tf.Tensor) -> list[Any]:
        return [shape_of(x)[0], *self.positions(x), shape_of(kernel)[3]]

    def float_product(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """The ordinary convolution, in ops whose gradients exist on a CPU."""
        if self == Window():
            flat = tf.matmul(tf.reshape(x, [-1, kernel.shape[2]]), kernel[0, 0])
            return tf.reshape(flat, self.output_shape(x, kernel))
        parts = zip(tf.split(x, self.groups, axis=3), tf.split(kernel, self.groups, axis=3))
        # The layout is named, as an eager gradient of the gradient fails without it.
        outputs = [
            tf.nn.convolution(*part, self.strides, "VALID", "NHWC", self.dilation) for part in parts
        ]
        return tf.concat(outputs, axis=3)
