"""The adapter to Keras 2's `OptimizerV2`. See `adapter.py` for its contract.

Underscored methods here are the protocol of `OptimizerV2`, by which loss scaling, checkpoints and
Addons' wrappers drive an optimizer.
"""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute import Pairs, beside, key_of, replicas, sum_over_replicas
from tf_sparse_optim._host.export import in_saved_model_save
from tf_sparse_optim._host.keras_api import keras, path_of, raw
from tf_sparse_optim._host.sessions import in_session, one_op_in_sessions, require_resource
from tf_sparse_optim._host.sharding import is_sharded, parts
from tf_sparse_optim._host.state import Slot, State, in_saved_order, with_gradients
from tf_sparse_optim._host.tracing import callers
from tf_sparse_optim._host.widening import held_as


def _is_saving(*modules: str) -> bool:
    saving = (f.f_globals["__name__"] for f in callers() if f.f_code.co_name.startswith("save"))
    return any(module.endswith(modules) for module in saving)


def _warn_if_the_format_drops_state(variables: Iterable[Any]) -> None:
    is_narrow = any(raw(variable).dtype == tf.bfloat16 for variable in variables)
    if is_narrow and _is_saving(".saving_lib", ".hdf5_format"):
        warnings.warn(
            "Keras 2 cannot load bfloat16 weights from a .keras or .h5 file, so this one will not "
            "open. Use tf.train.Checkpoint.",
            stacklevel=3,
        )
    elif _is_saving(".saving_lib", ".saving.legacy.saved_model.save"):
        warnings.warn(
            "Keras 2 loads no optimizer state from a .keras file or a SavedModel, so training "
            "cannot resume from this one. Save as .h5, or use tf.train.Checkpoint.",
            stacklevel=3,
        )


class HostOptimizer(keras.optimizers.legacy.Optimizer):
    _HAS_AGGREGATE_GRAD = True

    def __init__(self, learning_rate: Any, name: str | None) -> None:
        super().__init__(name)
        self._state = State()
        if learning_rate is not None:
            self._set_hyper("learning_rate", learning_rate)

    @property
    def name(self) -> str:
        return self._name

    @property
    def _counter(self) -> Any:
        return self.iterations

    def _rate(self, calls: tf.Tensor) -> Any:
        rate = self._get_hyper("learning_rate")
        # Schedules written for Keras 2 expect a float.
        return rate(tf.cast(calls, tf.float32)) if callable(rate) else rate

    def _rate_config(self) -> Any:
        _warn_if_the_format_drops_state(self._state.variables.values())
        rate = self._serialize_hyperparameter("learning_rate")
        return rate if isinstance(rate, dict) else float(rate)

    def build(self, variables: Sequence[Any]) -> None:
        """Creates the state for these variables. `fit` and the first step do so by themselves."""
        with tf.init_scope():
            self._create_all_weights(list(variables))

    def _build_for(self, variables: Sequence[Any]) -> None:
        self.build(variables)

    def _create_slots(self, var_list: Sequence[Any]) -> None:
        known = self._state.variables
        given = {key_of(variable): variable for variable in var_list}
        new = [variable for key, variable in given.items() if key not in known]
        # An .h5 file lists slots in the model's order, which a checkpoint's need not be.
        self._state.variables = (
            {**given, **known} if given.keys() >= known.keys() else known | given
        )
        if not new:
            return
        for variable in (*new, self._counter):
            require_resource(variable)
        for slot, variable in in_saved_order(self._layout(), new):
            if self._state.find(slot.name, variable) is None:
                self._state.add(slot.name, variable, self._create(slot, variable))
        self._adopt(new)

    def _create(self, slot: Slot, variable: Any) -> Any:
        """As `add_slot` does, but in any dtype."""
        name, shape, dtype = slot.saved_name, slot.shape_for(variable), slot.dtype_for(variable)
        path = "/".join([self._name, *([] if variable is None else [path_of(variable)]), name])
        place = beside(self._counter, from_chief=True) if variable is None else beside(variable)
        with place, held_as(dtype) as held:
            initial = functools.partial(slot.initial, shape, held)
            created = tf.Variable(initial, trainable=False, name=path)
        keras.__internal__.backend.track_variable(created)  # Keras's own session initializes it.
        if variable is None:
            self._track_trackable(created, name)
            self._handle_deferred_dependencies(name, created)
        else:
            if name not in self._slot_names:
                self._slot_names.append(name)
            self._slots.setdefault(key_of(variable), {})[name] = created
            self._restore_slot_variable(name, variable, created)
        return created

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any
    ) -> Any:
        # The base class would create the slot, in the variable's dtype.
        if slot_name not in {slot.saved_name for slot in self._layout()}:
            return None
        self.build(parts(variable))
        try:
            return self.get_slot(variable, slot_name)
        except KeyError:
            return None

    def get_slot(self, var: Any, slot_name: str) -> Any:
        """The slot of this name for a variable, sharded if the variable is."""
        slot = super().get_slot(var, slot_name)
        if not is_sharded(slot):
            return slot
        # The base class joins the shards anew on each call, so a checkpoint would count the slot
        # that it has restored as missed.
        if self._state.find(slot_name, var) is None:
            self._state.add(slot_name, var, slot)
        return self._state.find(slot_name, var)

    # A SavedModel's loader gives each slot the shape and dtype of its variable, and fails on any
    # other. So there the slots are plain attributes.
    def get_slot_names(self) -> list[str]:
        return [] if in_saved_model_save() else super().get_slot_names()

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if in_saved_model_save():
            slots = (slot for named in self._slots.values() for slot in named.values())
            children.update((f"slot_{index}", slot) for index, slot in enumerate(slots))
        return children

    def _own_weights(self) -> list[Any]:
        order = in_saved_order(self._layout(), self._state.variables.values())
        slots = (self._state.find(slot.name, variable) for slot, variable in order)
        return [slot for slot in slots if slot is not None]

    @property
    def weights(self) -> list[Any]:
        return self._weights + self._own_weights()

    def variables(self) -> list[Any]:
        return self.weights

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        skip_gradients_aggregation: bool = False,
    ) -> Any:
        """Takes one step."""
        pairs = list(grads_and_vars)
        self.build([variable for _, variable in pairs])
        pairs = with_gradients(pairs)
        if pairs:
            if experimental_aggregate_gradients and not skip_gradients_aggregation:
                pairs = self._aggregate_gradients(self._transform_unaggregated_gradients(pairs))
            with tf.name_scope(name or self._name):
                step = one_op_in_sessions(self._apply_pairs)(self._transform_gradients(pairs))
            if in_session():
                return step
        if tf.executing_eagerly():
            return self.iterations
        if replicas() == 1:
            return tf.no_op()
        # Loss scaling returns this from a `tf.cond`, where the replicas must share one op.
        merge_call = tf.__internal__.distribute.interim.maybe_merge_call
        return merge_call(lambda strategy: tf.no_op(), tf.distribute.get_strategy())

    def _aggregate_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return sum_over_replicas(list(grads_and_vars))

    def _transform_gradients(self, grads_and_vars: Pairs) -> Pairs:
        # Without the base class's clipping, which comes before duplicates are summed.
        for transform in self.gradient_transformers:
            grads_and_vars = transform(grads_and_vars)
        return grads_and_vars

    def _transform_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.scale_loss(loss)

    # Addons' wrappers come in here, a variable at a time, and count the step themselves.
    def _resource_apply_dense(self, grad: Any, handle: Any, apply_state: Any = None) -> Any:
        return one_op_in_sessions(self._apply_alone)(grad, handle) or tf.no_op()

    def _resource_apply_sparse(
        self, grad: tf.Tensor, handle: Any, indices: tf.Tensor, apply_state: Any = None
    ) -> Any:
        return self._resource_apply_dense(tf.IndexedSlices(grad, indices), handle)

    _resource_apply_sparse_duplicate_indices = _resource_apply_sparse

    def _apply_alone(self, gradient: Any, variable: Any) -> None:
        raise TypeError(
            f"{type(self).__name__} cannot go inside a wrapper from another library. "
            "Put it outermost, or use the wrappers of tso.optimizers."
        )


class HostWrapper(HostOptimizer):
    """Has no step count or learning rate of its own."""

    def __init__(self, optimizer: Any, name: str | None) -> None:
        super().__init__(None, name)
        self.inner_optimizer = optimizer
        self._track_trackable(optimizer, "inner_optimizer")

    @property
    def lr(self) -> Any:
        return self.learning_rate

    def _create_all_weights(self, var_list: Sequence[Any]) -> None:
        self.inner_optimizer._create_all_weights(var_list)
        super()._create_all_weights(var_list)

    def _decayed_lr(self, var_dtype: tf.DType) -> tf.Tensor:
        return self.inner_optimizer._decayed_lr(var_dtype)

    def _aggregate_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return self.inner_optimizer._aggregate_gradients(grads_and_vars)

    def _transform_unaggregated_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return self.inner_optimizer._transform_unaggregated_gradients(grads_and_vars)

    @property
    def weights(self) -> list[Any]:
        return self.inner_optimizer.weights + self._own_weights()
