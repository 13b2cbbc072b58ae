"""Which layer is running, and whether its result will be used."""

from collections.abc import Container
from typing import Any

from tf_sparse_optim._host.patches.stack import _frames


def innermost_layer(ids: Container[int]) -> Any:
    """The innermost caller that is one of these layers, or None."""
    callers = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_argcount)
    return next((it for it in callers if id(it) in ids), None)


def in_trial_step() -> bool:
    """Private: before its loop, Keras's `rnn` steps a cell once, only to learn its shapes."""
    return any(
        "input_time_zero" in frame.f_locals and "output_time_zero" not in frame.f_locals
        for frame in _frames()
        if frame.f_code.co_name == "rnn"
    )
