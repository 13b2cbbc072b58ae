"""Clipping. It finds a factor or a bound for each gradient, and leaves it to the rule's op."""

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of, whole
from tf_sparse_optim._host.distribute.workers import split_of
from tf_sparse_optim._host.keras_api import Variable
from tf_sparse_optim.ops._rows import Rows, finite_rows
from tf_sparse_optim.optimizers._rule import Rule
from tf_sparse_optim.optimizers._settings import positive
from tf_sparse_optim.optimizers._step import fused
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan
from tf_sparse_optim.optimizers._step.stage import Context, Proceed, Stage, Written


class Clip(Stage):
    SETTINGS = {name: positive() for name in ("clipnorm", "clipvalue", "global_clipnorm")}

    def _chosen(self) -> list[str]:
        return [name for name in self.SETTINGS if self.settings[name]]

    def is_on(self) -> bool:
        return bool(self._chosen())

    def validate(self, rule: Callable[[], Rule]) -> None:
        if len(used := self._chosen()) > 1:
            raise ValueError(f"Only one kind of clipping can be set, got `{'` and `'.join(used)}`.")

    def plan(self, context: Context, gradient: Gradient, route: Route) -> None:
        if route.kernels and gradient.values.dtype == tf.float64 and not self.settings["clipvalue"]:
            route.detours.append("TensorFlow's ops take the norm of a float64 gradient")

    def run(
        self, context: Context, plan: StepPlan, gradients: list[Gradient], proceed: Proceed
    ) -> Written:
        [kind], skips = self._chosen(), self.settings["skip_nonfinite"]
        limit = self.settings.number(kind)
        if kind == "clipvalue":
            return proceed([dataclasses.replace(g, bound=limit, skips=skips) for g in gradients])

        def place(at: int) -> object:
            gradient = gradients[at]
            is_native = plan.route(gradient).kernels and gradient.values.dtype == tf.float32
            return gradient.place if is_native else None

        gradients, order, norms = list(gradients), [], []
        for group in fused.grouped(range(len(gradients)), place):
            order += group
            if place(group[0]):
                norms.append(_native_norms(plan, [gradients[at] for at in group], skips))
                continue
            for at in group:
                gradients[at] = gradients[at].summed()
            norms.append(_norms([gradients[at].values for at in group], skips))
        # The shards of a table count as one variable.
        keys = [key_of(whole(gradients[at].variable)) if kind == "clipnorm" else "" for at in order]
        own = _of_whole_tables(tf.concat(norms, 0), [gradients[at].variable for at in order])
        joint = _joint(own, [keys.index(key) for key in keys])
        factors = dict(zip(order, tf.unstack(limit / tf.maximum(joint, limit), len(order))))
        return proceed([gradient.times(factors[at]) for at, gradient in enumerate(gradients)])


def _of_whole_tables(norms: tf.Tensor, variables: list[Variable]) -> tf.Tensor:
    splits = [split_of(variable) for variable in variables]
    if (split := next(filter(None, splits), None)) is None:
        return norms
    each = split.workers.gather(norms)
    unit = tf.clip_by_value(tf.reduce_max(each, 0), 1, tf.float64.max)
    return tf.where([it is not None for it in splits], unit * tf.norm(each / unit, axis=0), norms)


def _joint(norms: tf.Tensor, groups: list[int]) -> tf.Tensor:
    """For each, the norm of its whole group. In units of their largest, no square overflows."""
    if len(set(groups)) == len(groups):
        return norms

    kinds = groups if len(set(groups)) > 1 else groups[:1]
    members = tf.where([[kind == group for group in groups] for kind in kinds], norms, 0)
    unit = tf.clip_by_value(tf.reduce_max(members, 1), 1, tf.float64.max)
    return tf.broadcast_to(unit * tf.norm(members / unit[:, None], axis=1), [len(groups)])


def _native_norms(plan: StepPlan, gradients: list[Gradient], skips: bool) -> tf.Tensor:
    shapes = [tuple(gradient.variable.shape) for gradient in gradients]
    norms, plan.tickets[key_of(gradients[0].variable)] = plan.route(gradients[0]).kernels.tso_norms(
        **fused.arguments(gradients, [[]] * len(gradients)),
        rows=[math.prod(shape[:1]) for shape in shapes],
        widths=[math.prod(shape[1:]) for shape in shapes],
        skip_nonfinite=skips,
    )
    norms.set_shape([len(gradients)])
    return norms


def _norms(tensors: list[tf.Tensor], skips: bool) -> tf.Tensor:
    if skips:  # A row that is skipped must not spoil the others.
        tensors = [Rows(keep=finite_rows(values)).zero_others(values) for values in tensors]

    def norm(x: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.cast(tf.reduce_sum(tf.square(x)), tf.float64))

    def of_huge(x: tf.Tensor) -> tf.Tensor:
        unit = 2.0 ** (640 if x.dtype == tf.float64 else 80)  # No square overflows, or all vanish.
        return norm(x / unit) * unit

    norms = tf.stack([*map(norm, tensors)])
    has_overflowed = tf.math.is_inf(norms)

    def again() -> tf.Tensor:
        return tf.where(has_overflowed, tf.stack([*map(of_huge, tensors)]), norms)

    return tf.cond(tf.reduce_any(has_overflowed), again, lambda: norms)
