"""Applies a rule to variables, with TensorFlow's ops or with the native one."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.servers import near
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._rounding import stream_of
from tf_sparse_optim.ops._rows import Rows, across_row, row_axes
from tf_sparse_optim.optimizers._core.gradient import Gradient

Scalars = dict[str, Any]
Tensors = list[tf.Tensor]
Updated = tuple[tf.Tensor, Tensors]  # The weights, and the slots.
Rule = Callable[[tf.Tensor, tf.Tensor, Tensors, Any], Updated]


@dataclasses.dataclass(frozen=True)
class Step:
    """What is the same for all variables in one step. Tensors are float64 scalars."""

    rule: Rule
    kernel: str | None
    number: tf.Tensor
    scalars: Scalars
    decay: tf.Tensor | None  # The share of a weight that weight decay takes.
    skip_nonfinite: bool

    def packed(self) -> tf.Tensor:
        """The `scalars` input of the native ops."""
        values = [self.number, 0.0 if self.decay is None else self.decay, *self.scalars.values()]
        return tf.stack([tf.convert_to_tensor(value, tf.float64) for value in values])


@dataclasses.dataclass(frozen=True)
class Target:
    """A gradient, and this replica's state for its variable."""

    gradient: Gradient
    slots: list[Any]
    touches: Any
    decays: bool


def native_ops(kernel: str | None, gradient: Gradient) -> Any:
    """The native ops, if they can apply this gradient."""
    return None if kernel is None else kernels(gradient.weights)


def update(step: Step, targets: list[Target]) -> Tensors:
    """Takes the step. Returns counts of skipped rows, which are ready once it has been written."""
    skipped = []
    groups: dict[tuple[bool, str], list[Target]] = {}
    for target in targets:
        gradient = target.gradient
        if native_ops(step.kernel, gradient):
            groups.setdefault((not gradient.is_sparse, gradient.weights.device), []).append(target)
        else:
            with near(gradient.variable):
                skipped.append(update_with_tensorflow(step, target))
    # One op takes all sparse gradients on a device, and one all dense ones. The dense wait for the
    # sparse, which may yet find a bad id.
    sparse = [_update_natively(step, group) for key, group in groups.items() if not key[0]]
    with tf.control_dependencies(sparse):
        dense = [_update_natively(step, group) for key, group in groups.items() if key[0]]
    return skipped + sparse + dense


def _update_natively(step: Step, targets: list[Target]) -> tf.Tensor:
    gradients = [target.gradient for target in targets]
    state = [v for t in targets for v in (t.gradient.weights, *t.slots, t.touches) if v is not None]
    skipped = native_ops(step.kernel, gradients[0]).tso_apply(
        [variable.handle for variable in state],
        step.packed(),
        [g.values for g in gradients],
        [g.rows.ids for g in gradients if g.is_sparse],
        rule=step.kernel,
        names=[g.name for g in gradients],
        decays=[int(target.decays) for target in targets],
        counted=targets[0].touches is not None,
        skip_nonfinite=step.skip_nonfinite,
        threads=threads(),
    )
    skipped.set_shape([])
    return skipped


def finite_rows(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(values), row_axes(values))


def update_with_tensorflow(step: Step, target: Target) -> tf.Tensor:
    gradient = target.gradient.summed()
    rows, g, weights = gradient.rows, gradient.values, gradient.weights
    rank, skipped = weights.shape.rank, tf.constant(0, tf.int64)
    if step.skip_nonfinite:
        finite = finite_rows(g)
        skipped = tf.math.count_nonzero(~finite)
        rows = rows.only(finite)

    h = SimpleNamespace(
        **{k: tf.cast(v, g.dtype) if tf.is_tensor(v) else v for k, v in step.scalars.items()},
        n=None,
        precise=SimpleNamespace(**step.scalars),
        sparse=gradient.is_sparse,
        row_mean=lambda x: tf.reduce_mean(x, row_axes(x), keepdims=True),
        touched_mean=lambda x: _mean(rows, x),
    )
    if target.touches is not None:
        touches = rows.read(target.touches) + 1
        rows.write(target.touches, touches)
        h.n = across_row(tf.cast(touches, tf.float64), rank)

    w = rows.read(weights, g.dtype)
    if target.decays and step.decay is not None:
        w -= tf.cast(step.decay, g.dtype) * w
    w, slots = step.rule(w, g, [across_row(rows.read(s, g.dtype), rank) for s in target.slots], h)
    for index, (variable, value) in enumerate(zip([weights, *target.slots], [w, *slots])):
        if variable.shape.rank != rank:
            value = tf.reshape(value, [-1])
        is_narrow = variable.dtype == tf.bfloat16
        rows.write(variable, value, stream_of(step.number, index) if is_narrow else None)
    return skipped


def _mean(rows: Rows, values: tf.Tensor) -> tf.Tensor:
    count = tf.reduce_sum(rows.zero_others(tf.ones_like(values)))
    return tf.reduce_sum(rows.zero_others(values)) / count
