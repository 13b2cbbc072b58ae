"""What an optimizer is, apart from Keras and from its options."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim.ops._rows import Rows, row_axes
from tf_sparse_optim.optimizers._settings import Number
from tf_sparse_optim.optimizers._step.gradient import Gradient

Scalars = dict[str, Number]
Tensors = list[tf.Tensor]
Updated = tuple[tf.Tensor, Tensors]  # The weights, and the slots.
Given = SimpleNamespace  # The hyperparameters by name and, in a step, `lr` and its number `t`.

TOUCHES = Slot("touches", per="row", dtype=tf.int64, is_stock=False)


class Step:
    """What a formula sees of a step. Each scalar is an attribute, in the rows' precision.

    Attributes:
        precise: The same scalars in float64.
        touches: For each row, as float64, the steps that have touched it, this one included.
            None unless the rule has the slot `TOUCHES`.
        variable: Whose rows these are.
    """

    def __init__(self, scalars: Scalars, gradient: Gradient, rows: Rows, touches: Any) -> None:
        self.precise, self.is_sparse, self.touches = Given(**scalars), gradient.is_sparse, touches
        self.variable, self._dtype, self._rows = gradient.variable, gradient.values.dtype, rows

    def __getattr__(self, name: str) -> Any:
        return self.narrowed(getattr(self.precise, name))

    def narrowed(self, value: Number) -> Any:
        return tf.cast(value, self._dtype) if tf.is_tensor(value) else value

    def one_minus(self, name: str) -> Any:
        """In float32, 1 - 0.999 would have four digits."""
        return self.narrowed(1 - getattr(self.precise, name))

    def row_mean(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(values, row_axes(values), keepdims=True)

    def touched(self, values: tf.Tensor) -> tf.Tensor:
        """With zeros in the rows that are only padding, or are skipped."""
        return self._rows.zero_others(values)

    def touched_sum(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.touched(values))

    def touched_mean(self, values: tf.Tensor) -> tf.Tensor:
        return self.touched_sum(values) / self.touched_sum(tf.ones_like(values))


def shrunk(w: tf.Tensor, rate: tf.Tensor, step: Step) -> tf.Tensor:
    """The proximal step for the penalties `step.l1` and `step.l2`."""
    limit = rate * step.l1
    return (w - tf.maximum(tf.minimum(w, limit), -limit)) / (1 + rate * step.l2)


@dataclasses.dataclass(frozen=True)
class Descent:
    """A formula that gives what to subtract from the weights. Their rows need not be gathered."""

    amount: Callable[[tf.Tensor, Tensors, Step], Updated]

    def __call__(self, w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        amount, slots = self.amount(g, slots, step)
        return w - amount, slots


@dataclasses.dataclass(frozen=True)
class Rule:
    """A pure function from weights, gradient and slots to weights and slots.

    Attributes:
        kernel: Its row body's name in custom_ops/optimizers/rules.cc, if it has one.
        slots: Their order is a file format. One that belongs to the optimizer is among the given
            numbers, and is set to the scalar of its name after each step.
        formula: Gets a whole variable or gathered rows, and cannot tell which.
        scalars: More numbers for a step, computed once and in float64. The formula and the row
            body take them, and the given ones, by name.
        coasting: For exact mode: how idle rows move, or why that has no closed form.
        whole_variable: Why, and with what cure, it cannot work on a shard.
        has_own_decay: Whether the formula applies `step.weight_decay`, in place of the usual decay.
        sweep: Why, and with what cure, it moves idle rows too.
    """

    kernel: str | None
    slots: Sequence[Slot]
    formula: Callable[[tf.Tensor, tf.Tensor, Tensors, Step], Updated]
    scalars: Callable[[Given], Mapping[str, Number]] = lambda given: {}
    coasting: Callable[[Given], Coasting] | str = "this rule has no closed form for idle rows"
    whole_variable: str | None = None
    has_own_decay: bool = False
    sweep: str | None = None

    @property
    def arrays(self) -> list[str]:
        """The names of the slots that `formula` takes."""
        return [s.name for s in self.slots if s.per != "optimizer" and s is not TOUCHES]


def kernel_name(rule: str, **variants: bool) -> str:
    """`kernel_name("adam", amsgrad=True, rowwise=False)` is "adam_amsgrad"."""
    return "_".join([rule, *(name for name, is_on in variants.items() if is_on)])
