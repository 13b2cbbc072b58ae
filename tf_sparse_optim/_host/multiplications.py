"""Hears of every product that eager code makes, whichever layer or library makes it."""

import contextlib
import math
import string
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# Private: the one hook that sees each eager op.
from tensorflow.python.framework import op_callbacks

from tf_sparse_optim._host.keras_api import Variable, raw

Shapes = Sequence[Sequence[int]]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _matmul(given: Shapes, result: Sequence[int], settings: dict[str, Any]) -> int:
    is_transposed = settings.get("transpose_a") or settings.get("adj_x")
    return math.prod(result) * given[0][-2 if is_transposed else -1]


def _einsum(given: Shapes, result: Sequence[int], settings: dict[str, Any]) -> int:
    terms, wanted = _text(settings["equation"]).split("->")
    summed = {}
    for term, shape in zip(terms.split(","), given):
        letters = term.replace("...", "." * (len(shape) - len(term) + 3))
        summed.update({it: n for it, n in zip(letters, shape) if it in string.ascii_letters})
    return math.prod(result) * math.prod(n for it, n in summed.items() if it not in wanted)


def _convolution(given: Shapes, result: Sequence[int], settings: Any) -> int:
    return math.prod(result) * math.prod(given[1][:-1])


def _transposed(given: Shapes, result: Sequence[int], settings: Any) -> int:
    return math.prod(given[2]) * math.prod(given[1][:-1])


# For each op: which two inputs it multiplies, and how many multiply-adds that takes.
_PRODUCTS: dict[str, tuple[tuple[int, int], Callable[..., int]]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ((0, 1), _matmul)),
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D"), ((0, 1), _convolution)),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), ((1, 2), _transposed)),
    "Einsum": ((0, 1), _einsum),
    "DepthwiseConv2dNative": ((0, 1), lambda g, result, _: math.prod([*result, *g[1][:2]])),
    "SparseTensorDenseMatMul": ((1, 3), lambda given, result, _: given[1][0] * result[1]),
}
# Their products cannot be seen from outside.
_SEALED = ("__inference_", "PartitionedCall", "StatefulPartitionedCall", "CudnnRNN")


def _fingerprint(tensor: tf.Tensor) -> bytes:
    values = np.asarray(tensor).ravel()
    return values[:: len(values) // 251 + 1].tobytes()


class _Weights:
    """Knows them by their values, as an eager op reads a variable unheard, and follows them."""

    def __init__(self, weights: Iterable[Variable]) -> None:
        held = [tf.convert_to_tensor(raw(it)) for it in weights if isinstance(raw(it), tf.Variable)]
        self._known: dict[tuple[int, ...], set[bytes]] = {}
        for tensor in filter(_is_array, held):
            self._known.setdefault(tuple(tensor.shape), set()).add(_fingerprint(tensor))
        self.derived: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()

    def __contains__(self, tensor: tf.Tensor) -> bool:
        known = self._known.get(tuple(tensor.shape))
        return id(tensor) in self.derived or bool(known and _fingerprint(tensor) in known)


def _is_array(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating and len(value.shape) > 0


@contextlib.contextmanager
def listening(
    weights: Iterable[Variable],
    hear: Callable[[int | None, bool], None],
    is_deaf: Callable[[], bool],
) -> Iterator[None]:
    """Calls `hear(multiply-adds, whether one side is a weight)`, with None for a sealed function.

    What is computed from weights alone, such as a transposed table, is a weight, and is free.
    """
    known = _Weights(weights)

    def callback(op: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **context: Any) -> None:
        if context.get("graph") is not None or is_deaf():
            return
        op, arrays = _text(op), list(filter(_is_array, inputs))
        if op.startswith(_SEALED):
            hear(None, False)
        elif arrays and "Gather" not in op and all(it in known for it in arrays):
            known.derived.update({id(it): it for it in outputs})
        elif op in _PRODUCTS and len(inputs) > 1:
            sides, count = _PRODUCTS[op]
            shapes = [tuple(it.shape) for it in inputs]
            settings = dict(zip(attrs[::2], attrs[1::2]))
            has_weight = any(inputs[side] in known for side in sides)
            hear(count(shapes, tuple(outputs[0].shape), settings), has_weight)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
