"""Saves a model with its averaged weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.fit import CheckpointWithin
from tf_sparse_optim._host.keras_api import require_working_keras
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim._host.stock import layers_of
from tf_sparse_optim.ops._rows import assign, read
from tf_sparse_optim.optimizers._core.optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._wrappers.averaging import Averaging


class AverageModelCheckpoint(CheckpointWithin):
    """A `ModelCheckpoint` that saves the averages of `MovingAverage`, `SWA` or our `use_ema`.

    Args:
        update_weights: Whether training goes on from the averages. If not, the trained weights are
            kept in memory during the save, and put back even if it fails.
        filepath: Where to save.
        **kwargs: The other arguments of `ModelCheckpoint`.

    >>> callback = tso.callbacks.AverageModelCheckpoint(False, "averaged.keras")
    """

    def __init__(self, update_weights: bool, filepath: Any, *args: Any, **kwargs: Any) -> None:
        require_working_keras(self)
        refuse_sessions(type(self).__name__)
        super().__init__(filepath, *args, **kwargs)
        self.update_weights = flag("update_weights", update_weights)

    def _keepers(self) -> list[Any]:
        layers = list(layers_of(self.model.optimizer))
        wrappers = [layer for layer in layers if isinstance(layer, Averaging)]
        keepers = wrappers[:1] or [
            o for o in layers if isinstance(o, SparseOptimizer) and o.use_ema
        ]
        if not keepers:
            raise TypeError(
                "AverageModelCheckpoint needs tso.optimizers.MovingAverage, SWA, or one of our "
                f"optimizers with `use_ema=True`, got {type(self.model.optimizer).__name__}."
            )
        return keepers

    def on_train_begin(self, logs: Any = None) -> None:
        self._keepers()
        super().on_train_begin(logs)

    @contextlib.contextmanager
    def _while_saving(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for weights, mean in [
                pair for keeper in self._keepers() for pair in keeper._averages()
            ]:
                if not self.update_weights:
                    restore.callback(assign, weights, read(weights))
                assign(weights, tf.cast(read(mean), weights.dtype))
            yield
