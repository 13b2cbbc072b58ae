"""What a product costs, from the parts of a design."""

import dataclasses

from tf_sparse_optim._host import arguments
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, as_crossbar

_CELLS = 128 * 128  # Of the array that the constants describe.


@dataclasses.dataclass(frozen=True)
class Cost:
    """The power and area of a tile's parts, from which `summary` estimates any design's cost.

    A tile has `N = slices * arrays_per_slice` arrays, each with an ADC of `b` bits, an adder and
    `cols` sample-and-holds, and `rows` DACs in all. The ADC paces a pipeline of three stages. With
    `P` the power of all parts in mW, one product takes

        energy_nj = fit * P * (cycles + 2) * cols / 1000
        latency_ns = (cycles + 2) * cols * adc_ns * b / 8

    So energy charges 1 ns a conversion at any `b`, and `adc_scaling` scales the energy of one.
    `adc_bits=None` costs the fewest bits that cannot clip.

    The constants are those of the PUMA authors' simulator, with leakage. The formulas are our
    reconstruction, and the results are estimates.

    Args:
        arrays_per_slice: PUMA slices two's complement, into 1. `integer_matmul` simulates 2.
        adc_scaling: The ADC's power goes with `b / 8` if `"linear"`, as in that simulator, or with
            `2**(b - 8)` if `"exponential"`.
        array_mw: Of 128 x 128 cells. It goes with their number, as does the area.
        array_mm2: Likewise.
        dac_mw: Of one DAC, of any number of bits.
        dac_mm2: Likewise.
        hold_mw: Of one sample-and-hold.
        hold_mm2: Likewise.
        adc_mw: Of one ADC of 8 bits.
        adc_mm2: Of one ADC, of any number of bits.
        adc_ns: Of one conversion of 8 bits.
        adder_mw: Of one shift-and-add unit.
        adder_mm2: Likewise.
        fit: Scales the energy, so that PUMA's own design gets the 43.97 nJ quoted for it.

    Example:

    >>> cost, narrow = tso.puma.Cost(), tso.puma.Crossbar(adc_bits=4)
    >>> round(cost.energy_nj(), 2), round(cost.energy_nj(narrow), 2), cost.latency_ns(narrow)
    (43.97, 25.75, 1152.0)
    """

    arrays_per_slice: int = 1
    adc_scaling: str = "linear"
    array_mw: float = 0.3
    array_mm2: float = 2.5e-5
    dac_mw: float = 0.003897
    dac_mm2: float = 1.67e-7
    hold_mw: float = 9.7e-6
    hold_mm2: float = 3.906e-8
    adc_mw: float = 2.0
    adc_mm2: float = 1.2e-3
    adc_ns: float = 1.0
    adder_mw: float = 0.05
    adder_mm2: float = 6e-5
    fit: float = 0.9884

    def __post_init__(self) -> None:
        arguments.integer("arrays_per_slice", self.arrays_per_slice, at_least=1, at_most=2)
        arguments.choice("adc_scaling", self.adc_scaling, ("linear", "exponential"))
        for field in dataclasses.fields(self)[2:]:
            arguments.number(field.name, getattr(self, field.name), at_least=0)

    def _arrays(self, crossbar: Crossbar) -> int:
        return Format(crossbar).slices * self.arrays_per_slice

    def _of_tile(self, c: Crossbar, unit: str, adc_factor: float) -> float:
        array, dac, hold, adc, adder = (
            getattr(self, f"{part}_{unit}") for part in ("array", "dac", "hold", "adc", "adder")
        )
        each = array * c.rows * c.cols / _CELLS + hold * c.cols + adc * adc_factor + adder
        return self._arrays(c) * each + dac * c.rows

    def energy_nj(self, crossbar: Crossbar | None = None) -> float:
        """Of one product. None is `Crossbar()`."""
        c = as_crossbar(crossbar)
        factor = _adc_bits(c) / 8 if self.adc_scaling == "linear" else 2.0 ** (_adc_bits(c) - 8)
        return self.fit * self._of_tile(c, "mw", factor) * _conversions_in_turn(c) / 1000

    def latency_ns(self, crossbar: Crossbar | None = None) -> float:
        """Of one product."""
        c = as_crossbar(crossbar)
        return _conversions_in_turn(c) * self.adc_ns * _adc_bits(c) / 8

    def area_mm2(self, crossbar: Crossbar | None = None) -> float:
        """Of one tile."""
        return self._of_tile(as_crossbar(crossbar), "mm2", 1)


def _adc_bits(c: Crossbar) -> int:
    form = Format(c)
    top_level = round(c.rows * form.top_digit * form.top_cell / c.adc_step)
    return c.adc_bits or max(top_level.bit_length(), 1)


def _conversions_in_turn(c: Crossbar) -> int:
    return (Format(c).cycles + 2) * c.cols
