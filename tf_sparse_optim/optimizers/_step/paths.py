"""Applies a rule to variables, with TensorFlow's ops or with the native ones."""

import dataclasses
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.lock import locked
from tf_sparse_optim._host.distribute.servers import near
from tf_sparse_optim._table.ledger import Ledger
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._rounding import stream_of
from tf_sparse_optim.ops._rows import Rows, across_row, finite_rows, note_write
from tf_sparse_optim.optimizers._rule import Descent, Rule, Scalars, Step
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What is the same for all variables in one step."""

    rule: Rule
    scalars: Scalars
    decay: tf.Tensor | None  # The share of a weight that it takes, unless the rule has its own.
    skip_nonfinite: bool

    def native_arguments(self) -> dict[str, Any]:
        scalars = {**self.scalars, "decayed_share": 0.0 if self.decay is None else self.decay}
        return {
            "scalars": tf.stack([tf.convert_to_tensor(v, tf.float64) for v in scalars.values()]),
            "scalar_names": list(scalars),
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


def update(step: Prepared, targets: list[Target]) -> list[tf.Tensor]:
    """Takes the step. Returns counts of skipped rows, which are ready once it has been written."""
    skipped = []
    groups: dict[tuple[bool, str], list[Target]] = {}
    for target in targets:
        gradient, route = target.gradient, target.route
        if route.kernels and not route.ledger:
            groups.setdefault((gradient.is_sparse, gradient.weights.device), []).append(target)
            continue
        with near(gradient.variable):
            if route.ledger:
                skipped.append(_update_exactly(step, target, route.ledger))
            else:
                skipped.append(_update_with_tensorflow(step, target))
    # One op takes all sparse gradients on a device, and one all dense ones. The dense wait for the
    # sparse, which may yet find a bad id.
    arguments = step.native_arguments() if groups else {}
    sparse = [_update_natively(arguments, group) for key, group in groups.items() if key[0]]
    with tf.control_dependencies(sparse):
        dense = [_update_natively(arguments, group) for key, group in groups.items() if not key[0]]
    return skipped + sparse + dense


def _given_ids(gradient: Gradient) -> tf.Tensor | None:
    return gradient.rows.ids if gradient.bags is None else gradient.bags.ids


def _pooling(gradients: list[Gradient]) -> dict[str, Any]:
    """The ops' arguments for gradients that have a row for each bag."""
    pooled = [g.bags.for_an_op(g.values.dtype) for g in gradients if g.bags]
    return {
        "splits": [splits for splits, _ in pooled],
        "weights": [weights for _, weights in pooled],
        "pooling": [1 + g.bags.skips_zero if g.bags else 0 for g in gradients],
    }


def _update_natively(arguments: dict[str, Any], targets: list[Target]) -> tf.Tensor:
    gradients = [target.gradient for target in targets]
    state = [v for t in targets for v in (t.gradient.weights, *t.slots, t.touches) if v is not None]
    for gradient in gradients:
        note_write(gradient.weights, _given_ids(gradient))
    skipped = targets[0].route.kernels.tso_apply(
        state=[variable.handle for variable in state],
        gradients=[g.values for g in gradients],
        ids=[_given_ids(g) for g in gradients if g.is_sparse],
        **_pooling(gradients),
        names=[g.name for g in gradients],
        decays=[int(target.decays) for target in targets],
        counted=targets[0].touches is not None,
        threads=threads(),
        **arguments,
    )
    skipped.set_shape([])
    return skipped


def _update_exactly(step: Prepared, target: Target, ledger: Ledger) -> tf.Tensor:
    step, gradient = (
        step if target.decays else dataclasses.replace(step, decay=None),
        target.gradient,
    )
    drive = tf.convert_to_tensor(step.scalars.get("drive", 0.0), tf.float64)
    if ops := target.route.kernels:
        arguments = {**step.native_arguments(), "drive": drive, "gradient": gradient.values}
        arguments.update(pooling := _pooling([gradient]), pooling=pooling["pooling"][0])
        skipped = ledger.step_natively(ops, _given_ids(gradient), arguments)
        skipped.set_shape([])
        return skipped
    decay, ready = tf.zeros_like(drive) if step.decay is None else step.decay, [gradient.values]
    with tf.control_dependencies(ready), locked(gradient.variable, ready):
        return ledger.step(
            gradient.touched(), lambda: _update_with_tensorflow(step, target), drive, decay
        )


def _update_with_tensorflow(step: Prepared, target: Target) -> tf.Tensor:
    gradient = target.gradient.summed()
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
        rows.subtract(weights, amount)
    else:
        w = rows.read(weights, g.dtype)
        if target.decays and not step.rule.has_own_decay:
            w -= tf.cast(step.decay, g.dtype) * w
        w, slots = formula(w, g, slots, seen)
        _write(step, rows, weights, w, 0)
    for index, (slot, value) in enumerate(zip(target.slots, slots)):
        if shared[index]:
            Rows().write(slot, value)
        else:
            value = value if slot.shape.rank == rank else tf.reshape(value, [-1])
            _write(step, rows, slot, value, 1 + index)
    return skipped


def _write(step: Prepared, rows: Rows, variable: tf.Variable, value: tf.Tensor, index: int) -> None:
    is_narrow = variable.dtype == tf.bfloat16
    rows.write(variable, value, stream_of(step.scalars["t"], index) if is_narrow else None)
