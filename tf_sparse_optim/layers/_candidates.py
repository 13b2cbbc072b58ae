"""What the layers that score queries against a table's rows have in common."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import choice
from tf_sparse_optim._host.keras.table_layers import TakesKeys
from tf_sparse_optim._host.keras_api import keras, require_working_keras
from tf_sparse_optim._table.search import SCORES, Catalogue
from tf_sparse_optim.layers._features import config_of, hold_table, table_from
from tf_sparse_optim.layers._keyed import KeyedEmbedding


class ScoresRows(TakesKeys):
    """A base. `_settings` names the constructor's other arguments."""

    def __init__(self, table: Any, score: str, **kwargs: Any) -> None:
        require_working_keras(self)
        hold_table("table", table)
        super().__init__(**kwargs)
        self.table, self.score = table, choice("score", score, SCORES)
        self._is_keyed = isinstance(table, KeyedEmbedding)
        self._first = int(self._is_keyed or bool(table.mask_zero))

    @property
    def _precision(self) -> tf.DType:
        return tf.float64 if self.table.variable_dtype == "float64" else tf.float32

    def _catalogue(self) -> Catalogue:
        table = self.table
        if self._is_keyed:
            return Catalogue(table._base(), self._first, table._map)
        is_computed = table._is_quantized_table() or getattr(table, "lora_enabled", False)
        return Catalogue(table._base(), self._first, None, table._rows if is_computed else None)

    def _check_width(self, shape: Any) -> None:
        shape = tf.TensorShape(shape)
        if not shape.rank or shape[-1] != self.table.output_dim:
            raise ValueError(
                f"`queries` must end in the table's width, {self.table.output_dim}, got {shape}."
            )

    def _queries(self, queries: Any) -> tf.Tensor:
        queries = tf.cast(
            tf.convert_to_tensor(queries, dtype_hint=self._precision), self._precision
        )
        self._check_width(queries.shape)
        return queries

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _config_with(self, convert: Callable[[Any], Any]) -> dict[str, Any]:
        own = {"table": convert(self.table), "score": self.score, **self._settings()}
        return {**keras.layers.Layer.get_config(self), **own}

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return self._config_with(config_of)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """The layer that `get_config` describes."""
        score = config.get("score", "dot")  # From `.h5`, Keras 3 makes that `keras.layers.dot`.
        own = {"table": table_from(config["table"]), "score": getattr(score, "__name__", score)}
        return cls(**{**config, **own})
