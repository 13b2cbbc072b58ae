"""Symbolic outputs, for Keras 3's `compute_output_spec`."""

from typing import Any

from tf_sparse_optim._host.keras_api import keras


def output_spec(shape: tuple[Any, ...], dtype: str, ids: Any = None, ragged_rank: int = 2) -> Any:
    """It is ragged if `ids` are, and have at least this rank. Before Keras 3.9, nothing is."""
    is_ragged = getattr(ids, "ragged", False) and len(ids.shape) >= ragged_rank
    return keras.KerasTensor(shape, dtype, **({"ragged": True} if is_ragged else {}))
