"""Saves a model with its averaged weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.distribute.variables import local, on_each_replica
from tf_sparse_optim._host.keras.callbacks import CheckpointWithin
from tf_sparse_optim._host.keras.stock import layers_of
from tf_sparse_optim._host.keras_api import Variable
from tf_sparse_optim._table.average import RunningAverage
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._rows import Rows, read
from tf_sparse_optim.optimizers._base import Base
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
        super().__init__(filepath, *args, **kwargs)
        self.update_weights = flag("update_weights", update_weights)

    def _keepers(self) -> list[tuple[Base, RunningAverage]]:
        ours = [layer for layer in layers_of(self.model.optimizer) if isinstance(layer, Base)]
        ours = [layer for layer in ours if isinstance(layer, Averaging)][:1] or ours
        if not (keepers := [(o, average) for o in ours if (average := o._running_average())]):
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
        def keep(variable: Variable, average: RunningAverage) -> None:
            trained, write = read(local(variable)), Table.of(variable).write
            restore.callback(
                on_each_replica, variable, functools.partial(write, Rows(), trained, None, average)
            )

        with contextlib.ExitStack() as restore:
            for optimizer, average in self._keepers():
                for variable in optimizer._known():
                    if not self.update_weights:
                        keep(variable, average)
                    average.replace(variable)
            yield
