"""The numbers that follow from a `Crossbar`. Both paths compute from these."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tf_sparse_optim.puma._crossbar.config import Crossbar

# One standard deviation, in the table of normal quantiles.
NORMAL_UNIT = 4096


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def top_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


class Format:
    """A plane is one slice of one array: `2s` is slice `s` of the positive array, `2s + 1` of the
    negative one. Conductances are integers, `2**fraction_bits` to a level, so sums are exact.
    """

    def __init__(self, crossbar: "Crossbar") -> None:
        self.crossbar = crossbar
        self.slices = ceil_div(crossbar.weight_bits - 1, crossbar.cell_bits)
        self.planes = 2 * self.slices
        self.twos_complement = crossbar.dac_bits == 1
        self.pass_cycles = ceil_div(crossbar.input_bits - 1, crossbar.dac_bits)
        self.cycles = crossbar.input_bits if self.twos_complement else 2 * self.pass_cycles
        self.top_cell = 2**crossbar.cell_bits - 1
        self.top_digit = 2**crossbar.dac_bits - 1
        self.adc_top = 2**62 if crossbar.adc_bits is None else 2**crossbar.adc_bits - 1

        device = crossbar.device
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
        self.divisor = crossbar.adc_step << self.fraction_bits
        self.program_noise = device.program_noise * self.full_scale / NORMAL_UNIT if device else 0.0
        self.read_noise = device.read_noise * self.full_scale if device else 0.0
        self.stuck_off = round(device.stuck_off * 2**32) if device else 0
        self.stuck = round((device.stuck_off + device.stuck_on) * 2**32) if device else 0
        self.chip_seed = (device.seed or 0) if device else 0

    @property
    def only_clips(self) -> bool:
        """Whether a sum within the ADC's range comes back unchanged."""
        return self.ideal and self.crossbar.adc_step == 1

    def lossless(self, rows: int) -> bool:
        """Whether every sum of `rows` cells comes back unchanged, whatever the weights."""
        return self.only_clips and rows * self.top_cell * self.top_digit <= self.adc_top

    def check_overflow(self, inputs: int) -> None:
        """Refuses a product over `inputs` rows unless float64 holds a tile and int64 the whole."""
        c = self.crossbar
        tile_bits = math.log2(c.rows) + max(
            c.weight_bits + c.input_bits - 2, c.cell_bits + self.fraction_bits + c.dac_bits
        )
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
        if bits > 63:
            raise ValueError(
                f"A sum over {inputs} inputs could need {math.ceil(bits)} bits, and the limit is "
                f"63. Lower `weight_bits` ({c.weight_bits}) or `input_bits` ({c.input_bits}), "
                f"which are rounded up to whole `cell_bits` ({c.cell_bits}) and `dac_bits` "
                f"({c.dac_bits})."
            )
