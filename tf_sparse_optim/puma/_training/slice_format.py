"""How weights are cut into slices."""

import dataclasses
import numbers
import random
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import choice, integer, number, optional
from tf_sparse_optim._host.distribute.variables import on_mirrored_workers

# Within these, a unit and all that the slices can hold are normal float32 numbers.
LEAST_RANGE, MOST_RANGE = 2.0**-64, 2.0**64


@dataclasses.dataclass(frozen=True)
class SliceFormat:
    """The arguments that `SlicedWeights` and `SlicedTraining` share, with each slice's width."""

    slice_bits: tuple[int, ...]
    precision: int
    digit_bits: int
    weight_range: float | None
    rounding: str

    @classmethod
    def checked(
        cls, slice_bits: Any, precision: int, digit_bits: int, weight_range: Any, rounding: str
    ) -> "SliceFormat":
        precision = integer("precision", precision, at_least=2, at_most=32)
        digit_bits = integer("digit_bits", digit_bits, at_least=1)
        count, rest = divmod(precision, digit_bits)
        if rest:
            raise ValueError(
                f"`digit_bits` must divide `precision`, got {digit_bits} and {precision}."
            )
        if isinstance(slice_bits, numbers.Number | str) or not isinstance(slice_bits, Iterable):
            slice_bits = [slice_bits] * count
        hint = f"A slice holds a digit of `digit_bits={digit_bits}`, and has at most 32 bits."
        widths = tuple(
            integer("slice_bits", bits, at_least=digit_bits, at_most=32, hint=hint)
            for bits in slice_bits
        )
        if len(widths) != count:
            raise ValueError(
                f"`slice_bits` must be one number, or `precision / digit_bits` = {count} numbers "
                f"with the least significant first, got {len(widths)}."
            )
        return cls(
            widths,
            precision,
            digit_bits,
            optional(
                number, "weight_range", weight_range, at_least=LEAST_RANGE, at_most=MOST_RANGE
            ),
            choice("rounding", rounding, ("stochastic", "nearest")),
        )

    @property
    def dtypes(self) -> list[tf.DType]:
        return [tf.int8 if b <= 8 else tf.int16 if b <= 16 else tf.int32 for b in self.slice_bits]

    @property
    def sum_dtype(self) -> tf.DType:
        """Holds the slices' value, also with `offset` or an update added."""
        reach = sum(2 ** (bits - 1 + shift) for bits, shift in zip(self.slice_bits, self.shifts))
        return tf.int32 if reach + 2**self.precision < 2**31 else tf.int64

    @property
    def limits(self) -> list[tuple[int, int]]:
        return [(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in self.slice_bits]

    @property
    def shifts(self) -> range:
        return range(0, self.precision, self.digit_bits)

    @property
    def offset(self) -> int:
        """Added to a value, it turns centred digits into plain ones."""
        return sum(2 ** (shift - 1) for shift in self.shifts[1:])

    @property
    def counters(self) -> int:
        """Each slice's clipped updates; then updates, NaNs and overflows."""
        return len(self.slice_bits) + 3


def checked_seed(seed: int | None) -> int | None:
    return optional(integer, "seed", seed, at_least=0, at_most=2**63 - 1)


def first_stream(seed: int | None) -> int:
    """Where a seed's random streams begin. A float64 holds it, as a slot's initial value must."""
    if seed is None:
        # Workers would each draw another seed, and their weights would part.
        if on_mirrored_workers():
            return first_stream(0)
        return random.getrandbits(48)  # Follows `keras.utils.set_random_seed`.
    return random.Random(seed).getrandbits(48)
