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
        squares = []
        for gradient in gradients:
            values = gradient.values
            if self.optimizer.skip_nonfinite:  # A row that is skipped must not spoil the others.
                values = Rows(keep=finite_rows(values)).zero_others(values)
            squares.append(tf.cast(tf.reduce_sum(tf.square(values)), tf.float64))
        factor = limit / tf.maximum(tf.sqrt(tf.add_n(squares)), limit)
        return [g.with_values(g.values * tf.cast(factor, g.values.dtype)) for g in gradients]
