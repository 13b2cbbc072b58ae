"""Hands rows of a NumPy matrix to TensorFlow with one copy, into memory that is used again."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

_ALIGNMENT = 64  # Bytes, which TensorFlow's kernels assume.


def staged(matrix: np.ndarray, batches: Iterable[np.ndarray], most: int) -> Iterator[tf.Tensor]:
    """The rows of each batch of up to `most` row numbers. A tensor lasts until the next."""
    if matrix.dtype not in (np.float32, np.float64) or not (
        matrix.size and matrix.flags.c_contiguous
    ):
        yield from (matrix[rows] for rows in batches)
        return
    size = min(most, len(matrix)) * matrix[0].nbytes
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    buffer = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(matrix.dtype)
    tensors: dict[int, tf.Tensor] = {}
    for rows in batches:
        batch = buffer.reshape(-1, matrix.shape[1])[: len(rows)]
        np.take(matrix, rows, axis=0, out=batch, mode="clip")  # "raise" would use a second buffer.
        if len(rows) not in tensors:
            tensors[len(rows)] = tf.experimental.dlpack.from_dlpack(batch.__dlpack__())
        yield tensors[len(rows)]
