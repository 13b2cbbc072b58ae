"""Training with the weights in bit slices."""

import dataclasses
import random
import re
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.distribute import is_shard, key_of, local, on_server
from tf_sparse_optim._host.keras_api import path_of, register
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim._host.state import Slot, working_dtype
from tf_sparse_optim._host.tracing import before_each_call, in_xla
from tf_sparse_optim.ops._rows import Rows, read
from tf_sparse_optim.optimizers._core.base import Base
from tf_sparse_optim.optimizers._core.gradient import Gradient
from tf_sparse_optim.optimizers._core.options import optional
from tf_sparse_optim.optimizers._core.pending import XLA_SWEEP, PendingRows
from tf_sparse_optim.optimizers._wrappers.wrapper import Wrapper
from tf_sparse_optim.puma._saturation import Statistics, warn_of_nans
from tf_sparse_optim.puma._slice_bank import Bank
from tf_sparse_optim.puma._slice_format import SliceFormat, checked_seed, first_stream
from tf_sparse_optim.puma._sliced_weights import SlicedWeights
from tf_sparse_optim.puma._write import WriteModel

_PANTHER = {"slice_bits": (5, 5, 5, 6, 6, 4, 4, 4), "precision": 32, "digit_bits": 4}


@dataclasses.dataclass(frozen=True)
class _Vector(Slot):
    length: int = 0

    def shape_for(self, variable: Any) -> tuple[int, ...]:
        return (self.length,)


@register
class SlicedTraining(Wrapper):
    """Trains as the PANTHER accelerator does: the weights are bit slices, updated without carries.

    In each step the inner optimizer proposes a change, `write` distorts it, and it goes into the
    variable's slices as in `SlicedWeights.update`. The variable is then set to their value. Once in
    `crs_every` steps the carries are resolved. Weights that someone else sets are written into the
    slices. With a sparse gradient, all this costs the touched rows.

    Args:
        optimizer: An optimizer, ours or stock, or its name.
        slice_bits: The width of all slices, or of each, least significant first.
        precision: Bits of a weight, with its sign. At most 32.
        digit_bits: Bits of an update that go to each slice.
        crs_every: The steps between two carry resolution steps. None is never.
        weight_range: A unit is `weight_range / 2**(precision - 1)`. None is, for each variable, the
            power of two at or above twice its largest weight (1 for zeros). A carry resolution step
            raises that as the weights grow, in one sweep of the variable.
        rounding: How a change becomes whole units: "stochastic", or "nearest" with ties to even.
        write: A `WriteModel`, whose limits are plus and minus the range. None is a perfect write.
        variables: Regular expressions, searched for in the variables' paths, that choose which are
            sliced. One that matches nothing is an error. None is those of rank 2 and more.
        seed: For rounding and write noise. None draws a seed, except under
            `MultiWorkerMirroredStrategy`, where workers must agree and it means 0. Either way it
            is saved with the state.
        name: The wrapper's name.

    Example:

    >>> w = tf.Variable([[0.0]], name="w")
    >>> optimizer = tso.puma.SlicedTraining(
    ...     tso.optimizers.SparseSGD(1.0), slice_bits=3, precision=4, weight_range=8
    ... )
    >>> for _ in range(2):
    ...     _ = optimizer.apply_gradients([(tf.constant([[-2.0]]), w)])
    >>> float(w[0, 0]), optimizer.statistics()["w"].saturation  # Slice 0 stops at 3.
    (3.0, (1.0, 0.0))

    Paper: Ankit et al., "PANTHER", 2019, arXiv:1912.11516.
    """

    def __init__(
        self,
        optimizer: Any,
        slice_bits: int | Sequence[int] = 6,
        precision: int = 16,
        digit_bits: int = 2,
        crs_every: int | None = 4,
        weight_range: float | None = None,
        rounding: str = "stochastic",
        write: WriteModel | None = None,
        variables: Sequence[str] | str | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        checked = SliceFormat.checked(slice_bits, precision, digit_bits, weight_range, rounding)
        if not isinstance(write, WriteModel | None):
            raise TypeError(f"`write` must be a tso.puma.WriteModel or None, got {write!r}.")
        period = optional(integer, "crs_every", crs_every, at_least=1, hint="None is never.")
        patterns, seed = _checked_patterns(variables), checked_seed(seed)
        super().__init__(optimizer, name)
        self.crs_every, self.write, self.seed = period, write, seed
        self._format, self._first_stream = checked, first_stream(seed)
        # Around Keras's tracking, which would wrap the containers.
        self.__dict__.update(dataclasses.asdict(checked), _patterns=patterns, _nans_reported={})

    @classmethod
    def panther(cls, optimizer: Any, **arguments: Any) -> "SlicedTraining":
        """PANTHER's own design, "44466555": 32 bits in 4-bit digits, in slices of 4 to 6 bits.

        Other arguments are the constructor's. `crs_every` counts steps, and the paper examples.
        """
        return cls(optimizer, **{**_PANTHER, **arguments})

    # State.

    def _is_sliced(self, variable: Any) -> bool:
        if self._patterns is None:
            return len(variable.shape) >= 2
        return any(re.search(pattern, path_of(variable)) for pattern in self._patterns)

    def _can_have_slices(self, variable: Any) -> bool:
        if self._is_sliced(variable) and (is_shard(variable) or on_server(variable)):
            raise ValueError(
                f"SlicedTraining cannot slice '{path_of(variable)}', which is sharded or on a "
                "parameter server: its slices need one range and one writer. Use whole variables, "
                "on one device or under MirroredStrategy or MultiWorkerMirroredStrategy, or leave "
                "it out with `variables`."
            )
        return self._is_sliced(variable)

    def _layout(self) -> list[Slot]:
        sliced, dtypes = self._can_have_slices, self._format.dtypes
        counters = {"per": "variable", "dtype": tf.int64, "length": self._format.counters}
        return [
            *(Slot(f"slice_{k}", dtype=dtype, only_for=sliced) for k, dtype in enumerate(dtypes)),
            Slot("range", per="variable", dtype=tf.float64, only_for=sliced),
            _Vector("counters", only_for=sliced, **counters),
            *(PendingRows.layout("unresolved", sliced) if self.crs_every else []),
            Slot("stream", per="optimizer", fill=self._first_stream, dtype=tf.int64),
        ]

    def _bank(self, variable: Any) -> Bank:
        slices = [self._state(f"slice_{k}", variable) for k in range(len(self.slice_bits))]
        others = self._state("range", variable), self._state("counters", variable)
        return Bank(self._format, path_of(variable), local(variable), slices, *others)

    def _has_slices(self, variable: Any) -> bool:
        return self._state.find("range", variable) is not None

    def _banks(self) -> dict[str, Bank]:
        refuse_sessions("Reading the statistics of slices")
        banks: dict[str, Bank] = {}
        for variable in filter(self._has_slices, self._state.variables.values()):
            path = path_of(variable)
            banks[f"{path}_{len(banks)}" if path in banks else path] = self._bank(variable)
        return banks

    def _unresolved(self, gradient: Gradient) -> PendingRows:
        return PendingRows(self._state, "unresolved", gradient.variable)

    # A step.

    def _next_step_resolves(self) -> tf.Tensor:
        return tf.equal((self._steps_taken() + 1) % self.crs_every, 0)

    def _moving_rows(self, gradient: Gradient) -> Rows:
        # A new range is left out: it moves the other rows by half a unit at most.
        rows = self._inner_rows(gradient)
        if self.crs_every and self._has_slices(gradient.variable):
            return self._unresolved(gradient).joined(rows, self._next_step_resolves())
        return rows

    def _check_choice(self) -> None:
        paths = [path_of(variable) for variable in self._state.variables.values()]
        for pattern in self._patterns or ():
            if not any(re.search(pattern, path) for path in paths):
                raise ValueError(f"The pattern {pattern!r} in `variables` matches none of {paths}.")
        if not any(map(self._has_slices, self._state.variables.values())):
            warnings.warn(
                f"SlicedTraining slices nothing, as none of {paths} has rank 2 or more. Choose "
                "some with `variables`.",
                stacklevel=2,
            )

    def _step(self, gradients: list[Gradient]) -> None:
        self._check_choice()
        before_each_call(self._finalize_after_fit)
        sliced = [gradient for gradient in gradients if self._has_slices(gradient.variable)]
        banks = [self._bank(gradient.variable) for gradient in sliced]
        moving = [self._inner_rows(gradient) for gradient in sliced]
        # The first write happens here. At build, a checkpoint may be only half restored.
        before = [bank.follow(rows) for bank, rows in zip(banks, moving)]
        step = self._steps_taken()
        resolves = self._next_step_resolves() if self.crs_every else None
        has_stepped = self._inner_step(gradients)

        places = {key: index for index, key in enumerate(self._state.variables)}
        for gradient, bank, rows, old in zip(sliced, banks, moving, before):
            salt = random.Random(places[key_of(gradient.variable)]).getrandbits(48)
            key, dtype = read(self._state("stream")) + salt, working_dtype(gradient.variable)
            old = tf.cast(old, dtype)
            change = rows.read(bank.weights, dtype) - old
            if self.write is not None:
                limit = read(bank.range)
                change = self.write.apply(old, change, -limit, limit, tf.stack([key, step]))
            bank.add(rows, change, key + step)
        if resolves is not None and sliced:
            self._resolve_if(resolves & has_stepped, sliced, moving)

    def _resolve_if(self, is_due: tf.Tensor, gradients: list[Gradient], moved: list[Rows]) -> None:
        for gradient, rows in zip(gradients, moved):
            if not rows.is_all and in_xla():
                self._warn_once(gradient.variable, XLA_SWEEP)
            self._unresolved(gradient).add(rows)

        def resolve() -> None:
            for gradient, last in zip(gradients, moved):
                self._bank(gradient.variable).resolve(self._unresolved(gradient).take(last))

        tf.cond(is_due, resolve, lambda: None)

    # Between steps.

    def statistics(self) -> dict[str, Statistics]:
        """What `SlicedWeights.statistics` gives, by the path of each sliced variable.

        It reads all slices and changes nothing. Before the optimizer is built it is empty.
        """
        return {path: bank.statistics() for path, bank in self._banks().items()}

    def sliced_weights(self, variable: Any) -> SlicedWeights:
        """A copy of a variable's slices, range and counts. Changing it does not affect training."""
        if not self._has_slices(variable):
            raise ValueError(
                f"'{path_of(variable)}' has no slices: `variables` leaves it out, or the optimizer "
                "has not been built for it."
            )
        return SlicedWeights._copy_of(self._bank(variable), self.seed or 0)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """What the inner optimizer does at the end of `fit`. It also warns of NaN updates."""
        super().finalize_variable_values(var_list)
        if tf.executing_eagerly():
            self._report_nans()

    def _report_nans(self) -> None:
        for path, bank in self._banks().items():
            count = bank.nan_updates()
            warn_of_nans(path, count - self._nans_reported.get(path, 0))
            self._nans_reported[path] = count

    def _reset(self, variables: Sequence[Any] | None, rows: Rows) -> None:
        # The slices are weights, so they stay. The base class refuses a stock optimizer.
        if isinstance(self.inner_optimizer, Base):
            self.inner_optimizer._reset(variables, rows)
        else:
            super()._reset(variables, rows)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {
            **super().get_config(),
            "slice_bits": list(self.slice_bits),
            "write": None if self.write is None else self.write.get_config(),
            "variables": None if self._patterns is None else list(self._patterns),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """The wrapper that `get_config` describes."""
        if isinstance(config.get("write"), dict):
            config = {**config, "write": WriteModel.from_config(config["write"])}
        return super().from_config(config, custom_objects)


def _checked_patterns(variables: Any) -> tuple[str, ...] | None:
    if variables is None:
        return None
    patterns = tuple(tf.nest.flatten(variables))
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            "`variables` must list patterns of variable paths, such as ['kernel'], "
            f"got {variables!r}."
        )
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"`variables` has a bad pattern, {pattern!r}: {error}.") from None
    return patterns
