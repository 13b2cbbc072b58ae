"""Fits input ranges and ADC steps to data."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras.tree import forget_traces
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, ceil_div, with_device
from tf_sparse_optim.puma._layers.base import Operands, Placement, Site
from tf_sparse_optim.puma._layers.designs import Design
from tf_sparse_optim.puma._tools import probe as _probe
from tf_sparse_optim.puma._tools.sample import Sample

_PERCENTILE = 99.99
_SUM_PERCENTILES = (50, 75, 90, 95, 99, 99.9, 100)
_MOST_MAGNITUDES = 2**16  # Kept of each batch, besides the largest.
_MOST_RANGES = 6  # Tried above the percentile, each at least twice the last if there is room.
_MOST_COLUMNS = 2**15  # Vectors times columns times tiles, whose sums suggest steps.
_HEADROOM = 1.1  # Of an output bound, over the sample's largest sum.


class _Magnitudes:
    """Of the inputs of one kernel: a sample of those that are not zero, and all of the largest."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self._count = random, 0
        self._values: list[np.ndarray] = []
        self._shares: list[float] = []
        self._tails: list[np.ndarray] = []

    def add(self, x: tf.Tensor) -> None:
        flat = np.asarray(x).ravel()
        values = tail = np.abs(np.compress(flat != 0, flat))  # Else sparse inputs would get 0.
        count = len(values)
        if count > _MOST_MAGNITUDES:
            drawn = self._random.choice(values, _MOST_MAGNITUDES)
            tail = values[values > np.partition(drawn, -256)[-256]]
            values = np.append(drawn, tail.max(initial=drawn.max()))
        self._count += len(flat)
        self._values.append(values)
        self._shares.append(count / max(len(values), 1))
        self._tails.append(tail)

    def at(self, percentile: float) -> float | None:
        """None if there were only zeros, which say nothing."""
        values = np.concatenate(self._values)
        if not len(values):
            return None
        shares = np.repeat(self._shares, list(map(len, self._values)))
        total = shares.sum()
        # Each value stands for about one input or more, so only these need sorting.
        first = max(len(values) - 2 * math.ceil(total * (1 - percentile / 100)) - 2, 0)
        order = np.flatnonzero(values >= np.partition(values, first)[first])
        order = order[np.argsort(values[order])]
        below = total - shares[order].sum() + np.cumsum(shares[order])
        return float(values[order[np.searchsorted(below[:-1], total * (percentile / 100))]])

    def wider_than(self, limit: float) -> list[float]:
        largest = float(max(part.max(initial=0) for part in self._values))
        count = min(math.ceil(math.log2(largest / limit)), _MOST_RANGES)
        return np.geomspace(limit, largest, count + 1)[1:].tolist()

    def clipped_off(self, limit: float) -> float:
        """The mean square of what a range takes from an input."""
        excess = (tail[tail > limit].astype(np.float64) - limit for tail in self._tails)
        return float(sum(np.square(part).sum() for part in excess) / self._count)


def _with_best_step(sample: Sample, crossbar: Crossbar) -> Crossbar:
    """Of 1, and the steps that put a percentile of the column sums at the ADC's top.

    No one percentile will do: a coarse step rounds away the small sums of the top slices, which
    weigh the most, and may lose more than the clipping that it avoids.
    """
    # A prime stride, which no layout shares, thins the sums to a size that is quick to sort.
    sums = [part.ravel()[::7].copy() for part in sample.levels(crossbar, _MOST_COLUMNS)]
    tops, adc_top = np.percentile(np.concatenate(sums), _SUM_PERCENTILES), Format(crossbar).adc_top
    steps = {1} | {max(ceil_div(math.ceil(top), adc_top), 1) for top in tops}
    trials = [dataclasses.replace(crossbar, adc_step=step) for step in sorted(steps)]
    return min(trials, key=sample.squared_error)


def _ranked(seen: _Magnitudes, sample: Sample) -> Callable[[Design], float]:
    gain = float(np.square(sample.kernel).sum(dtype=np.float64))

    def error(trial: Design) -> float:
        """Clipped inputs are too rare for the sample, so their part is reckoned from all."""
        return sample.squared_error(trial) + gain * seen.clipped_off(trial.input_range or 0)

    return error


def _fitted_tile(tile: AnalogTile, seen: _Magnitudes, sample: Sample, percentile: float) -> Design:
    """The trials are at time 0 and without wires, where the sums are largest."""
    limit = seen.at(percentile)
    if limit is None:
        return tile
    new = dataclasses.replace(with_device(tile, time=0) if tile.device else tile, wires=None)
    new = dataclasses.replace(new, ir_drop=0) if tile.wires else new

    def trial(limit: float) -> AnalogTile:
        ranged = dataclasses.replace(new, input_range=limit)
        if tile.mapping == "differential" or tile.output_bound is None:
            return ranged
        bound = _HEADROOM * float(sample.sums(ranged).max())
        return dataclasses.replace(ranged, output_bound=bound or tile.output_bound)

    wider = seen.wider_than(limit) if percentile == _PERCENTILE else []
    best = min(map(trial, [limit, *wider]), key=_ranked(seen, sample)) if wider else trial(limit)
    return dataclasses.replace(tile, input_range=best.input_range, output_bound=best.output_bound)


def _fitted(crossbar: Design, seen: _Magnitudes, sample: Sample, percentile: float) -> Design:
    if isinstance(crossbar, AnalogTile):
        return _fitted_tile(crossbar, seen, sample, percentile)
    limit = seen.at(percentile)
    plain = dataclasses.replace(crossbar, input_range=limit or crossbar.input_range, adc_step=1)
    may_clip = sample.may_clip(plain)
    best = _with_best_step(sample, plain) if may_clip else plain
    if limit is None or percentile != _PERCENTILE or not (wider := seen.wider_than(limit)):
        return best
    trials = [best, *(dataclasses.replace(best, input_range=it) for it in wider)]
    chosen = min(trials, key=_ranked(seen, sample))
    if may_clip and chosen.input_range > 2 * limit:  # type: ignore[operator]
        return _with_best_step(sample, dataclasses.replace(chosen, adc_step=1))
    return chosen


def calibrate(
    model: Any,
    data: Any,
    *,
    percentile: float = _PERCENTILE,
    batch_size: int = 256,
    verbose: bool = True,
) -> None:
    """Sets the `input_range` and `adc_step` of each kernel on the chip from data, in place.

    It runs the float model over the data once. The range is a percentile of the kernel's nonzero
    input magnitudes. At the default percentile, wider ranges up to the largest input are tried
    too. For the step, the candidates are 1 and those that put the 50th to 100th percentiles of the
    column sums at the ADC's top. Each time, the least squared error of the product wins.

    An `AnalogTile` has no step. With the mappings that have an offset it gets an `output_bound`
    instead, a tenth above the largest sum of a sample. A range that `HardwareAware` has learned
    is replaced.

    Both are saved with the model's config, not with its weights. The model is traced anew
    afterwards, but a `tf.function` outside it that has run keeps the old values.

    Args:
        model: A model with crossbar layers.
        data: A few hundred examples, as the model's inputs or as a batched `tf.data.Dataset`.
        percentile: Of the input magnitudes. With any but the default, all above it are clipped.
        batch_size: Examples run at once, unless `data` is a dataset.
        verbose: Whether to show a progress bar.

    Example:

    >>> layer = tso.puma.Dense(4, crossbar=tso.puma.Crossbar(adc_bits=4))
    >>> model = keras.Sequential([keras.Input([128]), layer])
    >>> tso.puma.calibrate(model, np.linspace(0, 2, 32 * 128).reshape(32, 128), verbose=False)
    >>> layer.crossbar.input_range, layer.crossbar.adc_step > 1
    (2.0, True)
    """
    percentile = arguments.number("percentile", percentile, above=0, at_most=100)
    verbose = arguments.flag("verbose", bool(verbose) if verbose in (0, 1) else verbose)
    sites, inputs = _probe.sites_in(model), list(_probe.batches(data, batch_size))
    bar = keras.utils.Progbar(len(inputs) + len(sites), verbose=int(verbose), unit_name="step")
    random = np.random.default_rng(0)
    found: dict[Site, tuple[_Magnitudes, Sample]] = {}

    def visit(site: Site, operands: Operands) -> tf.Tensor:
        if site not in found:
            found[site] = _Magnitudes(random), Sample(operands, site.crossbar)
        found[site][0].add(operands.x)
        found[site][1].add(operands)
        return operands.in_float()

    def counted() -> Iterator[Any]:
        for batch in inputs:
            yield batch
            bar.add(1)

    _probe.run(model, counted(), visit)
    chosen = {}
    for site in sites:
        if site in found and len(found[site][1].x):
            chosen[site] = _fitted(site.crossbar, *found[site], percentile)
        bar.add(1)
    for site, crossbar in chosen.items():
        site.replace(Placement(crossbar, calibrated=crossbar.input_range is not None))
    forget_traces(model)
