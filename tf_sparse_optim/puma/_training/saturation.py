"""The statistics of sliced weights."""

import dataclasses
import warnings
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Exact counts, and the shares that follow from them. Slices come least significant first.

    Attributes:
        cells: How many weights there are.
        at_limit: For each slice, the cells that are at one of its limits now.
        clipped: For each slice, the updates so far that it could not take in full.
        updates: Changes of a cell so far that did not round to zero.
        nan_updates: Changes of a cell so far that were NaN, and were left out.
        overflows: How often a write or a carry resolution has saturated a cell's top slice.
    """

    cells: int
    at_limit: tuple[int, ...]
    clipped: tuple[int, ...]
    updates: int
    nan_updates: int
    overflows: int

    @property
    def saturation(self) -> tuple[float, ...]:
        """For each slice, the share of cells at a limit."""
        return tuple(count / max(self.cells, 1) for count in self.at_limit)

    @property
    def mean_saturation(self) -> float:
        """The same over all slices."""
        return sum(self.at_limit) / max(self.cells * len(self.at_limit), 1)

    @property
    def clipping(self) -> tuple[float, ...]:
        """For each slice, the share of updates that it clipped."""
        return tuple(count / max(self.updates, 1) for count in self.clipped)

    @property
    def mean_clipping(self) -> float:
        """The same over all slices."""
        return sum(self.clipped) / max(self.updates * len(self.clipped), 1)


def total(parts: Iterable[Statistics]) -> Statistics:
    cells, at_limit, clipped, *others = zip(*map(dataclasses.astuple, parts))
    per_slice = (tuple(map(sum, zip(*counts))) for counts in (at_limit, clipped))
    return Statistics(sum(cells), *per_slice, *map(sum, others))  # type: ignore[arg-type]


def since(earlier: Statistics, now: Statistics) -> Statistics:
    """`now`, with only what has been counted after `earlier`."""
    if now.updates < earlier.updates:  # An older checkpoint was loaded in between.
        return now
    return dataclasses.replace(
        now,
        clipped=tuple(a - b for a, b in zip(now.clipped, earlier.clipped)),
        updates=now.updates - earlier.updates,
        nan_updates=now.nan_updates - earlier.nan_updates,
        overflows=now.overflows - earlier.overflows,
    )


def warn_of_nans(name: str, count: int) -> None:
    if count > 0:
        warnings.warn(
            f"{count} updates of cells of '{name}' were NaN, and left their slices as they were.",
            RuntimeWarning,
            stacklevel=3,
        )
