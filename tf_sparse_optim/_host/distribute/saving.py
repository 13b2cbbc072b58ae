"""Keras's own ways to save, on several workers."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tf_sparse_optim._host.distribute.workers import Workers, names_of_shares, split_of
from tf_sparse_optim._host.keras_api import KERAS_3, Model, keras, raw


def _guarded(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def guarded(model: Model, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        workers = Workers.of(model.distribute_strategy) if model.built else None
        for share in filter(split_of, model.weights if workers else ()):
            raw(share).numpy()  # It refuses, and before Keras has emptied an older file.
        is_file = str(filepath).endswith((".keras", ".h5")) and "://" not in str(filepath)
        is_plain = not args and kwargs.get("overwrite", True) and not kwargs.get("max_shard_size")
        if not (KERAS_3 and workers and is_file and is_plain):
            return save(model, filepath, *args, **kwargs)
        # Keras 3 has no chief, so all workers write the file, perhaps on one disk.
        own = Path(filepath).with_name(f".{workers.index}.{Path(filepath).name}")
        try:
            save(model, own, **kwargs)
            return os.replace(own, filepath)
        finally:
            own.unlink(missing_ok=True)

    return guarded


@functools.cache
def guard_saving() -> None:
    for name in ("save", "save_weights"):
        setattr(keras.Model, name, _guarded(getattr(keras.Model, name)))


def refuse_callbacks(model: Model, callbacks: Sequence[Any]) -> None:
    """Those that would fail after an epoch."""
    shares = names_of_shares(model.weights) if model.built else []
    kinds = keras.callbacks
    for callback in callbacks:
        is_backup = isinstance(callback, kinds.BackupAndRestore)
        copies = getattr(callback, "restore_best_weights", False)
        if shares and (copies or is_backup or isinstance(callback, kinds.ModelCheckpoint)):
            name = "restore_best_weights" if copies else type(callback).__name__
            raise ValueError(
                f"'{shares[0]}' is split among the workers, so `{name}` would keep only one share. "
                "Use tso.callbacks.DeltaCheckpoint, or give the strategy a larger `shard_above`."
            )
        if is_backup and KERAS_3:
            raise ValueError(
                "On several workers, Keras 3's `BackupAndRestore` would delete what another is "
                "writing. Use tso.callbacks.DeltaCheckpoint."
            )
