"""What optimizers and wrappers have in common."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.adapter import HostOptimizer
from tf_sparse_optim._host.distribute import Pairs, copies, key_of, on_server
from tf_sparse_optim._host.fit import finalize_after_fit
from tf_sparse_optim._host.keras_api import path_of, raw
from tf_sparse_optim._host.sessions import one_op_in_sessions
from tf_sparse_optim._host.sharding import is_sharded, parts
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._host.supported import check_step
from tf_sparse_optim._host.turns import taking_turns
from tf_sparse_optim.ops._checks import integers
from tf_sparse_optim.ops._rows import Rows, end_sparse_access
from tf_sparse_optim.optimizers._core.gradient import Gradient, check_ids, collect


class Base(HostOptimizer):
    """Checks a step's gradients, and hands them to `_step`."""

    def _layout(self) -> list[Slot]:
        raise NotImplementedError

    def _step(self, gradients: list[Gradient]) -> None:
        """Takes and counts one step."""
        raise NotImplementedError

    def _moving_rows(self, gradient: Gradient) -> Rows:
        """The rows that the coming step may change: what a wrapper must attend to."""
        raise NotImplementedError

    def _checks_itself(self, gradients: list[Gradient]) -> bool:
        """Whether the step's first write is one native op, which checks all of its input."""
        return False

    def _is_fused(self, gradients: list[Gradient]) -> bool:
        """Whether only native ops write these variables, each under the variables' own locks."""
        return False

    def _adopt(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            dtype = raw(variable).dtype
            if not dtype.is_floating:
                raise TypeError(
                    f"'{path_of(variable)}' must be a float variable, got {dtype.name}."
                )

    def _apply_pairs(self, pairs: Pairs) -> None:
        gradients = collect(pairs)
        check_step([gradient.variable for gradient in gradients], self._counter)
        before = []
        if not self._checks_itself(gradients):
            # Waiting for the values too keeps a gather here from making the lookup copy its table.
            before = [g.values for g in gradients] + [c for g in gradients for c in g.checks()]
        with tf.control_dependencies(before), self._turn(gradients):
            self._step(gradients)
            for gradient in gradients:
                if gradient.is_sparse and not on_server(gradient.variable):
                    end_sparse_access(gradient.weights)

    def _turn(self, gradients: list[Gradient]) -> contextlib.AbstractContextManager[None]:
        shared = [gradient.variable for gradient in gradients if on_server(gradient.variable)]
        if not shared or self._is_fused(gradients):
            return contextlib.nullcontext()
        return taking_turns(shared[0], [gradient.values for gradient in gradients])

    def _finalize_after_fit(self) -> None:
        finalize_after_fit(self)

    def _warn_once(self, variable: Any, problem: str) -> None:
        message = f"{type(self).__name__}, on '{path_of(variable)}': {problem}"
        if message not in self._state.warned:
            self._state.warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _each_copy(self, variables: Sequence[Any] | None = None) -> Iterator[tuple[Any, Any]]:
        """For work outside a step: (a replica's copy of a variable, its slots by name)."""
        known = self._state.variables
        given = known.values() if variables is None else variables
        for variable in (part for table in given for part in parts(table)):
            if key_of(variable) in known:
                for index, copy in enumerate(copies(variable)):
                    with tf.device(copy.device):
                        yield copy, self._state.of_replica(index)

    def catch_up(self) -> None:
        """Brings every row of exact-mode tables and of lazy averages up to date, in one sweep.

        Reading or saving through Keras does so by itself. A custom loop calls this before it reads
        a table through raw ops, and before it sets weights whose past an average has yet to see.
        """

    @one_op_in_sessions
    def reset_slots(self, variable: Any = None, rows: Any = None) -> None:
        """Returns state to its initial values, NaNs included. Weights and `iterations` stay.

        Args:
            variable: Whose state to reset. None means that of all variables.
            rows: Ids of the rows of `variable` to reset. None means all rows.
        """
        known = self._state.variables
        if variable is not None and any(key_of(part) not in known for part in parts(variable)):
            raise ValueError(
                f"This optimizer has no state for '{path_of(variable)}': it was not built for that "
                "variable, or has not taken a step yet."
            )
        if rows is None:
            self._reset(None if variable is None else parts(variable), Rows())
            return
        if variable is None or not tuple(variable.shape):
            raise ValueError("`rows` needs a `variable` that has rows.")
        ids = tf.reshape(integers("rows", rows), [-1])
        with tf.control_dependencies([check_ids(ids, variable.shape[0], path_of(variable))]):
            ids = tf.identity(ids)
        for part in parts(variable):
            size = part.shape[0]
            self._reset(
                [part], Rows(ids[(ids >= 0) & (ids < size)] if is_sharded(variable) else ids)
            )
            ids -= size

    def _reset(self, variables: Sequence[Any] | None, rows: Rows) -> None:
        for weights, state in self._each_copy(variables):
            for slot in self._layout():
                if slot.per != "optimizer" and (held := state(slot.name, weights)) is not None:
                    fill = slot.initial([], held.dtype)
                    (Rows() if slot.per == "variable" else rows).fill(held, fill)

    def _arguments(self) -> list[str]:
        """The constructors' named arguments. Each is kept in the attribute of its name."""
        names = []
        for cls in type(self).__mro__:
            if cls.__module__.startswith("tf_sparse_optim.") and issubclass(cls, Base):
                parameters = inspect.signature(cls.__init__).parameters.values()
                names += [p.name for p in parameters if p.kind is not p.VAR_KEYWORD][1:]
                if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                    break
        return list(dict.fromkeys(names))
