"""The adapter to Keras 2's `OptimizerV2`. See `adapter.py` for its contract.

Underscored methods here are the protocol of `OptimizerV2`, by which loss scaling, checkpoints and
Addons' wrappers drive an optimizer.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import is_sharded, parts
from tf_sparse_optim._host.distribute.variables import (
    Pairs,
    beside,
    key_of,
    replicas,
)
from tf_sparse_optim._host.keras.functions import function_config
from tf_sparse_optim._host.keras.stock import serialize_schedule
from tf_sparse_optim._host.keras_api import Optimizer, Variable, keras, path_of
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._host.patches.access import announce_restoring
from tf_sparse_optim._host.patches.methods import patched
from tf_sparse_optim._host.patches.widening import held_as
from tf_sparse_optim._host.sessions import in_session, one_op_in_sessions, require_resource
from tf_sparse_optim._host.state import Slot, State, in_saved_order, require_room, with_gradients


class _InOurOrder(list[np.ndarray]):
    """What `get_weights` returns, so that `set_weights` need not guess."""


def _has_counted(weights: Iterable[np.ndarray]) -> bool:
    """A step, or a call that accumulated gradients for the first one. Some counts start at -1."""
    return any(it > 0 for it in map(np.asarray, weights) if it.dtype == np.int64 and not it.ndim)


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
        rate = self._hyper["learning_rate"]
        # In the form that Keras gives a schedule, an .h5 file would drop its registered name.
        if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
            return serialize_schedule(rate)
        return function_config(rate) if callable(rate) else float(keras.backend.get_value(rate))

    def build(self, variables: Sequence[Variable]) -> None:
        """Creates the state for these variables. `fit` and the first step do so by themselves."""
        with tf.init_scope():
            self._create_all_weights(list(variables))

    def _build_for(self, variables: Sequence[Variable]) -> None:
        self.build(variables)

    def _create_slots(self, var_list: Sequence[Variable]) -> None:
        known = self._state.variables
        given = {key_of(variable): variable for variable in var_list}
        new = [variable for key, variable in given.items() if key not in known]
        if new:
            require_room(self._layout(), new)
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

    def _create(self, slot: Slot, variable: Variable) -> Any:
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
        self, slot_variable_position: Any, slot_name: str, variable: Variable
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
        if not stack.called_from((*stack.LOADING, stack.SAVED_MODEL)):
            self._show(var, slot_name)
        slot = super().get_slot(var, slot_name)
        if not is_sharded(slot):
            return slot
        # The base class joins the shards anew on each call, so a checkpoint would count the slot
        # that it has restored as missed.
        if self._state.find(slot_name, var) is None:
            self._state.add(slot_name, var, slot)
            announce_restoring(slot)
        return self._state.find(slot_name, var)

    # A SavedModel's loader gives each slot the shape and dtype of its variable, and fails on any
    # other. So there the slots are plain attributes.
    def get_slot_names(self) -> list[str]:
        return [] if stack.called_from(stack.SAVED_MODEL) else super().get_slot_names()

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        if stack.called_from(stack.SAVED_MODEL):
            slots = (slot for named in self._slots.values() for slot in named.values())
            children.update((f"slot_{index}", slot) for index, slot in enumerate(slots))
        return children

    def _own_weights(self) -> list[Variable]:
        order = in_saved_order(self._layout(), self._state.variables.values())
        slots = (self._state.find(slot.name, variable) for slot, variable in order)
        return [slot for slot in slots if slot is not None]

    @property
    def weights(self) -> list[Variable]:
        return self._weights + self._own_weights()

    def variables(self) -> list[Variable]:
        return self.weights

    def get_weights(self) -> list[np.ndarray]:
        return _InOurOrder(super().get_weights())

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        try:
            self._set_weights(weights)
        except ValueError:
            # Keras would log it, and hand over the model with a new optimizer.
            if stack.called_from(stack.LOADING):
                self._state.is_lost = _has_counted(weights)
            raise

    def _lacks_its_state(self) -> bool:
        """Whether a file brought it without its state, and nothing has set that since."""
        if self._state.is_lost:
            with tf.init_scope():
                scalars = [it for it in self.weights if not it.shape.rank]
                self._state.is_lost = not _has_counted(keras.backend.batch_get_value(scalars))
        return self._state.is_lost

    def _set_weights(self, weights: Sequence[np.ndarray]) -> None:
        layout, held = self._layout(), self.weights
        first = len(held) - len(self._own_weights())
        if len(weights) != len(held) - self._state.count_beyond_stock(layout):
            super().set_weights(weights)
            return

        def fits(slot: Slot, target: Variable, value: np.ndarray) -> bool:
            if target.shape != np.shape(value) or not slot.is_square:
                return target.shape == np.shape(value)
            return not (np.asarray(value, target.dtype.as_numpy_dtype) < 0).any()

        # Keras 2's default optimizers have the order of Keras 3, and its legacy ones have ours.
        fitting, stock = {}, [slot for slot in layout if slot.is_stock]
        is_ours = isinstance(weights, _InOurOrder) or stack.called_from(stack.LOADING)
        for is_default in (False,) if is_ours else (False, True):
            order = list(in_saved_order(stock, self._state.variables.values(), is_default))
            targets = [self._state.find(slot.name, variable) for slot, variable in order]
            if all(map(fits, (slot for slot, _ in order), targets, weights[first:])):
                fitting[tuple(map(id, targets))] = held[:first] + targets
        if not fitting:
            names = [path_of(weight) for weight in held]
            raise ValueError(
                f"The weights have the wrong shapes, or a negative square, for {names}."
            )
        if len(fitting) > 1 and np.any(weights[0]):
            raise ValueError(
                "These weights fit both the order of Keras 2's default optimizers and that of its "
                "legacy ones and ours. Call `warm_start` with the stock optimizer; or, if they are "
                "in our order, `tf.keras.backend.batch_set_value(zip(optimizer.weights, weights))`."
            )
        keras.backend.batch_set_value(list(zip(next(iter(fitting.values())), weights)))
        if len(weights) < len(held):
            self._resume_from_stock()

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        skip_gradients_aggregation: bool = False,
    ) -> Any:
        """Takes one step."""
        if self._lacks_its_state():
            raise RuntimeError(
                "This model was loaded without its optimizer's state, so it would not train on as "
                "it was. To start afresh, `compile` it with a new optimizer. To resume, save as "
                ".keras (with the same shards) or with tso.tables.Checkpoints."
            )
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
        return self._exchange(list(grads_and_vars))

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
        return HostOptimizer._resource_apply_dense(self, tf.IndexedSlices(grad, indices), handle)

    def _resource_apply_sparse_duplicate_indices(self, *args: Any, **kwargs: Any) -> Any:
        if self._user_update() is None:  # The step sums duplicates by itself.
            return self._resource_apply_sparse(*args, **kwargs)
        return super()._resource_apply_sparse_duplicate_indices(*args, **kwargs)

    def _resource_scatter_add(self, x: tf.Variable, i: tf.Tensor, v: tf.Tensor) -> tf.Operation:
        return tf.group(x.scatter_add(tf.IndexedSlices(v, i)).op or [])  # Keras's copies `x`.

    def _user_update(self) -> Callable[[Any, tf.Variable, tf.Tensor], None] | None:
        """A subclass's own update of one variable, given the gradient, it and the rate."""
        names = (
            "_resource_apply_dense",
            "_resource_apply_sparse",
            "_resource_apply_sparse_duplicate_indices",
        )
        if all(getattr(type(self), name) is getattr(HostOptimizer, name) for name in names):
            return None

        def update(gradient: Any, variable: tf.Variable, rate: tf.Tensor) -> None:
            is_sparse = isinstance(gradient, tf.IndexedSlices)
            takes = self._sparse_apply_args if is_sparse else self._dense_apply_args
            more = {"apply_state": self._prepare([variable])} if "apply_state" in takes else {}
            with patched(self, "_apply_alone", self._apply_rule):
                if is_sparse:
                    rows, ids = gradient.values, gradient.indices
                    self._resource_apply_sparse_duplicate_indices(rows, variable, ids, **more)
                else:
                    self._resource_apply_dense(gradient, variable, **more)

        return update


class HostWrapper(HostOptimizer):
    """Has no step count or learning rate of its own."""

    def __init__(self, optimizer: Optimizer, name: str | None) -> None:
        super().__init__(None, name)
        self.inner_optimizer = optimizer
        self._track_trackable(optimizer, "inner_optimizer")

    @property
    def lr(self) -> Any:
        return self.learning_rate

    def _create_all_weights(self, var_list: Sequence[Variable]) -> None:
        self.inner_optimizer._create_all_weights(var_list)
        super()._create_all_weights(var_list)

    def _decayed_lr(self, var_dtype: tf.DType) -> tf.Tensor:
        return self.inner_optimizer._decayed_lr(var_dtype)

    def _aggregate_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return self.inner_optimizer._aggregate_gradients(grads_and_vars)

    def _transform_unaggregated_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return self.inner_optimizer._transform_unaggregated_gradients(grads_and_vars)

    @property
    def weights(self) -> list[Variable]:
        return self.inner_optimizer.weights + self._own_weights()

    def _set_weights(self, weights: Sequence[np.ndarray]) -> None:
        keras.optimizers.legacy.Optimizer.set_weights(self, weights)
