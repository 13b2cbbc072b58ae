"""Which layer is running, and whether its result will be used."""

import sys
from collections.abc import Container
from typing import Any

from tf_sparse_optim._host.keras_api import KERAS_3, PACKAGE, keras
from tf_sparse_optim._host.patches.stack import _frames


def innermost_layer(ids: Container[int]) -> Any:
    """The innermost caller that is one of these layers, or None."""
    callers = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_argcount)
    return next((it for it in callers if id(it) in ids), None)


def training_flag(layer: Any) -> Any:
    """Private: Keras tells this only to a layer whose `call` has the argument."""
    if KERAS_3:
        return getattr(layer._get_call_context(), "training", None)
    return sys.modules[f"{PACKAGE.__name__}.src.engine.base_layer_utils"].call_context().training


def while_calling() -> dict[Any, Any]:
    """A dict that lasts until the outermost call of a layer returns."""
    calls = [
        frame
        for frame in _frames()
        if frame.f_code.co_name == "__call__"
        and isinstance(frame.f_locals.get("self"), keras.layers.Layer)
    ]
    return calls[-1].f_locals.setdefault("tf_sparse_optim_call", {}) if calls else {}


def in_trial_step() -> bool:
    """Private: before its loop, Keras's `rnn` steps a cell once, only to learn its shapes."""
    return any(
        "input_time_zero" in frame.f_locals and "output_time_zero" not in frame.f_locals
        for frame in _frames()
        if frame.f_code.co_name == "rnn"
    )
