"""Restores and saves delta checkpoints in `fit`."""

import math
import numbers
import os
from typing import Any

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.keras import callbacks, fit_state
from tf_sparse_optim._host.keras.callbacks import BatchCallback
from tf_sparse_optim._host.patches.fit import finalize_after_fit
from tf_sparse_optim.tables._checkpoints.checkpoints import Attach, Checkpoints

_METRICS = "metrics"


def _best_of(name: str, watcher: Any) -> str:
    return f"{name}, weights of epoch {watcher.best_epoch}"


class DeltaCheckpoint(BatchCallback):
    """Restores the newest state when `fit` begins, and saves as it goes and when it ends.

    See `tso.tables.Checkpoints`. A `fit` that did not finish goes on from the epoch and the batch
    of its last save, with its metrics and with what `EarlyStopping`, `ModelCheckpoint` and
    `ReduceLROnPlateau` had seen. After one that did, a new one runs all its epochs. At the end of
    an epoch and of `fit`, it saves after all other callbacks. A model that has saved or restored
    there already is not restored again, and any other that has taken steps is refused.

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
        self._epoch: Any = None
        self.params: dict[str, Any] = {}  # A `CallbackList` of the user's may set none.

    def _hears_batches(self) -> bool:
        return self.save_freq != "epoch"

    def on_train_begin(self, logs: Any = None) -> None:
        if self._checkpoints is None or self._checkpoints.model is not self.model:
            options: dict[str, Any] = {"full_every": self.full_every, "keep": self.keep}
            self._checkpoints = Checkpoints(self.model, self.directory, **options)
        checkpoints, lineage = self._checkpoints, self._checkpoints._lineage
        if not checkpoints._folder.names():
            lineage.progress = None
        elif lineage.step is None and not checkpoints._step():
            self._say(f"restored step {checkpoints.restore()} from {self.directory}")
        elif checkpoints._is_chief:
            checkpoints._require_newest()
        self._first, self._epoch = callbacks.first_epoch_of_fit(), None
        self._unsaved = self._batches = self._calls = 0
        self._resumed: dict[str, Any] | None = None
        self._metrics: Any = None  # Of the batches before a resume, until a step has built them.
        self._written: set[str] = set()
        # A new optimizer begins a new run.
        is_same_run = lineage.progress and checkpoints._step() >= lineage.step
        if is_same_run and self._first is not None and lineage.progress["epoch"] >= self._first:
            self._resume(lineage.progress)

    def _resume(self, progress: dict[str, Any]) -> None:
        self._resumed, epochs = progress, self.params.get("epochs", math.inf)
        epoch = self.params.get("epochs", 0) if progress.get("stopped") else 0
        epoch = max(epoch, progress["epoch"])
        if not self._is_of_a_later_fit(progress):
            callbacks.after_all_callbacks("on_train_begin", lambda: self._remind(progress))
        callbacks.begin_at_epoch(self.model, epoch)
        batch = f", batch {progress['batches'] + 1}" if progress["batches"] else ""
        where = f"at epoch {epoch + 1}/{epochs}{batch}" if epoch < epochs else "with no epoch left"
        self._say(f"resuming the fit that did not finish, {where}")

    def _is_of_a_later_fit(self, progress: dict[str, Any]) -> bool:
        """Of the same script, which is being run again."""
        return progress["first"] >= self.params.get("epochs", math.inf)

    def _remind(self, progress: dict[str, Any]) -> None:
        """The other callbacks, which have just reset themselves."""
        for name, watcher in fit_state.watchers().items():
            if counters := progress.get("watchers", {}).get(name):
                fit_state.set_counters(watcher, counters)
            if counters and getattr(watcher, "restore_best_weights", False):
                watcher.best_weights = self._checkpoints._attached(_best_of(name, watcher))
        if progress.get("swapped"):
            fit_state.note_swapped()
        if progress["batches"]:  # They may be all, if the data's length is not known.
            self._metrics = self._checkpoints._attached(_METRICS)
            fit_state.end_epoch_on_last_logs(self.model, lambda: self._calls == progress["calls"])
        if hasattr(self.model.optimizer, "finalize_variable_values"):
            finalize_after_fit(self.model.optimizer)  # A step would, but there may be none left.

    def _say(self, message: str) -> None:
        if self._checkpoints._is_chief:
            print(f"DeltaCheckpoint: {message}.", flush=True)

    def _save(self, epoch: int, batches: int = 0, logs: Any = None) -> None:
        """So many epochs are done, and so many batches of the next."""
        if self._first is None:  # A loop of the user's.
            self._checkpoints.save()
        else:
            self._checkpoints._save(self._progress(epoch, batches, logs), self._attach(batches))
        self._unsaved = 0

    def _progress(self, epoch: int, batches: int, logs: Any) -> dict[str, Any]:
        logs = {k: float(v) for k, v in (logs or {}).items() if isinstance(v, numbers.Real)}
        return {
            "first": self._first,
            "epoch": epoch,
            "batches": batches,
            "calls": self._calls * bool(batches),
            "logs": logs,
            "watchers": {k: fit_state.counters_of(v) for k, v in fit_state.watchers().items()},
            "stopped": bool(self.model.stop_training) and not batches,
            "swapped": fit_state.is_swapped(),
        }

    def _attach(self, batches: int) -> Attach:
        metrics = {_METRICS: fit_state.sums_of_metrics(self.model)} if batches else {}
        best = {
            _best_of(name, watcher): watcher.best_weights
            for name, watcher in fit_state.watchers().items()
            if getattr(watcher, "best_weights", None) is not None
        }
        news = {name: best[name] for name in best.keys() - self._written}
        self._written = set(best)
        return lambda is_delta: {**metrics, **(news if is_delta else best)}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._resumed and self._epoch is None:
            callbacks.begin_at_epoch(self.model, None)
        else:
            self._resumed = None
        self._epoch, self._batches, self._calls = epoch, 0, 0
        if progress := self._checkpoints._lineage.progress:
            progress["swapped"] = False  # A resume in this process would load no weights.

    def _is_done_already(self) -> bool:
        return self._resumed is not None and self._calls < self._resumed["calls"]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._resumed and self._is_done_already():
            count = self._resumed["batches"] if not self._calls else 0
            callbacks.pass_over(self.model, count, self._resumed["logs"])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._is_done_already():
            self._unsaved += batch + 1 - self._batches
            if self._metrics:
                fit_state.add_to_metrics(self.model, self._metrics)
                self._metrics = None
        self._batches, self._calls = batch + 1, self._calls + 1
        is_last = self._first is not None and batch + 1 >= (self.params.get("steps") or math.inf)
        if self._is_due() and not is_last:
            self._save(self._epoch, self._batches, logs)

    def _is_due(self) -> bool:
        return isinstance(self.save_freq, int) and self._unsaved >= self.save_freq

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._metrics = None
        if self.save_freq == "epoch" or self._is_due():
            callbacks.after_all_callbacks("on_epoch_end", lambda: self._save(epoch + 1))

    def on_train_end(self, logs: Any = None) -> None:
        if self._resumed and self._epoch is None:
            callbacks.begin_at_epoch(self.model, None)
            if self._is_of_a_later_fit(self._resumed):
                return
        if self._resumed or self._unsaved or self._epoch is not None:
            callbacks.after_all_callbacks("on_train_end", self._checkpoints.save)
