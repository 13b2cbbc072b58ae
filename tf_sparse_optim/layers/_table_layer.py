"""What makes a Keras `Embedding`, or any subclass of it, look up as ours do."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import gather_over_replicas, replicas
from tf_sparse_optim._host.keras.table_layers import AvoidsXla
from tf_sparse_optim._host.keras_api import KERAS_3, Variable, current, keras, path_of, substitute
from tf_sparse_optim._table.faults import expect_ids
from tf_sparse_optim._table.lookup import checked, expect_lookups, look_up, marked
from tf_sparse_optim._table.pooling import Request, pool
from tf_sparse_optim.layers._casts import as_ids
from tf_sparse_optim.layers._inputs import Restore, densified, to_bags
from tf_sparse_optim.ops._bags import Bags
from tf_sparse_optim.ops._duplicates import first_occurrences
from tf_sparse_optim.ops._rows import Rows


class TableLayer(AvoidsXla, keras.layers.Embedding):
    lookup_l2: float | None = None

    def _is_quantized_table(self) -> bool:
        return bool(getattr(self, "quantization_mode", None))

    def _float_rows(self) -> Variable:
        # Private: under LoRA, Keras 3's `embeddings` computes the whole sum.
        return self._embeddings if KERAS_3 else self.embeddings

    def _base(self) -> Variable:
        return self._float_rows()

    def _divisors(self) -> Variable:
        """Those of the rows, if Keras has quantized them to int8. Early ones scale the columns."""
        if getattr(self, "quantization_mode", None) != "int8" or self.input_dim == self.output_dim:
            return None
        scales = self.embeddings_scale
        is_plain = substitute(scales) is None and self.compute_dtype == scales.dtype == "float32"
        return scales if is_plain and tuple(scales.shape) == (self.input_dim,) else None

    def _expect_lookups(self) -> None:
        if self.built and not self._is_quantized_table():
            expect_lookups(self._base())

    def _working_dtype(self) -> tf.DType:
        return tf.float64 if self.variable_dtype == "float64" else tf.float32

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        """For a vector of checked ids, in the table's own precision."""
        if self._is_quantized_table():
            rows = keras.layers.Embedding.quantized_call(self, tf.maximum(ids, 0))
        else:
            rows = look_up(self._base(), ids)
        if getattr(self, "lora_enabled", False) and not self._is_quantized_table():
            scale = (getattr(self, "lora_alpha", None) or self.lora_rank) / self.lora_rank
            low = tf.matmul(look_up(self.lora_embeddings_a, ids), current(self.lora_embeddings_b))
            rows += tf.cast(scale * low, rows.dtype)
        return marked(rows, ids)

    def _penalty(self, ids: tf.Tensor, rows: tf.Tensor | None = None) -> tf.Tensor:
        """Keras takes the mean of the replicas' penalties, so each has that of the whole batch."""
        if replicas() > 1 and tf.distribute.get_replica_context():
            [ids], rows = gather_over_replicas([ids]), None
        rows = self._rows(ids) if rows is None else rows
        is_first = tf.equal(first_occurrences(ids), tf.range(tf.size(ids)))
        once = Rows(keep=is_first).zero_others(tf.cast(rows, self._working_dtype()))
        return self.lookup_l2 * tf.reduce_sum(tf.square(once))

    def _request(
        self, name: str, ids: Any, weights: Any, combiner: str | None
    ) -> tuple[Request, Restore]:
        dtype = self._working_dtype()
        bags, restore = to_bags(name, ids, weights, combiner is not None, self.mask_zero, dtype)
        expect_ids(bags.ids, self.input_dim)
        return self._request_for(name, bags, combiner or "sum"), restore

    def _request_for(self, name: str, bags: Bags, combiner: str) -> Request:
        def read(ids: tf.Tensor) -> tf.Tensor:
            return tf.cast(self._rows(ids), self._working_dtype())

        divisors = self._divisors()
        is_plain = divisors is not None or not self._is_quantized_table()
        is_plain = is_plain and not getattr(self, "lora_enabled", False)
        return Request(name, bags, combiner, self._base(), read, is_plain, divisors)

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(TableLayer.call(self, inputs.flat_values))
        if getattr(self, "sparse", False):  # Keras 2's option for a SparseTensor of outputs.
            return super().call(inputs)
        return self._embed(densified(inputs) if isinstance(inputs, tf.SparseTensor) else inputs)

    @tf.autograph.experimental.do_not_convert  # On `call`, it would hide the signature from Keras.
    def _embed(self, ids: tf.Tensor) -> tf.Tensor:
        ids = as_ids(name := path_of(self._base()), ids)
        expect_ids(ids, self.input_dim)
        flat = tf.reshape(ids, [-1])
        if (request := self._request_for(name, Bags(flat), "sum")).codec:
            [rows] = pool([request])  # One op checks, reads and decodes.
        else:
            rows = self._rows(flat := checked(self._base(), flat, name))
        if self.lookup_l2:
            self.add_loss(self._penalty(flat, rows))
        outputs = tf.reshape(rows, tf.concat([tf.shape(ids), [self.output_dim]], axis=0))
        outputs.set_shape(ids.shape.concatenate([self.output_dim]))
        return tf.cast(outputs, self.compute_dtype)
