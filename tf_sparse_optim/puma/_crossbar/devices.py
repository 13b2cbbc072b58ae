"""Devices whose flaws were measured. Conductances are in microsiemens, and times in seconds."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim.puma._crossbar.chip import Chip
from tf_sparse_optim.puma._crossbar.fields import Described, check_field

# What the cells held just after programming, and what they hold now.
Held = tuple[tf.Tensor, tf.Tensor]

COMPENSATIONS = ("global", "column", None)


def drift_factor(then: tf.Tensor, now: tf.Tensor, compensation: str | None) -> tf.Tensor:
    """For matrices in the last two axes: what each column's output is multiplied by."""
    ones = tf.ones_like(now[..., :1, :])
    if compensation is None:
        return ones
    axes = [-2, -1] if compensation == "global" else [-2]
    before, after = (tf.reduce_sum(tf.abs(it), axes, keepdims=True) for it in (then, now))
    return tf.where((before > 0) & (after > 0), before / after, ones)


def _polynomial(x: tf.Tensor, coefficients: Sequence[Any]) -> tf.Tensor:
    """The constant comes first."""
    return tf.math.polyval([tf.cast(it, x.dtype) for it in reversed(coefficients)], x)


def _programmed(target: tf.Tensor, sigma: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
    return tf.maximum(target + sigma * z, 0)


def _seconds(chip: Chip) -> tf.Tensor:
    return tf.convert_to_tensor(chip.time, tf.float64)


def _drifted(g: tf.Tensor, exponent: tf.Tensor, chip: Chip, t0: float) -> tf.Tensor:
    return g * tf.exp(-exponent * tf.cast(tf.math.log1p(_seconds(chip) / t0), g.dtype))


class _Measured(Described):
    def _check_chip(self) -> None:
        check_field(self, "time", arguments.number, at_least=0, hint="It is in seconds.")
        check_field(self, "seed", arguments.integer, True, at_least=0, at_most=2**32 - 1)


@register
@dataclasses.dataclass(frozen=True)
class PCM(_Measured):
    """Phase-change memory, which drifts. Conductances are in microsiemens, and times in seconds.

    With a target `g`, `v = g / g_max`, `t = time + t0` and each `z` a standard normal of its own:

        sigma = (0.26348 + 1.9650 * v - 1.1731 * v**2) * g_max / 25
        programmed = max(g + program_scale * sigma * z, 0)
        mean = clip(0.0244 - 0.0155 * ln(v), 0.049, 0.1)
        std = clip(-0.0059 - 0.0125 * ln(v), 0.008, 0.045)
        drifted = programmed * (t / t0) ** -(drift_scale * abs(mean + std * z))
        q = min(0.0088 / (programmed / g_max)**0.65, 0.2) * sqrt(ln((t + t_read) / (2 * t_read)))
        held = max(drifted * (1 + read_scale * q * z), 0)

    The seed fixes every draw. The last, the 1/f noise, is another at each `time`.

    Args:
        g_min: The lowest target.
        g_max: The highest target.
        t0: When the first read comes, after the last pulse.
        t_read: How long a read takes.
        program_scale: Scales the programming noise.
        drift_scale: Scales the drift's exponent.
        read_scale: Scales the 1/f noise.
        time: Since programming. `set_time` changes it in a model.
        seed: Which chip this is. With None, each layer draws its own and keeps it in its config.

    Example:

    >>> tso.puma.AnalogTile(device=tso.puma.PCM(time=3600, seed=1)).device.time
    3600.0

    Paper: Nandakumar et al., ICECS 2019, with the constants of Rasch et al., Nature
    Communications 14, 5282 (2023), in the form that aihwkit gives them.
    """

    _KIND = "pcm"

    g_min: float = 0.0
    g_max: float = 25.0
    t0: float = 20.0
    t_read: float = 250e-9
    program_scale: float = 1.0
    drift_scale: float = 1.0
    read_scale: float = 1.0
    time: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("g_min", "program_scale", "drift_scale", "read_scale"):
            check_field(self, name, arguments.number, at_least=0)
        check_field(self, "g_max", arguments.number, above=self.g_min, hint="That is `g_min`.")
        check_field(self, "t0", arguments.number, above=0)
        check_field(self, "t_read", arguments.number, above=0, at_most=self.t0)
        self._check_chip()

    def _held(self, target: tf.Tensor, chip: Chip) -> Held:
        z_program, z_drift, z_read = chip.draws(target, "program", "drift", "read")
        v, unit = target / self.g_max, self.program_scale * self.g_max / 25
        sigma = _polynomial(v, [unit * it for it in (0.26348, 1.9650, -1.1731)])
        then = now = _programmed(target, sigma, z_program)
        if not chip.is_fresh:
            log = tf.math.log(tf.maximum(v, 1e-7))
            mean = tf.clip_by_value(0.0244 - 0.0155 * log, 0.049, 0.1)
            std = tf.clip_by_value(-0.0059 - 0.0125 * log, 0.008, 0.045)
            now = _drifted(then, self.drift_scale * tf.abs(mean + std * z_drift), chip, self.t0)
        # In logarithms, which are several times as fast as a power.
        q = 0.0088 * tf.exp(-0.65 * tf.math.log(tf.maximum(then / self.g_max, 1e-7)))
        reads = (_seconds(chip) + self.t0 + self.t_read) / (2 * self.t_read)
        spread = tf.cast(self.read_scale * tf.sqrt(tf.math.log(reads)), target.dtype)
        return then, tf.maximum(now * (1 + tf.minimum(q, 0.2) * spread * z_read), 0)


_WAN_FIRST = (0.348, 16.030, -43.853, 45.393, -16.815)
# By time, the deviation as a polynomial in g / 40.
_WAN = {
    0.0: _WAN_FIRST,
    1.0: _WAN_FIRST,
    86_400.0: (0.701, 22.086, -50.773, 47.095, -16.458),
    172_800.0: (0.782, 20.274, -43.507, 37.062, -11.934),
}
_RANGES = {"wan2022": (0.0, 40.0), "milo2021": (50.0, 225.0)}


@register
@dataclasses.dataclass(frozen=True)
class ReRAM(_Measured):
    """Resistive memory. A cell with the target `g` holds `max(g + sigma * z, 0)`, and no drift.

    Args:
        fit: `"wan2022"` is aihwkit's fit to Wan et al., Nature 2022: 0 to 40 microsiemens, with
            `sigma` a quartic in `g` that grows with time. `"milo2021"` is CrossSim's fit to Milo et
            al., IRPS 2021: 50 to 225 microsiemens, with `sigma = 4.782321 - 0.009107 * g`.
        time: Seconds since programming. The first fit was measured at 0 or 1, 86,400 and 172,800,
            and the second at 0. Any other time is an error.
        seed: Which chip this is. With None, each layer draws its own and keeps it in its config.

    Example:

    >>> device = tso.puma.ReRAM("milo2021")
    >>> device.g_max / device.g_min
    4.5
    """

    _KIND = "reram"

    fit: str = "wan2022"
    time: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        arguments.choice("fit", self.fit, _RANGES)
        self._check_chip()
        if self.time not in (times := list(_WAN) if self.fit == "wan2022" else [0.0]):
            raise ValueError(
                f"`time` must be one at which {self.fit!r} was measured "
                f"({', '.join(f'{it:g}' for it in times)}), got {self.time:g}."
            )

    @property
    def g_min(self) -> float:
        """The lowest target."""
        return _RANGES[self.fit][0]

    @property
    def g_max(self) -> float:
        """The highest target."""
        return _RANGES[self.fit][1]

    def _held(self, target: tf.Tensor, chip: Chip) -> Held:
        (z,) = chip.draws(target, "program")
        if self.fit == "milo2021":
            held = _programmed(target, 4.782321 - 0.009107 * target, z)
            return held, held
        row = tf.argmax(tf.cast(tf.equal(_seconds(chip), np.array(list(_WAN))), tf.int32))
        current = tf.unstack(tf.gather(np.array(list(_WAN.values())), row))
        first, last = (_polynomial(target / self.g_max, it) for it in (_WAN_FIRST, current))
        return _programmed(target, first, z), _programmed(target, last, z)


@register
@dataclasses.dataclass(frozen=True)
class MeasuredDevice(_Measured):
    """A device from a table of your own, which is interpolated linearly at each cell's target `g`.

        programmed = max(g + sigma * z, 0)
        held = programmed * ((time + t0) / t0) ** -abs(drift_mean + drift_std * z)

    Args:
        conductance: Two or more rising targets, in microsiemens. The ends are `g_min` and `g_max`.
        sigma: At each, the deviation of programming, in microsiemens.
        drift_mean: At each, the mean exponent of drift. None is 0.
        drift_std: At each, its deviation between cells. None is 0.
        t0: Seconds from the last pulse to the first read.
        time: Seconds since programming. `set_time` changes it in a model.
        seed: Which chip this is. With None, each layer draws its own and keeps it in its config.

    Example:

    >>> tso.puma.MeasuredDevice([0, 10, 30], sigma=[0.2, 1, 0.6]).g_max
    30.0
    """

    _KIND = "measured"

    conductance: Sequence[float]
    sigma: Sequence[float]
    drift_mean: Sequence[float] | None = None
    drift_std: Sequence[float] | None = None
    t0: float = 20.0
    time: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_field(self, "conductance", _column)
        points = self.conductance
        if len(points) < 2 or any(a >= b for a, b in itertools.pairwise(points)):
            raise ValueError(f"`conductance` must be two or more values that rise, got {points}.")
        for name in ("sigma", "drift_mean", "drift_std"):
            check_field(self, name, _column, name != "sigma", length=len(points))
        check_field(self, "t0", arguments.number, above=0)
        self._check_chip()

    @property
    def g_min(self) -> float:
        """The lowest target."""
        return self.conductance[0]

    @property
    def g_max(self) -> float:
        """The highest target."""
        return self.conductance[-1]

    def _held(self, target: tf.Tensor, chip: Chip) -> Held:
        points = np.array(self.conductance, target.dtype.name)
        found = tf.searchsorted(points[:-1], tf.reshape(target, [-1]), side="right")
        segment = tf.reshape(tf.maximum(found - 1, 0), target.shape)
        beyond = target - tf.gather(points, segment)

        def at_target(column: Sequence[float] | None) -> tf.Tensor:
            values = np.array(column or [0] * len(points), points.dtype)
            slopes = np.diff(values) / np.diff(points)
            return tf.gather(values, segment) + beyond * tf.gather(slopes, segment)

        z_program, z_drift = chip.draws(target, "program", "drift")
        then = _programmed(target, at_target(self.sigma), z_program)
        if chip.is_fresh:
            return then, then
        exponent = tf.abs(at_target(self.drift_mean) + at_target(self.drift_std) * z_drift)
        return then, _drifted(then, exponent, chip, self.t0)


def _column(name: str, values: Any, length: int | None = None) -> tuple[float, ...]:
    if np.ndim(values) != 1:
        raise TypeError(f"`{name}` must be a list of numbers, got {values!r}.")
    if length not in (None, len(values)):
        raise ValueError(
            f"`{name}` needs {length} values, as `conductance` has, got {len(values)}."
        )
    return tuple(arguments.number(name, it, at_least=0) for it in values)


MEASURED = (PCM, ReRAM, MeasuredDevice)
Measured = PCM | ReRAM | MeasuredDevice
