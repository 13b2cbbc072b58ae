"""What the solvers share: errors, random streams and the loop over epochs."""

import contextlib
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras_api import keras


@contextlib.contextmanager
def value_errors() -> Iterator[None]:
    """Turns a failed check of the data into a ValueError, without the graph's stack trace."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        failed = re.search(r"assertion failed: \[(.*?[.:])\]( \[.*\])?", error.message)
        if failed is None:
            raise
        raise ValueError(re.sub(r" \[Op:.*", "", "".join(failed.groups("")))) from None


def numbers_in(name: str, array: np.ndarray) -> np.ndarray:
    """pandas gives objects for columns of several types, and for those that may miss values."""
    if array.dtype != object:
        return array
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        bad = next(item for item in array.flat if not isinstance(item, numbers.Real | np.bool_))
        cure = "Fill in or drop missing values, and encode other objects"
        raise ValueError(f"`{name}` must hold real numbers, got {bad!r}. {cure}.") from None


def real(name: str, value: Any, dtype: tf.DType) -> tf.Tensor:
    """Numbers or booleans as a tensor of `dtype`."""
    if hasattr(value, "__array__") and not tf.is_tensor(value):
        value = numbers_in(name, value.__array__())
    # NumPy would take the hint by dropping an imaginary part.
    is_complex = isinstance(value, np.ndarray) and np.iscomplexobj(value)
    try:
        tensor = tf.convert_to_tensor(value, dtype_hint=None if is_complex else dtype)
    except ValueError:
        numbers_in(name, np.array(value, object))  # It names what a list holds.
        raise
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
        raise TypeError(f"`{name}` must hold real numbers, got {tensor.dtype.name}.")
    return tf.cast(tensor, dtype)


def state(value: Any, dtype: tf.DType, name: str, shape: Any = None) -> tf.Variable:
    """A variable that no optimizer trains."""
    return tf.Variable(tf.constant(value, dtype), trainable=False, name=name, shape=shape)


def stream(seed: int, steps: tf.Variable, purpose: int) -> tf.Tensor:
    """The seed of a stateless random op. It follows from saved state, so a run can resume."""
    return tf.stack([tf.constant(seed, tf.int64), 8 * steps + purpose])


def shuffle(values: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.experimental.stateless_shuffle(values, seed, alg="philox")


def require_finite(dataset: tf.data.Dataset) -> None:
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(
            "The dataset repeats forever. Drop `.repeat()`, or give its batches to `partial_fit`."
        )


class Epochs:
    """The arguments of `fit` that say when to stop, and the loop that follows them."""

    def __init__(self, max_epochs: int, tol: float | None, verbose: bool) -> None:
        if not tf.executing_eagerly():
            raise RuntimeError("`fit` cannot run inside `tf.function`. Use `step` there.")
        self.max_epochs = arguments.integer("max_epochs", max_epochs, at_least=1)
        self.tol = None if tol is None else arguments.number("tol", tol, at_least=0)
        self.verbose = bool(verbose)

    def run(self, epoch: Callable[[], tuple[float, float]], name: str) -> int:
        """Runs epochs, and returns how many.

        Each returns a figure to show under `name`, and one that ends the run once within `tol`.
        """
        bar = keras.utils.Progbar(self.max_epochs, stateful_metrics=[name], unit_name="epoch")
        for count in range(1, self.max_epochs + 1):
            shown, remaining = epoch()
            done = self.tol is not None and remaining <= self.tol
            if self.verbose:
                bar.update(count, [(name, shown)], finalize=done or count == self.max_epochs)
            if done:
                break
        return count
