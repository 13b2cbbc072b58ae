"""What a running `fit` knows beside the model: its callbacks' counters, and its metrics."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.keras.callbacks import callbacks_of_fit
from tf_sparse_optim._host.keras.tree import set_untracked
from tf_sparse_optim._host.keras_api import KERAS_3, Model, keras

_WATCHERS = ("EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau")
_COUNTERS = ("best", "best_epoch", "wait", "stopped_epoch", "cooldown_counter")
_SWAPPED = "_ema_weights_in_model"  # Private, of `SwapEMAWeights`.


def watchers() -> dict[str, Any]:
    """The callbacks that compare epochs, by names that others in the list do not change."""
    found, counts = {}, collections.Counter[str]()
    for callback in callbacks_of_fit():
        for kind in (it for it in _WATCHERS if isinstance(callback, getattr(keras.callbacks, it))):
            counts[name := f"{kind} of {callback.monitor}"] += 1
            found[f"{name}, {counts[name]}"] = callback
    return found


def counters_of(watcher: Any) -> dict[str, Any]:
    return {key: np.asarray(it).tolist() for key, it in vars(watcher).items() if key in _COUNTERS}


def set_counters(watcher: Any, counters: Mapping[str, Any]) -> None:
    if getattr(watcher, "monitor_op", True) is None:
        watcher._set_monitor_op()  # Private. In some versions, it would reset `best` later.
    vars(watcher).update(counters)


def is_swapped() -> bool:
    """Whether the weights and their averages have changed places until the next epoch."""
    return any(getattr(callback, _SWAPPED, False) for callback in callbacks_of_fit())


def note_swapped() -> None:
    for callback in callbacks_of_fit():
        if hasattr(callback, _SWAPPED):
            setattr(callback, _SWAPPED, True)


def _metric_variables(model: Model) -> list[Any]:
    return list({id(it): it for metric in model.metrics for it in metric.variables}.values())


def sums_of_metrics(model: Model) -> list[np.ndarray]:
    return [tf.convert_to_tensor(variable).numpy() for variable in _metric_variables(model)]


def add_to_metrics(model: Model, sums: Sequence[np.ndarray]) -> None:
    """As Keras merges metrics, unless the model has been compiled with others."""
    variables = _metric_variables(model)
    if [tuple(it.shape) for it in variables] == [it.shape for it in sums]:
        for variable, own, more in zip(variables, sums_of_metrics(model), sums):
            variable.assign(own + more)


def end_epoch_on_last_logs(model: Model, condition: Callable[[], bool]) -> None:
    """Private: `fit` would ask the metrics, even if no step has built them."""
    name = "_get_metrics_result_or_logs" if KERAS_3 else "_validate_and_get_metrics_result"

    def once(logs: Any) -> Any:
        object.__delattr__(model, name)
        return logs if condition() else getattr(model, name)(logs)

    set_untracked(model, name, once)
