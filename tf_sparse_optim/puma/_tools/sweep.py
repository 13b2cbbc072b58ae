"""A model's metrics over designs, times and chips."""

import collections
import dataclasses
import random
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras.cloning import compile_like
from tf_sparse_optim._host.keras.tree import forget_traces
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.puma._crossbar.config import with_device
from tf_sparse_optim.puma._crossbar.devices import MEASURED
from tf_sparse_optim.puma._layers.designs import Design, as_design
from tf_sparse_optim.puma._layers.memory import is_programmed
from tf_sparse_optim.puma._tools.aging import aged
from tf_sparse_optim.puma._tools.calibrate import calibrate
from tf_sparse_optim.puma._tools.convert import chips_of, convert

_KEYS = ("design", "time", "chip", "seed")


class Sweep(list[dict[str, Any]]):
    """A row for each design, time and chip."""

    def plot(self, metric: str | None = None, axes: Any = None) -> Any:
        """The mean and the deviation over chips, against time or else by design."""
        metrics = [key for key in self[0] if key not in _KEYS]
        metric = arguments.choice("metric", metric or metrics[-1], metrics)
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots(layout="constrained")[1]
        found: dict[str, dict[float, list[float]]] = collections.defaultdict(dict)
        for row in self:
            found[row["design"]].setdefault(row["time"], []).append(row[metric])
        if all(len(by_time) == 1 for by_time in found.values()):
            values = [chips for by_time in found.values() for chips in by_time.values()]
            means, spreads = ([of(it) for it in values] for of in (np.mean, np.std))
            axes.errorbar(list(found), means, spreads, fmt="o", capsize=4)
            axes.set(xlabel="Design", ylabel=metric)
            return axes
        for name, by_time in found.items():
            times = sorted(by_time)
            mean, spread = (np.array([of(by_time[t]) for t in times]) for of in (np.mean, np.std))
            (line,) = axes.plot(times, mean, "o-", label=name)
            axes.fill_between(
                times, mean - spread, mean + spread, color=line.get_color(), alpha=0.2
            )
        axes.set_xscale("log" if min(row["time"] for row in self) > 0 else "symlog")
        axes.set(xlabel="Seconds since programming", ylabel=metric)
        axes.legend()
        return axes


def _named(designs: Any) -> dict[str, Design]:
    if isinstance(designs, Design):
        designs = [designs]
    if not isinstance(designs, Iterable) or isinstance(designs, str):
        raise TypeError(f"`designs` must be a design, or a list or dict of them, got {designs!r}.")
    pairs = designs.items() if isinstance(designs, Mapping) else enumerate(designs)
    named = {str(name): as_design(design, f"designs[{name!r}]") for name, design in pairs}
    if not named:
        raise ValueError("`designs` is empty.")
    return named


def _moments(design: Design, times: list[float] | None) -> dict[float, Design]:
    if times is None:
        return {getattr(design.device, "time", 0.0): design}
    return {time: aged(design, time) for time in times}


def sweep(
    model: Any,
    x: Any,
    y: Any,
    designs: Mapping[str, Design] | Iterable[Design] | Design,
    *,
    times: Iterable[float] | None = None,
    chips: int = 5,
    calibration: Any = None,
    exclude: Iterable[str] = (),
    batch_size: int = 256,
    verbose: bool = True,
) -> Sweep:
    """Evaluates a model's metrics on several chips, for each design and time.

    The model is not changed. A chip keeps its flaws from one time to the next. Chip `i` is what
    `convert` gives for the device's seed plus `i`; devices without a seed share one that is drawn.

    Args:
        model: A compiled model, in float or converted. Calibrated and learned ranges carry over.
        x: Inputs, or a batched `tf.data.Dataset`, as for `evaluate`.
        y: Targets. None with a dataset.
        designs: `Crossbar`s and `AnalogTile`s by name, or a list, in which they go by number.
        times: Seconds since programming. None is each device's own `time`.
        chips: How many of each design.
        calibration: Inputs on which `calibrate` first fits each design. None does not calibrate.
        exclude: As in `convert`.
        batch_size: Examples run at once, unless `x` is a dataset.
        verbose: Whether to show a progress bar.

    Returns:
        A list of dicts with `design`, `time`, `chip`, `seed`, the loss and each metric, which
        `pandas.DataFrame` takes. Its `plot(metric=None, axes=None)` draws the mean and the standard
        deviation over chips with matplotlib, by default of the last metric, and returns the axes.

    Example:

    >>> model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x, y, designs = np.ones((4, 8)), np.ones((4, 1)), {"PCM": tso.puma.AnalogTile()}
    >>> rows = tso.puma.sweep(model, x, y, designs, times=[1, 3600], chips=3, verbose=False)
    >>> len(rows), list(rows[0])
    (6, ['design', 'time', 'chip', 'seed', 'loss'])
    """
    named, chips = _named(designs), arguments.integer("chips", chips, at_least=1)
    arguments.integer("batch_size", batch_size, at_least=1)
    if times is not None:
        if not isinstance(times, Iterable):
            raise TypeError(f"`times` must be a list of seconds or None, got {times!r}.")
        if not (times := [arguments.number("times", it, at_least=0) for it in times]):
            raise ValueError("`times` is empty. Pass None for each device's own.")
    if getattr(model, "optimizer", None) is None:
        raise ValueError("`model` must be compiled, with the loss and the metrics to evaluate.")
    moments = {name: _moments(design, times) for name, design in named.items()}
    excluded = dict.fromkeys([exclude] if isinstance(exclude, str) else exclude)
    total = chips * sum(map(len, moments.values()))
    bar = keras.utils.Progbar(total, verbose=int(bool(verbose)), unit_name="evaluation")
    rows, drawn = Sweep(), random.getrandbits(31)
    for name, design in named.items():
        with warnings.catch_warnings():
            if calibration is not None:
                warnings.filterwarnings("ignore", "The calibration does not apply")
            chip = convert(model, design, exclude=excluded)
        if calibration is not None:
            calibrate(chip, calibration, batch_size=batch_size, verbose=False)
        compile_like(model, chip)
        first: Any = design.device and (drawn if design.device.seed is None else design.device.seed)
        for index in range(chips):
            seed = None if first is None else (first + index) % 2**32
            for time, then in moments[name].items():
                if seed is not None:
                    _move(chip, with_device(then, seed=seed), excluded)
                metrics = chip.evaluate(x, y, batch_size=batch_size, verbose=0, return_dict=True)
                if clash := set(metrics) & set(_KEYS):
                    raise ValueError(
                        f"A metric is named {clash.pop()!r}, as a column is. Rename it."
                    )
                loss = {key: metrics[key] for key in metrics if key == "loss"}
                rows.append({**dict(zip(_KEYS, (name, time, index, seed))), **loss, **metrics})
                bar.add(1)
    return rows


def _move(chip: Any, design: Design, excluded: Mapping[str, None]) -> None:
    """To the design's device. All else stays, and so do the traces, if they follow it."""
    time = {"time": design.device.time} if isinstance(design.device, MEASURED) else {}
    for site, own in chips_of(chip, design, excluded, in_place=True).items():
        assert own.device is not None
        moved = with_device(site.crossbar, seed=own.device.seed, **time)
        site.place(dataclasses.replace(site.placement, crossbar=moved))
    if not is_programmed(design) or tf.distribute.has_strategy():
        forget_traces(chip)
