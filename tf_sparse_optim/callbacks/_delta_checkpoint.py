"""Restores and saves delta checkpoints in `fit`."""

import os
from typing import Any

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.keras.callbacks import BatchCallback
from tf_sparse_optim.tables._checkpoints.checkpoints import Checkpoints
from tf_sparse_optim.tables._checkpoints.files import Folder
from tf_sparse_optim.tables._checkpoints.inventory import step_of


class DeltaCheckpoint(BatchCallback):
    """Restores the newest state when `fit` begins, and saves as it goes and when it ends.

    See `tso.tables.Checkpoints`. A model that has taken steps already is not restored. The data
    are yours to resume: call `Checkpoints.restore` first to learn the step, and `initial_epoch`.

    Args:
        directory: Where the checkpoints are.
        save_freq: "epoch", or a number of batches.
        full_every: One save in so many is whole.
        keep: How many whole saves stay, with their deltas.

    >>> callback = tso.callbacks.DeltaCheckpoint("checkpoints", save_freq=1000)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        *,
        full_every: int = 20,
        keep: int = 2,
    ) -> None:
        super().__init__()
        if save_freq != "epoch":
            save_freq = integer("save_freq", save_freq, at_least=1, hint='Or give "epoch".')
        self.directory, self.save_freq = os.fspath(directory), save_freq
        self.full_every = integer("full_every", full_every, at_least=1)
        self.keep = integer("keep", keep, at_least=1)
        self._checkpoints: Any = None

    def _hears_batches(self) -> bool:
        return self.save_freq != "epoch"

    def on_train_begin(self, logs: Any = None) -> None:
        self._unsaved, self._batch = 0, -1
        if self._checkpoints is None or self._checkpoints.model is not self.model:
            options = {"full_every": self.full_every, "keep": self.keep}
            self._checkpoints = Checkpoints(self.model, self.directory, **options)
        if not step_of(self.model.optimizer) and Folder(self.directory).names():
            self._checkpoints.restore()

    def _save(self) -> None:
        self._checkpoints.save()
        self._unsaved = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch = -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._unsaved, self._batch = self._unsaved + batch - self._batch, batch
        if isinstance(self.save_freq, int) and self._unsaved >= self.save_freq:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.save_freq == "epoch":
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        if self._unsaved:
            self._save()
