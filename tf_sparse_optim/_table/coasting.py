"""Exact mode's mathematics: what a row does in the steps that do not touch it."""

import dataclasses
import functools
import math

import numpy as np

HISTORY = 16384  # Steps. A power of two.
_NEGLIGIBLE = 1e-8  # Coasting ends when a step is this share of the first.
_TOLERANCE = 1e-5  # Of each step, for steps above 1% of the first; below that, of that 1%.


@dataclasses.dataclass(frozen=True)
class Coasting:
    """How a rule acts on a zero gradient.

    Slot `s` is multiplied by `rates[s]`. Then the weights move by `drive * m`, divided by
    `sqrt(v) + epsilon` if there is a `v`. `drive` is one of the step's scalars.

    Attributes:
        rates: One for each slot.
        mover: Which slot is `m`, or -1 if the weights stay.
        scale: Which slot is `v`, or -1.
        epsilon: As above.
    """

    rates: tuple[float, ...]
    mover: int = -1
    scale: int = -1
    epsilon: float = 0.0

    @property
    def is_still(self) -> bool:
        return self.mover < 0 and all(rate == 1 for rate in self.rates)

    @property
    def _shrink(self) -> float:
        """The factor by which `sqrt(v)` falls in a step."""
        return 1.0 if self.scale < 0 else math.sqrt(self.rates[self.scale])

    @property
    def window(self) -> float:
        """For how many steps a row coasts. It is infinite if the steps do not shrink."""
        if self.mover < 0 or self.rates[self.mover] == 0:
            return 0
        if self.rates[self.mover] >= self._shrink:
            return math.inf
        return math.ceil(math.log(_NEGLIGIBLE) / math.log(self.rates[self.mover] / self._shrink))

    @functools.cached_property
    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """(nodes, terms): idle step `j` moves a row by `drive * m * sum(terms[j - 1] / (s * nodes
        + epsilon))`, for `m` and `s = sqrt(v)` as they were at the last touch.

        The true divisor is `s * r + epsilon`, with `r = shrink**j`. Interpolating `1 / (r + z)` in
        `r`, by rational functions that are also exact at `z = nodes`, has the relative error
        `B(r) * B(z)`, with `B(x) = prod((x - nodes) / (x + nodes))`. As `|B(z)| <= 1` for any
        `z = epsilon / s`, `|B(r)|` bounds each step's error, whatever the schedule and the
        gradients. Nodes are added where that bound is worst, until it is small enough.
        """
        ages = np.arange(1, int(self.window) + 1)
        if not len(ages):
            return np.ones(1), np.zeros((0, 1))
        r, momentum = self._shrink**ages, self.rates[self.mover] ** ages
        error = np.minimum(1.0, 100 * momentum / r)
        chosen: list[float] = []
        while not chosen or error.max() > _TOLERANCE:
            chosen.append(r[error.argmax()])
            error *= np.abs(r - chosen[-1]) / (r + chosen[-1])
        nodes, columns = np.array(chosen), []
        for k, node in enumerate(nodes):
            others = np.delete(nodes, k)
            ratios = (
                (r[:, None] - others) / (r[:, None] + others) * (node + others) / (node - others)
            )
            columns.append(momentum * 2 * node / (r + node) * ratios.prod(axis=1))
        return nodes, np.stack(columns, axis=1)
