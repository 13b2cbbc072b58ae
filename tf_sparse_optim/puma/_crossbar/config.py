"""The description of the hardware."""

import dataclasses
import math
import random
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim.puma._crossbar.aware import HardwareAware
from tf_sparse_optim.puma._crossbar.chip import NORMAL_UNIT, Chip
from tf_sparse_optim.puma._crossbar.devices import COMPENSATIONS, MEASURED, Measured
from tf_sparse_optim.puma._crossbar.fields import check_field, check_part, part_from


@register
@dataclasses.dataclass(frozen=True)
class Device:
    """Imperfect cells.

    A cell that should hold `g` of its full scale holds
    `clip(clip(g + program_noise * z) * age**-drift_exponent)`, where `z` is standard normal and
    `clip` keeps it from 0 to 1. A stuck cell holds 0 or 1 whatever it is asked, and does not drift.

    Args:
        program_noise: Standard deviation of a cell's error, as a fraction of its full scale.
            Fixed by the seed.
        read_noise: The same, but new on every cycle. It is drawn for each column, with the
            variance of the sum.
        stuck_off: Fraction of all cells that hold 0. Fixed by the seed.
        stuck_on: Fraction of all cells that hold their full scale. Fixed by the seed.
        drift_exponent: How fast conductances decay.
        age: Time since programming, in units of the time at which the cells were right.
        seed: Which chip this is, from 0 to `2**32 - 1`. With None, each layer draws its own and
            keeps it in its config.

    Example:

    >>> chip = tso.puma.Crossbar(device=tso.puma.Device(program_noise=0.05, seed=1))
    >>> x, w = np.full((1, 64), 1000), np.full((64, 1), 1000)
    >>> first, again = (tso.puma.integer_matmul(x, w, chip).numpy().item() for _ in range(2))
    >>> first == again, first == 64 * 1000 * 1000
    (True, False)
    """

    program_noise: float = 0.0
    read_noise: float = 0.0
    stuck_off: float = 0.0
    stuck_on: float = 0.0
    drift_exponent: float = 0.0
    age: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in ("program_noise", "read_noise", "stuck_off", "stuck_on"):
            check_field(
                self, name, arguments.number, at_least=0, at_most=1, hint="It is a fraction."
            )
        check_field(self, "drift_exponent", arguments.number, at_least=0, at_most=1)
        check_field(self, "age", arguments.number, at_least=1e-6)
        check_field(self, "seed", arguments.integer, optional=True, at_least=0, at_most=2**32 - 1)
        arguments.number("stuck_off + stuck_on", self.stuck_off + self.stuck_on, at_most=1)

    def get_config(self) -> dict[str, Any]:
        """The fields, as JSON can hold them."""
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Device":
        """The inverse of `get_config`."""
        return cls(**config)


@register
@dataclasses.dataclass(frozen=True)
class Crossbar:
    """A memristor crossbar accelerator. The defaults are PUMA's.

    It is frozen: `dataclasses.replace(crossbar, adc_bits=6)` makes a variant. `integer_matmul`
    defines the arithmetic. A config whose sums could overflow is refused.

    Args:
        rows: Inputs of one array. Longer vectors are cut into tiles.
        cols: Outputs of one array. It changes the cost, never a result.
        weight_bits: Bits of a weight, with its sign.
        input_bits: Bits of an input, with its sign.
        cell_bits: Bits that one cell holds.
        dac_bits: Input bits applied in a cycle.
        adc_bits: Bits of the ADC. None never clips, and with `adc_step=1` does not round the sums
            of imperfect cells: only their total is rounded.
        adc_step: Units of a column's sum for each level of the ADC, a whole number.
        weight_range: The largest magnitude of a weight. None is the kernel's own.
        input_range: The largest magnitude of an input. None is each example's own, so that no
            example depends on its batch.
        device: The flaws of the cells: a `Device`, or a `PCM`, `ReRAM` or `MeasuredDevice`, whose
            range the levels divide evenly. None is ideal.
        range_per: Whose own range `input_range=None` is: each `"example"`'s, or each input
            `"vector"`'s, so that no token of a sequence depends on later ones.
        fill_from: Where a weight's bits go when they do not fill its slices. From the `"bottom"`
            the top slice holds the remainder; from the `"top"` it is full.
        row_order: How a convolution's kernel is unrolled. `"channels_last"` is height, width,
            channel; `"channels_first"` is channel, height, width, as in the PUMA authors' model.
        compensation: Of a measured device's drift, as in `AnalogTile`. Each slice of each array
            has its own factor, after the ADC.
        training: A `HardwareAware`, for a fresh chip in each step. None trains on this one.

    Example:

    >>> crossbar = tso.puma.Crossbar(adc_bits=6)
    >>> tso.puma.Crossbar.from_config(crossbar.get_config()) == crossbar
    True

    Paper: Ankit et al., "PUMA", 2019, arXiv:1901.10351.
    """

    rows: int = 128
    cols: int = 128
    weight_bits: int = 16
    input_bits: int = 16
    cell_bits: int = 2
    dac_bits: int = 1
    adc_bits: int | None = 8
    adc_step: int = 1
    weight_range: float | None = None
    input_range: float | None = None
    device: Device | Measured | None = None
    range_per: str = "example"
    fill_from: str = "bottom"
    row_order: str = "channels_last"
    compensation: str | None = None
    training: HardwareAware | None = None

    def __post_init__(self) -> None:
        check_shared_fields(self)
        for name in ("weight_bits", "input_bits"):
            check_field(
                self, name, arguments.integer, at_least=2, at_most=32, hint="One is the sign."
            )
        for name in ("cell_bits", "dac_bits"):
            check_field(self, name, arguments.integer, at_least=1, at_most=16)
        hint = "Pass None for a lossless converter."
        check_field(self, "adc_bits", arguments.integer, True, at_least=1, at_most=32, hint=hint)
        check_field(self, "adc_step", arguments.integer, at_least=1, at_most=2**32)
        check_field(self, "weight_range", arguments.number, True, **_RANGE)
        check_part("device", self.device, Device, *MEASURED)
        if self.compensation and isinstance(self.device, Device):
            raise ValueError("`compensation` needs a PCM, ReRAM or MeasuredDevice, got a Device.")
        arguments.choice("fill_from", self.fill_from, ("bottom", "top"))
        form = Format(self)
        form.check_overflow(self.rows)
        is_noisy = form.program_noise or form.read_noise or form.stuck > form.stuck_off
        if (is_noisy or form.measured) and 2 * form.top_slice_bits < self.cell_bits:
            warnings.warn(
                f"With `weight_bits={self.weight_bits}` the top slice holds {form.top_slice_bits} "
                f"of a cell's {self.cell_bits} bits, but has a whole cell's noise, which then "
                f"weighs {2 ** (self.cell_bits - form.top_slice_bits)} times as much. Pass "
                '`fill_from="top"`, or a `cell_bits` that divides `weight_bits - 1`.',
                stacklevel=3,
            )

    def get_config(self) -> dict[str, Any]:
        """The fields, as JSON can hold them."""
        config = {**dataclasses.asdict(self), "device": self.device and self.device.get_config()}
        for name in ("compensation", "training"):  # Unused, they leave a config as it was released.
            if config[name] is None:
                del config[name]
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Crossbar":
        """The inverse of `get_config`."""
        device = part_from(config.get("device"), Device, *MEASURED)
        training = part_from(config.get("training"), HardwareAware)
        return cls(**{**config, "device": device, "training": training})


_RANGE = {"at_least": 1e-30, "at_most": 1e30}


def check_shared_fields(design: Any) -> None:
    """Those that a `Crossbar` and an `AnalogTile` both have."""
    for name in ("rows", "cols"):
        check_field(design, name, arguments.integer, at_least=1, at_most=2**16)
    check_field(design, "input_range", arguments.number, True, **_RANGE)
    arguments.choice("range_per", design.range_per, ("example", "vector"))
    arguments.choice("row_order", design.row_order, ("channels_last", "channels_first"))
    arguments.choice("compensation", design.compensation, COMPENSATIONS)
    check_part("training", design.training, HardwareAware)


def as_crossbar(crossbar: Any, name: str = "crossbar") -> Crossbar:
    """The argument as a `Crossbar`: None is the default one."""
    if not isinstance(crossbar, Crossbar | None):
        raise TypeError(f"`{name}` must be a tso.puma.Crossbar, got {crossbar!r}.")
    return crossbar or Crossbar()


D = TypeVar("D", bound=Any)  # A design of either kind.


def with_device(design: D, **changes: Any) -> D:
    """The same design on another chip, or at another time."""
    return dataclasses.replace(design, device=dataclasses.replace(design.device, **changes))


def seeded(design: D) -> D:
    """One particular chip. `keras.utils.set_random_seed` governs the draw."""
    if design.device is None or design.device.seed is not None:
        return design
    return with_device(design, seed=random.getrandbits(32))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def top_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


class Format:
    """The numbers that follow from a `Crossbar`. Both paths compute from these.

    A plane is one slice of one array: `2s` is slice `s` of the positive array, `2s + 1` of the
    negative one. Conductances are integers, `2**fraction_bits` to a level, so sums are exact.
    """

    def __init__(self, crossbar: Crossbar, chip: Chip | None = None) -> None:
        self.crossbar, self.chip = crossbar, chip or Chip.of(crossbar.device)
        self.slices = ceil_div(crossbar.weight_bits - 1, crossbar.cell_bits)
        self.planes = 2 * self.slices
        spare_bits = self.slices * crossbar.cell_bits - (crossbar.weight_bits - 1)
        # Cells hold a weight's code times 2**weight_shift.
        self.weight_shift = spare_bits if crossbar.fill_from == "top" else 0
        self.top_slice_bits = crossbar.cell_bits - spare_bits + self.weight_shift
        self.twos_complement = crossbar.dac_bits == 1
        self.pass_cycles = ceil_div(crossbar.input_bits - 1, crossbar.dac_bits)
        self.cycles = crossbar.input_bits if self.twos_complement else 2 * self.pass_cycles
        self.top_cell = 2**crossbar.cell_bits - 1
        self.top_digit = 2**crossbar.dac_bits - 1
        self.adc_top = 2**62 if crossbar.adc_bits is None else 2**crossbar.adc_bits - 1

        self.measured = crossbar.device if isinstance(crossbar.device, MEASURED) else None
        device = crossbar.device if isinstance(crossbar.device, Device) else None
        self.drift = device.age**-device.drift_exponent if device else 1.0
        self.ideal = device is None or not (
            device.program_noise
            or device.read_noise
            or device.stuck_off
            or device.stuck_on
            or self.drift != 1
        )
        self.fraction_bits = 0 if self.ideal else max(16 - crossbar.cell_bits, 4)
        self.full_scale = self.top_cell << self.fraction_bits
        # Bits below a level that sums keep, where only their total is rounded.
        self.is_unrounded = crossbar.adc_bits is None and crossbar.adc_step == 1
        self.kept_bits = self.fraction_bits if self.is_unrounded else 0
        self.divisor = crossbar.adc_step << self.fraction_bits >> self.kept_bits
        self.program_noise = device.program_noise * self.full_scale / NORMAL_UNIT if device else 0.0
        self.read_noise = device.read_noise * self.full_scale if device else 0.0
        self.stuck_off = round(device.stuck_off * 2**32) if device else 0
        self.stuck = round((device.stuck_off + device.stuck_on) * 2**32) if device else 0

    @property
    def only_clips(self) -> bool:
        """Whether a sum within the ADC's range comes back unchanged."""
        return self.ideal and not self.measured and self.crossbar.adc_step == 1

    def lossless(self, rows: int) -> bool:
        """Whether every sum of `rows` cells comes back unchanged, whatever the weights."""
        return self.only_clips and rows * self.top_cell * self.top_digit <= self.adc_top

    def check_overflow(self, inputs: int) -> None:
        """Refuses a product over `inputs` rows unless float64 holds a tile and int64 the whole."""
        c = self.crossbar
        if (held_bits := c.weight_bits + self.weight_shift) > 32:
            raise ValueError(
                f'With `fill_from="top"`, `weight_bits` ({c.weight_bits}) is rounded up to whole '
                f"`cell_bits` ({c.cell_bits}) and a sign. That is {held_bits}, and the limit is 32."
            )
        # The native path rounds a sum by adding 1.5 * 2**52, so an unrounded one needs two spare.
        sum_bits = c.cell_bits + self.fraction_bits + c.dac_bits + 2 * bool(self.kept_bits)
        tile_bits = math.log2(c.rows) + max(held_bits + c.input_bits - 2, sum_bits)
        if tile_bits > 53:
            raise ValueError(
                f"A tile's sum could need {math.ceil(tile_bits)} bits, and the limit is 53. Lower "
                f"`weight_bits` ({c.weight_bits}), `input_bits` ({c.input_bits}) or `rows` "
                f"({c.rows})."
            )
        streamed = c.input_bits if self.twos_complement else self.pass_cycles * c.dac_bits
        # Rounding at most doubles a sum, and read noise stays within 9 standard deviations.
        margin = 1 if self.only_clips else 2 * (1 + 9 * self.read_noise / self.full_scale)
        bits = math.log2(max(inputs, 1) * margin) + streamed + self.slices * c.cell_bits
        if self.kept_bits:  # A plane of one tile is summed with its fractions.
            rows = min(max(inputs, 1), c.rows)
            bits = max(bits, math.log2(rows * margin) + streamed + c.cell_bits + self.kept_bits)
        if bits > 63:
            raise ValueError(
                f"A sum over {inputs} inputs could need {math.ceil(bits)} bits, and the limit is "
                f"63. Lower `weight_bits` ({c.weight_bits}) or `input_bits` ({c.input_bits}), "
                f"which are rounded up to whole `cell_bits` ({c.cell_bits}) and `dac_bits` "
                f"({c.dac_bits})."
            )
