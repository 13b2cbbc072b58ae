"""The geometry of a convolution without padding. A matrix product is the 1 x 1 case.

Images are `[examples, height, width, channels]`, volumes have one axis more, and kernels are laid
out as Keras's.
"""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf


def shape_of(x: tf.Tensor) -> list[Any]:
    """The shape, as Python numbers where they are known."""
    sizes = enumerate(x.shape.as_list())
    return [tf.shape(x)[axis] if size is None else size for axis, size in sizes]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def at_least_0(size: Any) -> Any:
    return max(size, 0) if isinstance(size, int) else tf.maximum(size, 0)


@dataclasses.dataclass(frozen=True)
class Window:
    size: tuple[int, ...] = (1, 1)
    strides: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation)]

    def positions(self, x: tf.Tensor) -> list[Any]:
        """The sizes of the output, without examples and channels."""
        axes = zip(shape_of(x)[1:], self.spans, self.strides)
        return [(size - span) // stride + 1 for size, span, stride in axes]

    def same_padding(self, sizes: list[Any]) -> list[list[Any]]:
        """The zeros that `padding="same"` adds before and after each of these axes."""
        axes = zip(sizes, self.spans, self.strides)
        missing = [at_least_0(span - 1 - (size - 1) % stride) for size, span, stride in axes]
        return [[count // 2, count - count // 2] for count in missing]

    def _taps(self, x: tf.Tensor) -> list[tf.Tensor]:
        """What each tap of the window meets: `[examples * positions, groups, channels]`."""
        examples, *_, channels = shape_of(x)
        positions = self.positions(x)
        shape = [examples * math.prod(positions), self.groups, channels // self.groups]
        if self.size == self.strides == (1, 1):
            return [tf.reshape(x, shape)]
        cuts = [
            [slice(start, start + (count - 1) * step + 1, step) for start in range(0, span, gap)]
            for count, step, span, gap in zip(positions, self.strides, self.spans, self.dilation)
        ]
        return [tf.reshape(x[(slice(None), *cut)], shape) for cut in itertools.product(*cuts)]

    def vectors(self, x: tf.Tensor) -> tf.Tensor:
        """Every patch, unrolled: `[groups, examples * positions, rows]`."""
        return tf.transpose(tf.concat(self._taps(x), axis=2), [1, 0, 2])

    def matrices(self, kernel: tf.Tensor) -> tf.Tensor:
        """The kernel, unrolled: `[groups, rows, columns]`."""
        *rows, filters = shape_of(kernel)
        shape = [math.prod(rows), self.groups, filters // self.groups]
        return tf.transpose(tf.reshape(kernel, shape), [1, 0, 2])

    def unrolled(self, x: tf.Tensor, channels_first: bool) -> tf.Tensor:
        """Images with a pixel for each patch, `[examples, positions, 1, groups * rows]`."""
        taps = self._taps(x)
        patches = tf.stack(taps, axis=3) if channels_first else tf.concat(taps, axis=2)
        examples, *_, channels = shape_of(x)
        shape = [examples, math.prod(self.positions(x)), 1, len(taps) * channels]
        return tf.reshape(patches, shape)

    def unrolled_kernel(self, kernel: tf.Tensor, channels_first: bool) -> tf.Tensor:
        """The 1 x 1 kernel that goes with `unrolled`."""
        if channels_first:
            kernel = tf.transpose(kernel, [self.rank, *range(self.rank), self.rank + 1])
        return tf.reshape(kernel, [1, 1, math.prod(kernel.shape[:-1]), kernel.shape[-1]])

    def patches(self, x: np.ndarray, example: Any, *position: Any) -> np.ndarray:
        """What the window covers at some positions of the output, each as an example of its own."""
        axes = tuple(range(1, self.rank + 1))
        views = np.lib.stride_tricks.sliding_window_view(x, self.spans, axes)
        chosen = views[(example, *(index * step for index, step in zip(position, self.strides)))]
        return np.moveaxis(chosen, 1, -1)

    def output_shape(self, x: tf.Tensor, kernel: tf.Tensor) -> list[Any]:
        return [shape_of(x)[0], *self.positions(x), shape_of(kernel)[-1]]

    def float_product(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """The ordinary convolution, in ops whose gradients exist on a CPU."""
        if self == Window():
            flat = tf.matmul(tf.reshape(x, [-1, kernel.shape[2]]), tf.squeeze(kernel, [0, 1]))
            return tf.reshape(flat, self.output_shape(x, kernel))
        if self.groups == 1:
            # The layout is named, as an eager gradient of the gradient fails without it.
            layout = "NHWC" if self.rank == 2 else "NDHWC"
            return tf.nn.convolution(x, kernel, self.strides, "VALID", layout, self.dilation)
        if kernel.shape[-2] == 1 and self.dilation == (1, 1) and len(set(self.strides)) == 1:
            depthwise = tf.reshape(kernel, [*self.size, self.groups, -1])
            return tf.nn.depthwise_conv2d(x, depthwise, [1, *self.strides, 1], "VALID", "NHWC")
        grouped = tf.matmul(self.vectors(x), self.matrices(kernel))
        return tf.reshape(tf.transpose(grouped, [1, 0, 2]), self.output_shape(x, kernel))
