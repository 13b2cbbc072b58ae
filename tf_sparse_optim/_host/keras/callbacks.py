"""Base classes for the callbacks that need more than Keras's public hooks."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras_api import keras, require_working_keras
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
