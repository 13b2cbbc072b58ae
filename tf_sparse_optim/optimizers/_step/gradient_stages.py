"""The stages that only change gradients: unscaling, noise and clipping."""

import tensorflow as tf

from tf_sparse_optim._host.arguments import number
from tf_sparse_optim._host.distribute.variables import key_of, whole
from tf_sparse_optim.ops._rows import Rows, finite_rows
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.gradient import Gradient
from tf_sparse_optim.optimizers._step.plan import Route, StepPlan
from tf_sparse_optim.optimizers._step.stage import Proceed, Stage, Written


def _positive() -> Setting:
    return Setting(number, may_be_off=True, above=0, hint="None turns it off.")


class Unscale(Stage):
    SETTINGS = {"loss_scale_factor": _positive()}

    def is_on(self) -> bool:
        return bool(self.optimizer.loss_scale_factor)

    def run(self, plan: StepPlan, gradients: list[Gradient], proceed: Proceed) -> Written:
        scale = self.optimizer.loss_scale_factor
        return proceed([gradient.with_values(gradient.values / scale) for gradient in gradients])


class AddNoise(Stage):
    """Applies what the noise callbacks install."""

    def is_on(self) -> bool:
        return bool(self.optimizer._gradient_changes())

    def plan(self, gradient: Gradient, route: Route) -> None:
        route.is_read_first = True

    def run(self, plan: StepPlan, gradients: list[Gradient], proceed: Proceed) -> Written:
        for change in self.optimizer._gradient_changes():
            gradients = [change(gradient) for gradient in gradients]
        return proceed(gradients)


class Clip(Stage):
    SETTINGS = {name: _positive() for name in ("clipnorm", "clipvalue", "global_clipnorm")}

    def _chosen(self) -> list[str]:
        return [name for name in self.SETTINGS if getattr(self.optimizer, name)]

    def is_on(self) -> bool:
        return bool(self._chosen())

    def validate(self) -> None:
        if len(used := self._chosen()) > 1:
            raise ValueError(f"Only one kind of clipping can be set, got `{'` and `'.join(used)}`.")

    def run(self, plan: StepPlan, gradients: list[Gradient], proceed: Proceed) -> Written:
        [kind], gradients = self._chosen(), [gradient.summed() for gradient in gradients]
        limit = getattr(self.optimizer, kind)
        if kind == "clipvalue":
            return proceed([self._clip_values(gradient, limit) for gradient in gradients])
        groups: dict[str, list[Gradient]] = {}
        for gradient in gradients:  # The shards of a table count as one variable.
            key = key_of(whole(gradient.variable)) if kind == "clipnorm" else "all"
            groups.setdefault(key, []).append(gradient)
        return proceed([g for group in groups.values() for g in self._clip_norm(group, limit)])

    def _clip_values(self, gradient: Gradient, limit: float) -> Gradient:
        clipped = tf.clip_by_value(gradient.values, -limit, limit)
        if self.optimizer.skip_nonfinite:  # An infinity must stay one, to be skipped.
            clipped = tf.where(tf.math.is_finite(gradient.values), clipped, gradient.values)
        return gradient.with_values(clipped)

    def _clip_norm(self, gradients: list[Gradient], limit: float) -> list[Gradient]:
        """Scales gradients by one factor, so that their joint norm is at most `limit`."""
        given = counted = [gradient.values for gradient in gradients]
        if self.optimizer.skip_nonfinite:  # A row that is skipped must not spoil the others.
            counted = [Rows(keep=finite_rows(values)).zero_others(values) for values in given]
        norm = _norm(counted)

        def clip() -> list[tf.Tensor]:
            factor = limit / tf.maximum(norm, limit)
            return [values * tf.cast(factor, values.dtype) for values in given]

        def clip_huge() -> list[tf.Tensor]:
            """The squares have overflowed. In units of the largest magnitude, none does."""
            peaks = [tf.minimum(tf.reduce_max(tf.abs(x)), x.dtype.max) for x in counted]
            root = tf.sqrt(tf.reduce_max([tf.cast(peak, tf.float64) for peak in peaks]))

            def scaled(each: list[tf.Tensor]) -> list[tf.Tensor]:
                return [x / tf.cast(root, x.dtype) / tf.cast(root, x.dtype) for x in each]

            factor = tf.minimum(limit / _norm(scaled(counted)), root * root)
            return [values * tf.cast(factor, values.dtype) for values in scaled(given)]

        clipped = tf.nest.flatten(tf.cond(tf.math.is_inf(norm), clip_huge, clip))
        return [gradient.with_values(values) for gradient, values in zip(gradients, clipped)]


def _norm(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.sqrt(tf.add_n([tf.cast(tf.reduce_sum(tf.square(x)), tf.float64) for x in tensors]))
