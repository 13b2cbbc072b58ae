"""The adapter to Keras 3. See `adapter.py` for its contract.

It replaces `build` and `apply`, because every option in Keras's own sweeps the table. In return it
keeps up the private attributes that the rest of Keras reads.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute import beside, key_of, sum_over_replicas
from tf_sparse_optim._host.keras_api import keras, path_of, raw, require_working_keras
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim._host.state import Slot, State, in_saved_order, with_gradients
from tf_sparse_optim._host.supported import refuse_what_keras_3_cannot_run
from tf_sparse_optim._host.tracing import callers
from tf_sparse_optim._host.widening import held_as


def _is_overwritten(variable: Any) -> bool:
    """Float8 layers keep scales in variables whose "gradient" is their next value."""
    return getattr(variable, "overwrite_with_gradient", False)


def _all_finite(gradients: Sequence[Any]) -> tf.Tensor:
    values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(v)) for v in values if v is not None])


def _keep_loss_scaling_sparse() -> None:
    """`LossScaleOptimizer` densifies gradients to see if they are finite. Mend the one around us.

    `compile` creates it out of the user's sight, and it builds us without saying who it is.
    """
    for frame in callers():
        if frame.f_code.co_name == "build":
            outer = frame.f_locals.get("self")
            if isinstance(outer, keras.optimizers.LossScaleOptimizer):
                outer.check_finite = _all_finite


class HostOptimizer(keras.optimizers.Optimizer):
    built: bool

    # Up to Keras 3.5 the count of calls is the attribute `iterations`.
    @property
    def iterations(self) -> Any:
        steps = self.gradient_accumulation_steps
        return raw(self._iterations) // steps if steps else self._iterations

    @iterations.setter
    def iterations(self, counter: Any) -> None:
        self._iterations = counter

    def __init__(self, learning_rate: Any, name: str | None) -> None:
        require_working_keras(self)
        refuse_what_keras_3_cannot_run()
        super().__init__(learning_rate=learning_rate, name=name)
        self._state = State()

    @property
    def _counter(self) -> Any:
        return self._iterations

    def _rate(self, calls: tf.Tensor) -> Any:
        if isinstance(self._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
            return self._learning_rate(calls)
        return raw(self._get_current_learning_rate())

    def _rate_config(self) -> Any:
        return keras.optimizers.Optimizer.get_config(self)["learning_rate"]

    def _build_for(self, variables: Sequence[Any]) -> None:
        if not self.built:
            self.build(variables)
        self._check_variables_are_known(variables)

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state for these variables. `fit` and the first step do so by themselves."""
        _keep_loss_scaling_sparse()
        if self.built:
            return
        unique = list({key_of(variable): variable for variable in variables}.values())
        trained = [variable for variable in unique if not _is_overwritten(variable)]
        self._state.variables.update((key_of(variable), variable) for variable in trained)
        for slot, variable in in_saved_order(self._layout(), trained):
            self._state.add(slot.name, variable, self._create(slot, variable))
        self._adopt(trained)
        # Set around Keras's tracking, which would take the model's variables for our own.
        self.__dict__.update(
            _trainable_variables=unique,
            _trainable_variables_indices={key_of(v): i for i, v in enumerate(unique)},
        )
        self.built = True

    def _create(self, slot: Slot, variable: Any) -> Any:
        owner = "" if variable is None else path_of(variable).replace("/", "_") + "_"
        place = beside(self._iterations, from_chief=True) if variable is None else beside(variable)
        with place, held_as(slot.dtype_for(variable)) as dtype:
            return self.add_variable(
                slot.shape_for(variable),
                slot.initial,
                dtype.name,
                aggregation="only_first_replica",  # Unused. Up to 3.6 there is no "none".
                name=owner + slot.saved_name,
            )

    def _var_key(self, variable: Any) -> str:
        return key_of(variable)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Takes one step. Without `trainable_variables`, those given to `build` are meant."""
        refuse_sessions("Keras 3", "Install tf-keras and set TF_USE_LEGACY_KERAS=1")
        grads = list(grads)
        if not grads:
            return
        if trainable_variables is None and not self.built:
            raise ValueError("Pass `trainable_variables`, or call `optimizer.build` first.")
        variables = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        self._build_for(variables)
        pairs = with_gradients(list(zip(grads, variables)))
        trained = [pair for pair in pairs if not _is_overwritten(pair[1])]
        self._apply_pairs(sum_over_replicas(trained))
        for value, variable in pairs:
            if _is_overwritten(variable):
                variable.assign(value)


class HostWrapper(HostOptimizer):
    """Uses the inner optimizer's step count and rate. The count that Keras gives it stays 0."""

    def __init__(self, optimizer: Any, name: str | None) -> None:
        super().__init__(learning_rate=lambda: 0.0, name=name)
        self.inner_optimizer = optimizer
        held = vars(optimizer)
        counter = held["_iterations" if "_iterations" in held else "iterations"]
        self.__dict__["_iterations"] = counter

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state for these variables. `fit` and the first step do so by themselves."""
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(list(variables))
        super().build(variables)

    @property
    def variables(self) -> list[Any]:
        return [*self.inner_optimizer.variables, *self._variables]

    def set_weights(self, weights: Sequence[Any]) -> None:
        inner = len(self.inner_optimizer.variables)
        super().set_weights(weights[inner:])
        self.inner_optimizer.set_weights(weights[:inner])

    # Keras saves the inner optimizer by itself, so `variables` would store its state twice.
    def save_own_variables(self, store: Any) -> None:
        keras.optimizers.Optimizer.save_own_variables(_OwnState(self), store)

    def load_own_variables(self, store: Any) -> None:
        keras.optimizers.Optimizer.load_own_variables(_OwnState(self), store)


class _OwnState:
    def __init__(self, wrapper: HostWrapper) -> None:
        self.name, self.variables = wrapper.name, list(wrapper._variables)
