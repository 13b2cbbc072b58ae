"""Reaching into a running `model.fit`, where Keras offers no hook."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute import on_server
from tf_sparse_optim._host.keras_api import KERAS_3, keras
from tf_sparse_optim._host.tracing import callers


def running_fit() -> FrameType | None:
    """The frame of the innermost `fit` on the stack."""
    return _first_fit(callers())


def _dispatching_fit() -> FrameType | None:
    """A `fit` in any thread. On parameter servers, other threads than its own call its steps."""
    # Private, though documented: Python's only view of other threads.
    tops = sys._current_frames().values()
    return _first_fit(frame for top in tops for frame, _ in traceback.walk_stack(top))


def _first_fit(frames: Iterable[FrameType]) -> FrameType | None:
    for frame in frames:
        if frame.f_code.co_name == "fit" and isinstance(frame.f_locals.get("self"), keras.Model):
            return frame
    return None


class _Finalizer(keras.callbacks.Callback):
    def __init__(self, optimizer: Any, model: Any, others: list[Any]) -> None:
        super().__init__()
        self.optimizer, self.variables, self.others = optimizer, model.trainable_variables, others

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Up to 2.15, `EarlyStopping` sets the weights here, and averages must see the old ones.
        if any(getattr(other, "restore_best_weights", False) for other in self.others):
            self.optimizer.catch_up()

    def on_train_end(self, logs: Any = None) -> None:
        self.optimizer.finalize_variable_values(self.variables)


def finalize_after_fit(optimizer: Any) -> None:
    """Has Keras 2's `fit` end by finalizing an `OptimizerV2`, as it does other optimizers."""
    if KERAS_3:
        return
    fit = _dispatching_fit() if on_server(optimizer.iterations) else running_fit()
    callbacks = getattr(fit and fit.f_locals.get("callbacks"), "callbacks", None)
    if fit is None or callbacks is None:
        return
    if not any(isinstance(c, _Finalizer) and c.optimizer is optimizer for c in callbacks):
        callbacks.insert(0, _Finalizer(optimizer, fit.f_locals["self"], list(callbacks)))


def second_train_function(model: Any) -> Any:
    """A train function with traces of its own. The model keeps the one that it had."""
    names = ["train_function"] if KERAS_3 else ["train_function", "train_tf_function"]
    kept = {name: getattr(model, name, None) for name in names}
    try:
        model.make_train_function(force=True)
        return model.train_function
    finally:
        vars(model).update(kept)


class BatchCallback(keras.callbacks.Callback):
    """A callback that can do without its batch hooks where Keras forbids them."""

    # Private: Keras 2 asks this, and refuses a yes under `ParameterServerStrategy`.
    def _implements_train_batch_hooks(self) -> bool:
        return self._hears_batches()

    def _hears_batches(self) -> bool:
        return not isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)


class CheckpointWithin(keras.callbacks.ModelCheckpoint):
    """A `ModelCheckpoint` that saves inside a context of its subclass."""

    _while_saving: Callable[..., contextlib.AbstractContextManager[Any]]

    # Private: the public hooks also run on the batches and epochs that save nothing.
    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._while_saving():
            super()._save_model(*args, **kwargs)
