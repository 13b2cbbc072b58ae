"""Where the Kerases differ in how their layers multiply."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.keras.tree import set_untracked
from tf_sparse_optim._host.keras_api import KERAS_3, Variable


def depthwise_kernel_of(layer: Any) -> Variable:
    return layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel


def calls_convolution_op(call: Callable[..., Any]) -> bool:
    """Whether a stock `call` uses the hook for subclasses. That of Keras 3's Conv1D does not."""
    return "convolution_op" in call.__code__.co_names


def has_patched_call(layer: Any) -> bool:
    """Saving in Keras 2 also leaves a `call` on each layer, but that is the class's own."""
    own = vars(layer).get("call")
    return own is not None and getattr(own, "__func__", None) is not type(layer).call


def step_through_cell(layer: Any) -> None:
    """LSTM and GRU would hand their cell's weights to a fused kernel, and never call the cell."""
    for switch in ("use_cudnn", "_could_use_gpu_kernel"):  # Private, in Keras 2.
        if switch in vars(layer):
            set_untracked(layer, switch, False)


def _masked(cell: Any, kind: str, x: tf.Tensor, training: Any, gates: int) -> list[tf.Tensor]:
    if not getattr(cell, kind) or not (tf.is_tensor(training) or training):
        return [x]
    if KERAS_3:
        masks = getattr(cell, f"get_{kind}_mask")(x)
    else:
        masks = getattr(cell, f"get_{kind}_mask_for_cell")(x, training, count=gates)
    is_shared = getattr(cell, "implementation", 1) != 1
    return [x * mask for mask in tf.nest.flatten(masks)[: 1 if is_shared else None]]


@tf.autograph.experimental.do_not_convert
def dropped_out(
    cell: Any, inputs: tf.Tensor, state: tf.Tensor, training: Any, gates: int
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """A cell's inputs and state after dropout: one of each, or one for each gate."""
    return (
        _masked(cell, "dropout", inputs, training, gates),
        _masked(cell, "recurrent_dropout", state, training, gates),
    )


def carries_dropped_state(cell: Any) -> bool:
    """Until Keras 3 gave each gate a mask, its GRU also carried the state on after dropout."""
    return KERAS_3 and not hasattr(cell, "dropout_mask_count")
