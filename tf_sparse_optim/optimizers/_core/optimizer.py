"""The base class of the rules: one step, under every option."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.distribute import key_of, local
from tf_sparse_optim._host.keras_api import KERAS_3, keras
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._host.tracing import before_each_call, in_xla
from tf_sparse_optim.ops._rounding import AVERAGE_OVERWRITE, stream_of
from tf_sparse_optim.ops._rows import Rows, assign, increase, read
from tf_sparse_optim.optimizers._core import average, clipping, paths
from tf_sparse_optim.optimizers._core.base import Base
from tf_sparse_optim.optimizers._core.coasting import Coasting
from tf_sparse_optim.optimizers._core.exact import ExactTables
from tf_sparse_optim.optimizers._core.gradient import Gradient, collect
from tf_sparse_optim.optimizers._core.options import Exemptions, Options, checked, rate
from tf_sparse_optim.optimizers._core.paths import Scalars, Step, Target, Tensors, Updated
from tf_sparse_optim.optimizers._core.pending import XLA_SWEEP, PendingRows
from tf_sparse_optim.optimizers._core.watch import Watch

_ACCUMULATOR = Slot("gradient_accumulator")


class SparseOptimizer(Base):
    """A rule implements `_rule_slots`, `_scalars`, `_rule` and `_kernel`."""

    exact = False
    _RATE_ARGUMENT: ClassVar[str] = "learning_rate"

    def __init__(self, learning_rate: Any, **options: Unpack[Options]) -> None:
        settings = checked(options)
        super().__init__(rate(self._RATE_ARGUMENT, learning_rate), options.get("name"))
        for name, value in settings.items():
            setattr(self, name, value)
        self._exact_tables = ExactTables()
        self._undecayed = Exemptions()

    # What a rule defines.

    def _rule_slots(self) -> list[Slot]:
        """The slots, in the order that `_rule` takes them. One named "touches" gives it `h.n`."""
        raise NotImplementedError

    def _scalars(self, lr: tf.Tensor, t: tf.Tensor) -> Scalars:
        """This step's numbers, from float64 `lr` and `t`, in the order that the row body reads."""
        raise NotImplementedError

    def _rule(self, w: tf.Tensor, g: tf.Tensor, slots: Tensors, h: Any) -> Updated:
        """The new weights and slots. `h` has the scalars, and what `paths.py` adds to them."""
        raise NotImplementedError

    def _kernel(self) -> str | None:
        """The name of the row body in custom_ops/optimizers/rules.cc."""
        raise NotImplementedError

    def _coasting(self) -> Coasting | str:
        """For exact mode: how idle rows move, or why that has no closed form."""
        return "this rule has no closed form for idle rows"

    def _after_step(self, t: tf.Tensor) -> None:
        """Updates state that belongs to no variable."""

    # State.

    def _layout(self) -> list[Slot]:
        own = self._rule_slots()
        if self.slot_dtype:
            own = [
                dataclasses.replace(s, dtype=tf.bfloat16) if s.per == "element" else s for s in own
            ]
        shared, extra = [], [slot for slot in own if slot.name == "touches"]
        own = [slot for slot in own if slot not in extra]
        if self.use_ema:
            shared.append(average.AVERAGE)
            extra += average.BOOKKEEPING
            if self.ema_overwrite_frequency:
                extra += PendingRows.layout("unaveraged")
        if self.gradient_accumulation_steps:
            shared.append(_ACCUMULATOR)
            extra += PendingRows.layout("accumulating")
            if not KERAS_3:
                extra.append(Slot("calls", per="optimizer", dtype=tf.int64))
        if self.skip_nonfinite:
            extra.append(Slot("skipped_rows", per="optimizer", dtype=tf.int64))
        return (shared + own if KERAS_3 else own + shared) + extra

    def _arrays(self) -> list[str]:
        """The names of the slots that `_rule` takes."""
        return [s.name for s in self._rule_slots() if s.per != "optimizer" and s.name != "touches"]

    def _adopt(self, variables: Sequence[Any]) -> None:
        super()._adopt(variables)
        if self.use_ema:
            refuse_sessions("`use_ema`", "Use MovingAverage, and run its `assign_average_vars`")
        for variable in variables:
            clipping.check_constraint(variable)
            if watch := Watch.of(variable):
                watch.settle()
            if self.exact:
                slots = [self._state.find(name, variable) for name in self._arrays()]
                coasting = "`use_ema` must see every row move" if self.use_ema else self._coasting()
                self._exact_tables.adopt(variable, slots, coasting, self._decays(variable))

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state for these variables. `fit` and the first step do so by themselves."""
        super().build(variables)
        self._exact_tables.claim()

    def _move_in_the_open(self) -> None:
        """Called by wrappers, which could not follow rows that catch up behind their backs."""
        self._exact_tables.give_up("a wrapper must see every row move")

    def _decays(self, variable: Any) -> bool:
        return bool(self.weight_decay) and variable not in self._undecayed

    def _calls(self) -> Any:
        """The variable that counts calls. Under accumulation, only some of those are steps."""
        own = self._state("calls")
        return local(self._counter) if own is None else own

    def _steps_taken(self) -> tf.Tensor:
        count = read(local(self._counter))
        steps = self.gradient_accumulation_steps
        return count // steps if steps and KERAS_3 else count

    def _is_step(self) -> tf.Tensor:
        return tf.equal((read(self._calls()) + 1) % self.gradient_accumulation_steps, 0)

    def _is_overwrite(self) -> tf.Tensor:
        return tf.equal((self._steps_taken() + 1) % self.ema_overwrite_frequency, 0)

    def _learning_rate_now(self) -> tf.Tensor:
        value = self._rate(read(self._calls()))
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)

    # A step.

    def _checks_itself(self, gradients: list[Gradient]) -> bool:
        return (
            not (self.use_ema or self.gradient_accumulation_steps or self.exact)
            and not self._changes()
            and all(g.is_sparse or g.values.shape.is_fully_defined() for g in gradients)
            and len({gradient.weights.device for gradient in gradients}) == 1
            and paths.native_ops(self._kernel(), gradients[0]) is not None
        )

    def _is_fused(self, gradients: list[Gradient]) -> bool:
        return not (self.use_ema or self.gradient_accumulation_steps) and all(
            paths.native_ops(self._kernel(), g) and not g.variable.constraint for g in gradients
        )

    def _changes(self) -> Sequence[Callable[[Gradient], Gradient]]:
        """What the noise callbacks do to each gradient. They shadow this during their steps."""
        return ()

    def _sweeps(self, gradient: Gradient) -> bool:
        """Whether a step on this sparse gradient moves all rows. Warns of it, once."""
        constraint = gradient.variable.constraint
        if reason := self._exact_tables.sweep_reason(gradient.variable):
            problem = f"`exact=True` sweeps the whole table on every step, because {reason}."
        elif constraint and not clipping.is_row_wise(constraint, len(gradient.variable.shape)):
            problem = (
                "its constraint sweeps the whole table on every step. Use one that treats each "
                "row by itself and has an `axis` to say so, such as MaxNorm(axis=1)."
            )
        else:
            return False
        self._warn_once(gradient.variable, problem)
        return True

    def _moving_rows(self, gradient: Gradient) -> Rows:
        if not gradient.is_sparse or self._sweeps(gradient):
            return Rows()
        rows, variable = gradient.touched(), gradient.variable
        if self.gradient_accumulation_steps:
            rows = PendingRows(self._state, "accumulating", variable).joined(rows, self._is_step())
        if self.use_ema and self.ema_overwrite_frequency:
            rows = PendingRows(self._state, "unaveraged", variable).joined(
                rows, self._is_overwrite()
            )
        return rows

    def _step(self, gradients: list[Gradient]) -> None:
        self._warn_of_costs(gradients)
        if self.loss_scale_factor:
            gradients = [g.with_values(g.values / self.loss_scale_factor) for g in gradients]
        moving = [self._moving_rows(gradient) for gradient in gradients] if self.use_ema else []
        for gradient, rows in zip(gradients, moving):
            average.visit(self._state, gradient.weights, rows)
        if self.gradient_accumulation_steps:
            is_step = self._is_step()
            written = self._accumulate(gradients, is_step)
        else:
            written = self._update(gradients)
        with tf.control_dependencies(written):
            if self.use_ema:
                self._average(gradients, moving)
            if self._state("calls") is not None:
                increase(local(self._counter), tf.cast(is_step, tf.int64))
            increase(self._calls(), 1)

    def _apply_alone(self, gradient: Any, variable: Any) -> None:
        for option in ("global_clipnorm", "use_ema", "gradient_accumulation_steps"):
            if getattr(self, option):
                raise ValueError(
                    f"`{option}` cannot work inside a wrapper from another library, which hands "
                    "over one variable at a time. Use the wrappers of tso.optimizers."
                )
        self._move_in_the_open()
        known = self._state.variables[key_of(variable)]
        gradients = collect([(gradient, known)])
        with tf.control_dependencies(gradients[0].checks()):
            self._update(gradients)

    def _warn_of_costs(self, gradients: list[Gradient]) -> None:
        is_periodic = self.gradient_accumulation_steps or self.ema_overwrite_frequency
        for gradient in gradients:
            if gradient.is_sparse and is_periodic and in_xla():
                self._warn_once(gradient.variable, XLA_SWEEP)
            elif not gradient.is_sparse and re.search(r"embeddings(/part_\d+)?$", gradient.name):
                self._warn_once(
                    gradient.variable,
                    "the table's gradient is dense, so every step sweeps it. The usual causes are "
                    "`embeddings_regularizer` (use `weight_decay`, or `lookup_l2` of "
                    "tso.layers.Embedding) and tied weights (untie them, or sample the softmax).",
                )

    def _accumulate(self, gradients: list[Gradient], is_step: tf.Tensor) -> Tensors:
        gradients = [gradient.summed() for gradient in gradients]
        totals = [self._state(_ACCUMULATOR.name, g.variable) for g in gradients]
        pending = [PendingRows(self._state, "accumulating", g.variable) for g in gradients]
        for gradient, total, touched in zip(gradients, totals, pending):
            gradient.rows.write(total, gradient.rows.read(total) + gradient.values)
            touched.add(gradient.rows)

        def step() -> None:
            means = []
            for gradient, total, touched in zip(gradients, totals, pending):
                rows = touched.take(gradient.rows)
                mean = rows.read(total) / self.gradient_accumulation_steps
                means.append(Gradient(gradient.variable, mean, rows))
                rows.fill(total, 0)
            self._update(means)

        tf.cond(is_step, step, lambda: None)
        return []

    def _average(self, gradients: list[Gradient], moved: list[Rows]) -> None:
        before_each_call(self._finalize_after_fit)
        has_begun = tf.cast(self._steps_taken() > 0, tf.float64)
        average.advance(self._state, has_begun * self.ema_momentum)
        if not self.ema_overwrite_frequency:
            return
        # A row that has not moved since it was last overwritten equals its average already.
        pending = [PendingRows(self._state, "unaveraged", g.variable) for g in gradients]
        for touched, rows in zip(pending, moved):
            touched.add(rows)

        def overwrite() -> None:
            stream = stream_of(self._steps_taken(), AVERAGE_OVERWRITE)
            for gradient, touched, last in zip(gradients, pending, moved):
                rows = touched.take(last)
                mean = average.visit(self._state, gradient.weights, rows)
                rows.write(gradient.weights, mean, stream)

        tf.cond(self._is_overwrite(), overwrite, lambda: None)

    def _clip(self, gradients: list[Gradient]) -> list[Gradient]:
        skip = self.skip_nonfinite
        if self.global_clipnorm:
            return clipping.clip_norm(gradients, self.global_clipnorm, skip)
        if self.clipnorm:
            return clipping.clip_each_norm(gradients, self.clipnorm, skip)
        if self.clipvalue:
            return [clipping.clip_values(g, self.clipvalue, skip) for g in gradients]
        return gradients

    def _update(self, gradients: list[Gradient]) -> Tensors:
        """Noise, clipping, decay, the rule and constraints. Returns what marks their end."""
        for change in self._changes():
            gradients = [change(gradient) for gradient in gradients]
        lr, t = self._learning_rate_now(), tf.cast(self._steps_taken() + 1, tf.float64)
        decay = lr * self.weight_decay if self.weight_decay else None
        step = Step(self._rule, self._kernel(), t, self._scalars(lr, t), decay, self.skip_nonfinite)
        exact, names, skipped, targets = self._exact_tables, self._arrays(), [], []
        for gradient in self._clip(gradients):
            variable = gradient.variable
            if gradient.is_sparse and self._sweeps(gradient) and exact.sweep_reason(variable):
                gradient = gradient.densified()
            slots = [self._state(name, variable) for name in names]
            target = Target(
                gradient, slots, self._state("touches", variable), self._decays(variable)
            )
            if exact.has_ledger(variable):
                skipped.append(exact.step(step, target))
            else:
                if watch := Watch.of(variable):
                    watch.before_other_step(gradient.rows.ids)
                targets.append(target)
        skipped += paths.update(step, targets)
        for gradient in gradients:
            if constraint := gradient.variable.constraint:
                sweeps = not gradient.is_sparse or self._sweeps(gradient)
                rows = Rows() if sweeps else gradient.touched()
                rows.write(gradient.weights, constraint(rows.read(gradient.weights)))
        with tf.control_dependencies(skipped):
            if self.skip_nonfinite:
                increase(self._state("skipped_rows"), tf.add_n(skipped))
            self._after_step(t)
        return skipped

    # Between steps.

    @property
    def skipped_rows(self) -> tf.Tensor:
        """How many rows `skip_nonfinite` has left alone so far."""
        count = self._state("skipped_rows")
        return tf.constant(0, tf.int64) if count is None else read(count)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """The loss times `loss_scale_factor`, which a step divides out again."""
        return loss * self.loss_scale_factor if self.loss_scale_factor else loss

    def exclude_from_weight_decay(
        self, var_list: Sequence[Any] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exempts these variables, and those in whose name one of these patterns is found."""
        if self._state.variables:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        self._undecayed = Exemptions(var_list or (), var_names or ())

    def catch_up(self) -> None:
        for variable in self._state.variables.values():
            self._exact_tables.catch_up(variable)
        list(self._averages())

    def _reset(self, variables: Sequence[Any] | None, rows: Rows) -> None:
        for variable in self._state.variables.values() if variables is None else variables:
            self._exact_tables.catch_up(variable, rows.ids)
        super()._reset(variables, rows)

    def _averages(self, variables: Sequence[Any] | None = None) -> Any:
        return average.up_to_date(self._each_copy(variables if self.use_ema else []))

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """With `use_ema`, replaces these variables by their averages. `fit` ends with this."""
        for weights, mean in self._averages(var_list):
            assign(weights, tf.cast(read(mean), weights.dtype))

    def __getattr__(self, name: str) -> Any:
        # Keras's SwapEMAWeights reads this. It is no property, as saving would evaluate that.
        if name == "_model_variables_moving_average" and self.use_ema and self._state.variables:
            self.catch_up()
            return [self._state.find("average", v) for v in self._trainable_variables]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        names = [*self._arguments(), *Options.__annotations__]
        rates = ("learning_rate", self._RATE_ARGUMENT)
        config = {name: getattr(self, name) for name in names if name not in rates}
        if patterns := self._undecayed.patterns():
            config["exclude_from_weight_decay"] = patterns
        return {self._RATE_ARGUMENT: self._rate_config(), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """The optimizer that `get_config` describes."""
        config = dict(config)
        if isinstance(schedule := config.get(cls._RATE_ARGUMENT), dict):
            config[cls._RATE_ARGUMENT] = keras.optimizers.schedules.deserialize(
                schedule, custom_objects
            )
        undecayed = config.pop("exclude_from_weight_decay", ())
        optimizer = cls(**config)
        optimizer.exclude_from_weight_decay(var_names=undecayed)
        return optimizer


def kernel_name(rule: str, **variants: Any) -> str:
    """`kernel_name("adam", amsgrad=True, rowwise=False)` is "adam_amsgrad"."""
    return "_".join([rule, *(name for name, is_on in variants.items() if is_on)])


def touches(counted: bool = True) -> list[Slot]:
    """The slot that counts the steps that have touched each row, if it is wanted."""
    return [Slot("touches", per="row", dtype=tf.int64)] if counted else []
