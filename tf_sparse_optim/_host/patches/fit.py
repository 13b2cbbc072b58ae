"""Changes to `model.fit` and to what it creates, where Keras offers no hook."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import on_server
from tf_sparse_optim._host.keras_api import KERAS_3, Model, Optimizer, keras
from tf_sparse_optim._host.patches.stack import running


def running_fit(in_any_thread: bool = False) -> FrameType | None:
    return running(keras.Model, "fit", in_any_thread)


def is_fitted_elsewhere(model: Model) -> bool:
    """Whether another thread is in this model's `fit`."""
    fit = None if running_fit() else running_fit(in_any_thread=True)
    return fit is not None and fit.f_locals["self"] is model


def trace_anew(model: Model) -> None:
    """Drops a model's traces, even within `fit`. A callback's own train function stays."""
    model.test_function = model.predict_function = None
    if model.train_function is not None and not isinstance(model.train_function, StandIn):
        model.make_train_function(force=True)


def finalize_after_fit(optimizer: Optimizer) -> None:
    """Has Keras 2's `fit` end by finalizing an `OptimizerV2`, as it does other optimizers."""
    # On parameter servers, other threads than its own call its steps.
    fit = None if KERAS_3 else running_fit(in_any_thread=on_server(optimizer.iterations))
    callbacks = getattr(fit and fit.f_locals.get("callbacks"), "callbacks", None)
    if fit and callbacks and all(vars(c).get("finalizes") is not optimizer for c in callbacks):
        variables = fit.f_locals["self"].trainable_variables
        callbacks.insert(0, keras.callbacks.LambdaCallback(finalizes=optimizer))
        callbacks[0].on_train_end = lambda logs: optimizer.finalize_variable_values(variables)


def keep_loss_scaling_sparse() -> None:
    """Keras 3's `LossScaleOptimizer` densifies gradients to see if they are finite. Mends it.

    `compile` creates it out of the user's sight, and it builds us without saying who it is.
    """

    def all_finite(gradients: Sequence[Any]) -> tf.Tensor:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients]
        return tf.reduce_all([tf.reduce_all(tf.math.is_finite(v)) for v in values if v is not None])

    if outer := running(keras.optimizers.LossScaleOptimizer, "build"):
        outer.f_locals["self"].check_finite = all_finite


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
        self._plain: Callable[..., Any] = plain._plain if isinstance(plain, StandIn) else plain
        self._model, self._fit, self.stays = model, running_fit(), False
        model.__dict__["train_function"] = self

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def leave(self) -> None:
        self._model.__dict__["train_function"] = self._plain

    def is_current(self) -> bool:
        """False if another callback ended the fit before this was called."""
        return self._fit is None or self._fit is running_fit()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_current = self.is_current()
        if not (is_current and self.stays):
            self.leave()
        return (self.run if is_current else self._plain)(*args, **kwargs)
