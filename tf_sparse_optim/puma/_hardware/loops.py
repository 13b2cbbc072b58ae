"""Loops in the graph, so that neither the graph nor the memory grows with the work."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_BLOCK_CELLS = 2**18


def fold(count: Any, step: Callable[[tf.Tensor, Any], Any], state: Any) -> Any:
    def body(i: tf.Tensor, old: Any) -> tuple[tf.Tensor, Any]:
        new = step(i, old)
        tf.nest.map_structure(lambda now, before: now.set_shape(before.shape), new, old)
        return i + 1, new

    start = (tf.constant(0), state)
    return tf.while_loop(lambda i, _: i < count, body, start, parallel_iterations=1)[1]


def by_columns(
    work: Callable[..., Sequence[tf.Tensor]], x: tf.Tensor, cells_each: int, multiple: int = 1
) -> list[tf.Tensor]:
    """Joins `work(block, its first column)` over blocks of the last axis, in which it is local.

    Each entry of `x` takes `cells_each` cells. Blocks but the last are a `multiple` wide.
    """
    *leading, columns = x.shape.as_list()
    cells = max(x.shape[:-1].num_elements() * cells_each, 1)
    width = max(_BLOCK_CELLS // cells // multiple, 1) * multiple
    count = max(columns - 1, 0) // width
    last = work(x[..., count * width :], count * width)
    if not count:
        return list(last)

    def add(i: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        block = tf.slice(x, [*[0] * len(leading), i * width], [*leading, width])
        return i + 1, [array.write(i, it) for array, it in zip(arrays, work(block, i * width))]

    empty = [tf.TensorArray(it.dtype, count, element_shape=[*it.shape[:-1], width]) for it in last]
    arrays = tf.while_loop(lambda i, _: i < count, add, (0, empty), parallel_iterations=1)[1]
    return [tf.concat([*map(array.read, range(count)), it], -1) for array, it in zip(arrays, last)]
