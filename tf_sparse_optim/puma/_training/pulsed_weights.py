"""One matrix of weights on cells that are updated by pulses."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras_api import raw
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim.puma._training.pulse_devices import ConstantStep, SoftBounds, TikiTaka
from tf_sparse_optim.puma._training.pulses import Pulsing
from tf_sparse_optim.puma._training.slice_format import checked_seed, first_stream


def _tensor(name: str, value: Any, shape: list[int | None]) -> tf.Tensor:
    tensor = tf.cast(tf.convert_to_tensor(raw(value), dtype_hint=tf.float32), tf.float32)
    if not tensor.shape.is_compatible_with(shape):
        raise ValueError(f"`{name}` must have shape {tuple(shape)}, got {tensor.shape}.")
    return tf.ensure_shape(tensor, shape)


class PulsedWeights(tf.Module):
    """A matrix of analog cells, updated in place by pulses that coincide.

    For one example, with `c = sqrt(learning_rate / (slots * step))` and
    `p = sqrt(max(abs(error)) / max(abs(x)))`: in each slot, row `i` fires with the chance
    `min(1, c * p * abs(x[i]))`, and column `j` with `min(1, c / p * abs(error[j]))`. Where both
    fire, the cell takes one pulse against `sign(x[i] * error[j])`. While no chance reaches 1, the
    mean change of a flawless cell is that of SGD.

    `tf.train.Checkpoint` saves it, and its methods work in a `tf.function`, also under XLA.

    Args:
        weights: `[in, out]`, in the device's units. They are clipped to their cells' bounds, with a
            warning if any is beyond the device's `bound`, and held as float32.
        device: A `ConstantStep` or a `SoftBounds`.
        rule: A `TikiTaka`. None pulses the weights themselves.
        slots: The length of a train of pulses.
        seed: For the cells and the pulses. None draws one. The native path and the TensorFlow path
            have the same cells, and draw different pulses.
        name: The module's name.

    Example:

    >>> flawless = tso.puma.ConstantStep(0.001, 0.6, 0, 0, 0, 0)
    >>> w = tso.puma.PulsedWeights([[0.0]], flawless)
    >>> w.add_outer([[1.0]], [[1.0]], learning_rate=1.0)  # All 31 slots fire, and no more.
    >>> round(float(w.read()[0, 0]), 6)
    -0.031

    Paper: Gokmen and Vlasov, Frontiers in Neuroscience 10, 333 (2016).
    """

    def __init__(
        self,
        weights: Any,
        device: ConstantStep | SoftBounds,
        rule: TikiTaka | None = None,
        slots: int = 31,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        refuse_sessions("PulsedWeights")
        super().__init__(name)
        pulsing = self._pulsing = Pulsing(device, rule, slots)
        stream = first_stream(checked_seed(seed))
        weights = _tensor("weights", weights, [None, None])[None]
        if 0 in weights.shape or not tf.reduce_all(tf.math.is_finite(weights)):
            raise ValueError("`weights` must be finite, and not empty.")
        pulsing.warn_if_clipped(self.name, weights)
        cells = pulsing.cells(stream, weights.shape)
        arrays = tf.concat([pulsing.clipped(weights, cells[0])[None], pulsing.extras(cells)], 0)
        self._cells = tf.Variable(cells, trainable=False, name="cells")
        self._arrays = tf.Variable(arrays, trainable=False, name="arrays")
        self._updates = tf.Variable(0, trainable=False, name="updates", dtype=tf.int64)
        self._stream = tf.Variable(stream, trainable=False, name="stream", dtype=tf.int64)

    def read(self) -> tf.Tensor:
        """The weights."""
        return self._arrays[0, 0]

    @tf.autograph.experimental.do_not_convert
    def add_outer(self, x: Any, error: Any, learning_rate: Any) -> None:
        """For each example in turn, the pulses for `-learning_rate * outer(x[i], error[i])`.

        NaN, infinity or a negative rate raise `tf.errors.InvalidArgumentError`, and change nothing.
        XLA cannot raise, so there they make the weights NaN.

        Args:
            x: A layer's inputs, `[batch, in]`.
            error: The gradient of the loss at the layer's outputs, `[batch, out]`.
            learning_rate: A number or a scalar tensor.
        """
        rows, columns = self._arrays.shape[2:]
        x = _tensor("x", x, [None, rows])
        count = tf.shape(x)[0]
        error = tf.reshape(_tensor("error", error, [x.shape[0], columns]), [count, columns])
        rate, done = _tensor("learning_rate", learning_rate, []), self._updates.value()
        held = self._arrays.value(), self._cells.value()
        updated = self._pulsing.add_outer(*held, x[None], error[None], rate, done, self._stream + 0)
        self._arrays.assign(updated, read_value=False)
        with tf.control_dependencies([updated]):
            self._updates.assign_add(tf.cast(count, tf.int64), read_value=False)
