"""The description of an analog tile."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim.puma._analog.wires import Wires
from tf_sparse_optim.puma._crossbar.aware import HardwareAware
from tf_sparse_optim.puma._crossbar.config import check_shared_fields
from tf_sparse_optim.puma._crossbar.devices import MEASURED, PCM, Measured
from tf_sparse_optim.puma._crossbar.fields import Described, check_field, check_part, part_from

_DEFAULT_DEVICE = PCM()


@register
@dataclasses.dataclass(frozen=True)
class AnalogTile(Described):
    """An array that holds each weight as one conductance, or one pair. The defaults are Rasch's.

    It goes wherever a `Crossbar` does. The inputs are cut into near-equal tiles of at most `rows`.
    With `Q(v, b, bits)` clipping to `-b .. b` and rounding to `2**bits - 1` levels, each tile does

        w = what the cells hold of kernel / scale,    scale = max(abs(kernel)) of each column
        u = Q(x / range, 1, input_bits)
        s = u @ w - drop + z * sqrt(output_noise**2 + weight_noise**2 * (u**2 @ abs(w)))
        y = Q(s, output_bound, adc_bits) * factor * scale * range

    where `z` is a new standard normal for every output, and `factor` compensates drift. Tiles and
    bias add in float. Gradients are straight-through, by the weights that the cells amount to, and
    zero for clipped inputs.

    Args:
        rows: Inputs of one array.
        cols: Outputs of one array. It matters only to the cost and to `wires`.
        input_bits: Bits of an input, with its sign. None does not round.
        adc_bits: Bits of an output, with its sign. None does not round.
        input_range: The largest magnitude of an input. None is each example's own.
        output_bound: The ADC's range, in full inputs times full weights. None needs
            `adc_bits=None`.
        output_noise: Deviation of each output, in the same unit.
        weight_noise: Deviation of a full weight, new for every product.
        column_scales: False gives each tile one scale.
        device: A `PCM`, `ReRAM` or `MeasuredDevice`. None is ideal, from 0 to 25 microsiemens.
        compensation: `factor` is the sum of `abs(w)` just after programming over that sum now: for
            each tile if `"global"`, for each `"column"`, or 1 if None.
        ir_drop: A wire segment's resistance times the top conductance, in Rasch's model of `drop`,
            which holds while that is small.
        wires: A `Wires`, which replaces `ir_drop` with the circuit.
        mapping: `"differential"` puts a weight on one cell of a pair, by its sign. `"offset"` has
            one cell, with zero at mid-range, and subtracts that digitally; `"unit_column"`
            subtracts a column of zeros. These two have larger sums, and need `calibrate`.
        training: A `HardwareAware`, for a fresh chip in each step. None trains on this one.
        range_per: As in `Crossbar`.
        row_order: As in `Crossbar`.

    Example:

    >>> tile = tso.puma.AnalogTile(device=None, output_noise=0, weight_noise=0, ir_drop=0)
    >>> layer = tso.puma.Dense(1, kernel_initializer="ones", crossbar=tile)
    >>> round(float(layer(tf.constant([[1.0, 0.5]]))[0, 0]), 4)  # 19 steps of 10 / 127.
    1.4961

    Paper: Rasch et al., Nature Communications 14, 5282 (2023).
    """

    _KIND = "analog"

    rows: int = 512
    cols: int = 512
    input_bits: int | None = 8
    adc_bits: int | None = 8
    input_range: float | None = None
    output_bound: float | None = 10.0
    output_noise: float = 0.04
    weight_noise: float = 0.0175
    column_scales: bool = True
    device: Measured | None = _DEFAULT_DEVICE
    compensation: str | None = "global"
    ir_drop: float = 1.75e-6
    wires: Wires | None = None
    mapping: str = "differential"
    training: HardwareAware | None = None
    range_per: str = "example"
    row_order: str = "channels_last"

    def __post_init__(self) -> None:
        check_shared_fields(self)
        hint = "One is the sign. Pass None not to round."
        for name in ("input_bits", "adc_bits"):
            check_field(self, name, arguments.integer, True, at_least=2, at_most=32, hint=hint)
        check_field(self, "output_bound", arguments.number, True, at_least=1e-20, at_most=1e20)
        if self.output_bound is None and self.adc_bits is not None:
            raise ValueError("`output_bound=None` needs `adc_bits=None`: levels need a range.")
        for name in ("output_noise", "weight_noise", "ir_drop"):
            check_field(self, name, arguments.number, at_least=0)
        check_field(self, "column_scales", arguments.flag)
        check_part("device", self.device, *MEASURED)
        check_part("wires", self.wires, Wires)
        arguments.choice("mapping", self.mapping, ("differential", "offset", "unit_column"))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "AnalogTile":
        """The inverse of `get_config`."""
        classes = {"device": MEASURED, "wires": [Wires], "training": [HardwareAware]}
        parts = {key: part_from(config[key], *classes[key]) for key in classes if key in config}
        return super().from_config({**config, **parts})
