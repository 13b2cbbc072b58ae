"""Fits input ranges and ADC steps to data."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras.cloning import layers_in
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.puma._crossbar import steps as _steps
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, ceil_div
from tf_sparse_optim.puma._crossbar.product import integer_matmul
from tf_sparse_optim.puma._tools import probe as _probe

_SUM_PERCENTILES = (50, 75, 90, 95, 99, 99.9, 100)
_MOST_MAGNITUDES = 2**16  # Kept of each batch, besides the largest.


def _input_ranges(model: Any, inputs: list[Any], percentile: float) -> dict[Any, float | None]:
    """Of each layer that the data reaches. None if it gets only zeros, which say nothing."""
    seen: dict[Any, list[tuple[np.ndarray, np.ndarray]]] = {}
    random = np.random.default_rng(0)

    def visit(layer: Any, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        values = np.abs(images.numpy()).ravel()
        values = values[values > 0]  # Else sparse inputs would get a range of 0.
        count = len(values)
        if count > _MOST_MAGNITUDES:
            values = np.append(random.choice(values, _MOST_MAGNITUDES), values.max())
        shares = np.full(len(values), count / max(len(values), 1))
        seen.setdefault(layer, []).append((values, shares))
        return layer._window.float_product(images, kernel)

    def at_percentile(values: np.ndarray, shares: np.ndarray) -> float | None:
        if not len(values):
            return None
        order = np.argsort(values)
        below = np.cumsum(shares[order])
        return float(values[order[np.searchsorted(below, below[-1] * (percentile / 100))]])

    _probe.run(model, inputs, visit)
    return {
        layer: at_percentile(*map(np.concatenate, zip(*parts))) for layer, parts in seen.items()
    }


def _adc_step(sample: _probe.Sample) -> int:
    """The best of the steps that put a percentile of the column sums at the ADC's top.

    No one percentile will do: a coarse step rounds away the small sums of the top slices, which
    weigh the most, and may lose more than the clipping that it avoids.
    """
    crossbar, x, w = sample.crossbar, sample.vectors, sample.matrices
    form = Format(dataclasses.replace(crossbar, adc_step=1))
    if crossbar.adc_bits is None or form.lossless(min(crossbar.rows, w.shape[1])):
        return 1
    # A prime stride, which no layout shares, thins the sums to a size that is quick to sort.
    sums = [np.ravel(part)[::7].copy() for part in _steps.unclipped_levels(x, w, form)]
    tops = np.percentile(np.concatenate(sums), _SUM_PERCENTILES)
    steps = {1} | {max(ceil_div(math.ceil(top), form.adc_top), 1) for top in tops}
    exact = np.matmul(x.numpy().astype(np.float64), w.numpy().astype(np.float64))

    def error(step: int) -> float:
        trial = dataclasses.replace(crossbar, adc_step=step)
        totals = np.stack([integer_matmul(*group, trial) for group in zip(x, w)])
        return float(np.sum(np.square(totals - exact)))

    return min(sorted(steps), key=error)


def calibrate(model: Any, data: Any, *, percentile: float = 99.99, batch_size: int = 256) -> None:
    """Sets the `input_range` and `adc_step` of each crossbar layer from data, in place.

    The range is a percentile of the layer's nonzero input magnitudes in the float model. For the
    step, the candidates are 1 and those that put the 50th to 100th percentiles of the column sums
    at the ADC's top; the one with the least squared error on a sample of the data wins.

    Both are saved with the layer's config, not with its weights. Keras traces the model anew
    afterwards, but a `tf.function` of your own that has run keeps the old values.

    Args:
        model: A model with crossbar layers.
        data: A few hundred examples, as the model's inputs or as a batched `tf.data.Dataset`.
        percentile: Of the input magnitudes; larger ones will be clipped.
        batch_size: Examples run at once, unless `data` is a dataset.

    Example:

    >>> layer = tso.puma.Dense(4, crossbar=tso.puma.Crossbar(adc_bits=4))
    >>> model = keras.Sequential([keras.Input([128]), layer])
    >>> tso.puma.calibrate(model, np.linspace(0, 2, 32 * 128).reshape(32, 128))
    >>> layer.crossbar.input_range, layer.crossbar.adc_step > 1
    (2.0, True)
    """
    percentile = arguments.number("percentile", percentile, above=0, at_most=100)
    _probe.crossbar_layers(model)
    inputs = list(_probe.batches(data, batch_size))
    samples = {
        layer: _probe.Sample(
            layer,
            dataclasses.replace(layer.crossbar, input_range=limit or layer.crossbar.input_range),
        )
        for layer, limit in _input_ranges(model, inputs, percentile).items()
    }

    def visit(layer: Any, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        samples[layer].add(images, kernel)
        return layer._window.float_product(images, kernel)

    _probe.run(model, inputs, visit)
    chosen: dict[Any, Crossbar] = {
        layer: dataclasses.replace(sample.crossbar, adc_step=_adc_step(sample))
        for layer, sample in samples.items()
    }
    for layer, crossbar in chosen.items():
        layer._crossbar = crossbar
    for part in layers_in(model):
        if isinstance(part, keras.Model):
            part.train_function = part.test_function = part.predict_function = None
