"""An embedding whose lookups cost only their rows, and see exact mode's caught-up values."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import number, optional
from tf_sparse_optim._host.distribute.sharding import parts
from tf_sparse_optim._host.distribute.supported import (
    refuse_bfloat16_on_workers,
    refuse_shards_in_keras_3,
)
from tf_sparse_optim._host.keras_api import keras, path_of, raw, register, require_working_keras
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.lookup import look_up
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._checks import check_ids, valid_ids
from tf_sparse_optim.ops._duplicates import first_occurrences
from tf_sparse_optim.ops._rows import Rows


@register
class Embedding(keras.layers.Embedding):
    """Keras's `Embedding`, with its arguments and weights, made for big tables.

    A lookup never copies the table. An id that is negative or too large is an error; under XLA,
    where nothing can raise, it gives zeros. With an `exact=True` optimizer, whatever reads the
    table sees the rows that the dense optimizer would have produced. Being a subclass, it is
    quantized only by `model.quantize(mode, type_check=False)`.

    Args:
        lookup_l2: Adds `lookup_l2 * sum(row**2)` to the loss, once for each distinct row that a
            call looks up. Unlike `embeddings_regularizer`, it keeps the gradient sparse. Replicas
            each count their own rows, and Keras takes the mean of their penalties.
        **kwargs: The stock layer's other arguments.

    >>> layer = tso.layers.Embedding(1000, 4, "ones", lookup_l2=0.5)
    >>> tuple(layer(tf.constant([[7, 7, 9]])).shape)
    (1, 3, 4)
    >>> float(layer.losses[0])
    4.0
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        *args: Any,
        lookup_l2: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_working_keras(self)
        lookup_l2 = optional(number, "lookup_l2", lookup_l2, at_least=0)
        super().__init__(
            input_dim, output_dim, embeddings_initializer, embeddings_regularizer, *args, **kwargs
        )
        self.lookup_l2 = lookup_l2

    def build(self, input_shape: Any = None) -> None:
        refuse_shards_in_keras_3()
        refuse_bfloat16_on_workers(self.name, self.variable_dtype)
        super().build(input_shape)
        if self._has_plain_table():
            for part in parts(self.embeddings):
                Table.expect_lookups(part)

    def _has_plain_table(self) -> bool:
        return not (getattr(self, "lora_enabled", None) or getattr(self, "quantization_mode", None))

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        is_plain = self._has_plain_table() and not isinstance(inputs, tf.SparseTensor)
        if not is_plain or raw(self.embeddings) is None:  # None while Keras 3 only infers shapes.
            if self.lookup_l2 and not is_plain:
                raise ValueError("`lookup_l2` needs dense or ragged ids, and a table without LoRA.")
            return super().call(inputs)
        return self._embed(tf.convert_to_tensor(inputs))

    @tf.autograph.experimental.do_not_convert  # On `call`, it would hide the signature from Keras.
    def _embed(self, ids: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(tf.cast(ids, tf.int64), [-1])
        with tf.control_dependencies([check_ids(flat, self.input_dim, path_of(self.embeddings))]):
            flat = valid_ids(tf.identity(flat), self.input_dim)
        rows = look_up(self.embeddings, flat)
        if in_xla():
            rows = Rows(flat).zero_others(rows)
        if self.lookup_l2:
            is_first = tf.equal(first_occurrences(flat), tf.range(tf.size(flat)))
            once = Rows(keep=is_first).zero_others(tf.cast(rows, working_dtype(self.embeddings)))
            self.add_loss(self.lookup_l2 * tf.reduce_sum(tf.square(once)))
        outputs = tf.reshape(rows, tf.concat([tf.shape(ids), [self.output_dim]], axis=0))
        outputs.set_shape(ids.shape.concatenate([self.output_dim]))
        return tf.cast(outputs, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {**super().get_config(), "lookup_l2": self.lookup_l2}
