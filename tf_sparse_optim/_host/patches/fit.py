"""Changes to `model.fit` and to what it creates, where Keras offers no hook."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import holds_on_all_replicas, on_server, replicas
from tf_sparse_optim._host.keras_api import KERAS_3, Model, Optimizer, keras
from tf_sparse_optim._host.patches.methods import patched
from tf_sparse_optim._host.patches.stack import calls_on, running


def running_fit(in_any_thread: bool = False) -> FrameType | None:
    return running(keras.Model, "fit", in_any_thread)


def is_fitted_elsewhere(model: Model) -> bool:
    """Whether another thread is in this model's `fit`."""
    fit = None if running_fit() else running_fit(in_any_thread=True)
    return fit is not None and fit.f_locals["self"] is model


def models_in_training() -> list[Model]:
    """Those in `fit` or `train_on_batch`. Replicas trace their steps in other threads."""
    calls = calls_on(keras.Model, ("fit", "train_on_batch"), any_thread=True)
    return [frame.f_locals["self"] for frame in calls]


def trace_anew(model: Model) -> None:
    """Drops a model's traces, even within `fit`."""
    model.test_function = model.predict_function = None
    if isinstance(model.train_function, StandIn):
        model.train_function.plain = second_train_function(model)
    elif model.train_function is not None:
        model.make_train_function(force=True)


def at_end_of_fit(key: object, work: Callable[[Model, list[Any]], None], anywhere: bool) -> None:
    """If a `fit` is running, in this thread or `anywhere`, has it end with `work`, once a `key`.

    That gets the model and its callbacks, and comes before them.
    """
    fit = running_fit(anywhere)
    callbacks = getattr(fit and fit.f_locals.get("callbacks"), "callbacks", None)
    if fit and callbacks and all(vars(c).get("finalizes") is not key for c in callbacks):
        model = fit.f_locals["self"]
        callbacks.insert(0, keras.callbacks.LambdaCallback(finalizes=key))
        callbacks[0].on_train_end = lambda logs: work(model, callbacks)


def finalize_after_fit(optimizer: Optimizer) -> None:
    """Has Keras 2's `fit` end by finalizing an `OptimizerV2`, as it does other optimizers."""

    def finalize(model: Model, callbacks: list[Any]) -> None:
        # Keras 3 restores the best weights after this, and Keras 2 before.
        stoppers = [c for c in callbacks if getattr(c, "restore_best_weights", False)]
        if not any(getattr(c, "stopped_epoch", 0) and c.best_weights for c in stoppers):
            optimizer.finalize_variable_values(model.trainable_variables)

    if not KERAS_3:  # On parameter servers, other threads than its own call its steps.
        at_end_of_fit(optimizer, finalize, anywhere=on_server(optimizer.iterations))


def around_loss_scaling(stand_in: Callable[[list[Any]], tuple[list[Any], Any]]) -> None:
    """Keras 3's `LossScaleOptimizer` densifies gradients to see if they are finite, and divides a
    row for each id, and asks only the first replica. Mends it. `compile` creates it out of the
    user's sight, and it builds us without saying who it is.

    `stand_in` gives what it shall have in place of the gradients, and the way back.
    """
    if not (frame := running(keras.optimizers.LossScaleOptimizer, "build")):
        return
    outer = frame.f_locals["self"]

    def all_finite(gradients: Sequence[Any]) -> tf.Tensor:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        values = list({id(v): v for v in values if v is not None}.values())
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(v)) for v in values])
        return holds_on_all_replicas(finite)

    def apply(grads: Any, trainable_variables: Any = None) -> None:
        inner = outer.inner_optimizer
        if replicas() > 1:  # Their threads would share the patch below.
            return type(outer).apply(outer, grads, trainable_variables)
        given, back = stand_in(list(grads))

        def apply_inner(unscaled: Any, trainable_variables: Any = None) -> None:
            type(inner).apply(inner, back(unscaled), trainable_variables)

        with patched(inner, "apply", apply_inner):
            return type(outer).apply(outer, given, trainable_variables)

    vars(outer).update(
        check_finite=all_finite, apply=tf.autograph.experimental.do_not_convert(apply)
    )


def before_fit_on(strategy: tf.distribute.Strategy, check: Callable[[Model], None]) -> None:
    """On several machines Keras 3's `fit` fails before it first looks at the optimizer, with an
    error that names no cure. Its first call to the strategy is the only place to say more.
    """

    def distribute(*args: Any, **kwargs: Any) -> Any:
        if fit := running_fit():
            check(fit.f_locals["self"])
        return type(strategy).experimental_distribute_dataset(strategy, *args, **kwargs)

    strategy.experimental_distribute_dataset = distribute


def second_train_function(model: Model) -> Callable[..., Any]:
    """A train function with traces of its own. The model keeps the one that it had."""
    names = ["train_function"] if KERAS_3 else ["train_function", "train_tf_function"]
    kept = {name: getattr(model, name, None) for name in names}
    try:
        model.make_train_function(force=True)
        return model.train_function
    finally:
        model.__dict__.update(kept)


class StandIn:
    """Takes the place of a model's train function, until it is called or, if it `stays`, until
    it is called from outside this fit. A subclass takes the step, in `run`.
    """

    def __init__(self, model: Model) -> None:
        plain = model.train_function
        self.plain: Callable[..., Any] = plain.plain if isinstance(plain, StandIn) else plain
        self._model, self._fit, self.stays = model, running_fit(), False
        model.__dict__["train_function"] = self

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def leave(self) -> None:
        self._model.__dict__["train_function"] = self.plain

    def is_current(self) -> bool:
        """False if another callback ended the fit before this was called."""
        return self._fit is None or self._fit is running_fit()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_current = self.is_current()
        if not (is_current and self.stays):
            self.leave()
        return (self.run if is_current else self.plain)(*args, **kwargs)
