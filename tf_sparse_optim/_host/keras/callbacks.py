"""Base classes for the callbacks that need more than Keras's public hooks."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras.tree import set_untracked
from tf_sparse_optim._host.keras_api import KERAS_3, Model, keras, require_working_keras
from tf_sparse_optim._host.patches.fit import running_fit
from tf_sparse_optim._host.sessions import refuse_sessions


class Callback(keras.callbacks.Callback):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_working_keras(self)
        refuse_sessions(type(self).__name__)
        super().__init__(*args, **kwargs)


class BatchCallback(Callback):
    """A callback that can do without its batch hooks where Keras forbids them."""

    # Private: Keras 2 asks this, and refuses a yes under `ParameterServerStrategy`.
    def _implements_train_batch_hooks(self) -> bool:
        return self._hears_batches()

    def _hears_batches(self) -> bool:
        return not isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)


class CheckpointWithin(Callback, keras.callbacks.ModelCheckpoint):
    """A `ModelCheckpoint` that saves inside a context of its subclass."""

    _while_saving: Callable[..., contextlib.AbstractContextManager[None]]

    # Private: the public hooks also run on the batches and epochs that save nothing.
    def _save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._while_saving():
            super()._save_model(*args, **kwargs)


def first_epoch_of_fit() -> int | None:
    """The `initial_epoch` of the running `fit`, which Keras tells no callback, or None."""
    return int(fit.f_locals["initial_epoch"]) if (fit := running_fit()) else None


def begin_at_epoch(model: Model, epoch: int | None) -> None:
    """From `on_train_begin`, by the private hooks of `BackupAndRestore`. None takes it back."""
    if KERAS_3:
        model._initial_epoch = epoch
        return
    state = types.SimpleNamespace(maybe_load_initial_counters_from_ckpt=lambda *_, **__: (epoch, 0))
    set_untracked(model, "_training_state", None if epoch is None else state)


def pass_over(model: Model, batches: int, logs: dict[str, float]) -> None:
    """From `on_train_batch_begin`: `fit` draws so many batches, and does not train on them."""
    usual, fit = model.train_function, running_fit()

    def draw(iterator: Any) -> dict[str, tf.Tensor]:
        set_untracked(model, "train_function", usual)
        if fit is not running_fit():  # Another callback ended that one.
            return usual(iterator)
        for _ in range(batches):
            if next(iterator, None) is None:
                raise ValueError(
                    f"The fit that did not finish had done {batches} batches, and this data has "
                    "fewer. To keep the state and drop that place, call `save()` on a "
                    "tso.tables.Checkpoints of the same directory."
                )
        return {name: tf.constant(value) for name, value in logs.items()}

    set_untracked(model, "train_function", draw)


def callbacks_of_fit() -> list[Any]:
    """The list that the running `fit` goes through, or none."""
    return getattr((fit := running_fit()) and fit.f_locals["callbacks"], "callbacks", [])


def after_all_callbacks(hook: str, work: Callable[[], object]) -> None:
    """From that hook. The loop over the callbacks also reaches one that is added meanwhile."""
    fit, held = running_fit(), callbacks_of_fit()
    if not held:
        work()
        return

    def last(*_: Any, **__: Any) -> None:
        callback.is_spent = True
        while getattr(held[-1], "is_spent", False):  # Removing another would make the loop skip.
            held.pop()
        if fit is running_fit():
            work()

    held.append(callback := keras.callbacks.Callback())
    setattr(callback, hook, last)
