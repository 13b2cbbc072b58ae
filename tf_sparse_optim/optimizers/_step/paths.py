"""Applies a rule to variables, with TensorFlow's ops or with the native ones."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.servers import near
from tf_sparse_optim._host.distribute.workers import split_of
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim._table.table import Missed, Writer
from tf_sparse_optim.ops._rounding import NARROW, stream_of
from tf_sparse_optim.ops._rows import Rows, across_row, finite_rows
from tf_sparse_optim.optimizers._rule import Descent, Rule, Scalars, Step
from tf_sparse_optim.optimizers._step import fused
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What is the same for all variables in one step."""

    rule: Rule
    scalars: Scalars
    decay: tf.Tensor | None  # The share of a weight that it takes, unless the rule has its own.
    skip_nonfinite: bool

    @property
    def drive(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.scalars.get("drive", 0.0), tf.float64)

    def stream(self, variable: tf.Variable, index: int) -> tf.Tensor | None:
        return stream_of(self.scalars["t"], index) if variable.dtype in NARROW else None

    def native_arguments(self) -> dict[str, Any]:
        scalars = {**self.scalars, "decayed_share": 0.0 if self.decay is None else self.decay}
        return {
            "scalars": tf.stack([tf.convert_to_tensor(v, tf.float64) for v in scalars.values()]),
            "scalar_names": list(scalars),
            "drive": self.drive,
            "rule": self.rule.kernel,
            "skip_nonfinite": self.skip_nonfinite,
        }


@dataclasses.dataclass(frozen=True)
class Target:
    """A gradient, and this replica's state for its variable."""

    gradient: Gradient
    route: Route
    slots: list[tf.Variable]
    touches: tf.Variable | None
    decays: bool
    ticket: tf.Tensor | int


def update(step: Prepared, targets: list[Target]) -> list[tf.Tensor]:
    """Takes the step. Returns counts of skipped rows, which are ready once it has been written."""
    skipped = []
    for target in (target for target in targets if not target.route.kernels):
        with near(target.gradient.variable):
            skipped.append(_of_all_shares(step, target, _update_with_tensorflow(step, target)))
    # One op takes all sparse gradients on a device, and one all dense ones. The dense wait for the
    # sparse, which may yet find a bad id.
    groups = fused.grouped(
        (target for target in targets if target.route.kernels),
        lambda t: (*t.gradient.place, t.route.coasting),
    )
    arguments = step.native_arguments() if groups else {}

    def natively(group: list[Target]) -> tf.Tensor:
        return _of_all_shares(step, group[0], _update_natively(arguments, group))

    sparse = [natively(group) for group in groups if group[0].gradient.is_sparse]
    with tf.control_dependencies(sparse):
        dense = [natively(group) for group in groups if not group[0].gradient.is_sparse]
    return skipped + sparse + dense


def _of_all_shares(step: Prepared, target: Target, skipped: tf.Tensor) -> tf.Tensor:
    split = split_of(target.gradient.variable) if step.skip_nonfinite else None
    return tf.reduce_sum(split.workers.gather(skipped[None])) if split else skipped


def _update_natively(arguments: dict[str, Any], targets: list[Target]) -> tf.Tensor:
    gradients, first = [target.gradient for target in targets], targets[0]
    states = []
    for target, gradient in zip(targets, gradients):
        slots = [slot for slot in (*target.slots, target.touches) if slot is not None]
        owner = target.route.coasts_for
        states.append(gradient.table.for_a_step(gradient.given_ids, gradient.touched, slots, owner))
    coasting = first.route.coasting or Coasting(())
    skipped = first.route.kernels.tso_apply(
        **fused.arguments(gradients, states),
        **arguments,
        decays=[int(target.decays) for target in targets],
        ticket=first.ticket,
        counted=first.touches is not None,
        exact=first.route.coasting is not None,
        mover=coasting.mover,
        scale=coasting.scale,
    )
    skipped.set_shape([])
    return skipped


def _update_with_tensorflow(step: Prepared, target: Target) -> tf.Tensor:
    gradient, missed = target.gradient.summed(), None
    if (owner := target.route.coasts_for) is not None:
        missed = Missed(
            owner, step.drive, step.decay if target.decays else tf.constant(0, tf.float64)
        )
    with gradient.table.updating(gradient.rows, gradient.values, missed) as table:
        return _apply_formula(step, dataclasses.replace(target, gradient=gradient), table)


def _apply_formula(step: Prepared, target: Target, table: Writer) -> tf.Tensor:
    gradient = target.gradient
    rows, g, weights = gradient.rows, gradient.values, gradient.weights
    rank, skipped, touches = weights.shape.rank, tf.constant(0, tf.int64), None
    if step.skip_nonfinite:
        finite = finite_rows(g)
        skipped = tf.math.count_nonzero(~finite)
        rows = rows.only(finite)
    if target.touches is not None:
        rows.write(target.touches, touches := rows.read(target.touches) + 1)
        touches = across_row(tf.cast(touches, tf.float64), rank)

    shared = [slot.shape.rank == 0 and rank > 0 for slot in target.slots]  # By all rows.
    slots = [
        Rows().read(slot) if is_shared else across_row(rows.read(slot, g.dtype), rank)
        for slot, is_shared in zip(target.slots, shared)
    ]
    scalars = {**step.scalars, "weight_decay": step.decay if target.decays else 0.0}
    formula, seen = step.rule.formula, Step(scalars, gradient, rows, touches)
    if isinstance(formula, Descent) and not target.decays and weights.dtype == g.dtype:
        amount, slots = formula.amount(g, slots, seen)
        table.subtract(rows, amount)
    else:
        w = table.read(rows, g.dtype)
        if target.decays and not step.rule.has_own_decay:
            w -= tf.cast(step.decay, g.dtype) * w
        w, slots = formula(w, g, slots, seen)
        table.write(rows, w, step.stream(weights, 0))
    for index, (slot, value) in enumerate(zip(target.slots, slots)):
        if shared[index]:
            Rows().write(slot, value)
        else:
            value = value if slot.shape.rank == rank else tf.reshape(value, [-1])
            rows.write(slot, value, step.stream(slot, 1 + index))
    return skipped
