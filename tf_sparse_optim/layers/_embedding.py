"""An embedding whose lookups cost only their rows, and see exact mode's caught-up values."""

import inspect
from typing import Any

from tf_sparse_optim._host.arguments import number, optional
from tf_sparse_optim._host.distribute.servers import cluster_of
from tf_sparse_optim._host.distribute.variables import on_mirrored_workers
from tf_sparse_optim._host.distribute.workers import Split, Workers, creating_own, current_workers
from tf_sparse_optim._host.keras.table_layers import refuse_what_cannot_be_built
from tf_sparse_optim._host.keras_api import register, require_working_keras
from tf_sparse_optim._host.patches.methods import patched
from tf_sparse_optim._host.sessions import in_session
from tf_sparse_optim._table.initial import first_rows
from tf_sparse_optim._table.split import claim, refuse_share
from tf_sparse_optim.layers._held import Holdable
from tf_sparse_optim.layers._table_layer import TableLayer


@register
class Embedding(Holdable, TableLayer):
    """Keras's `Embedding`, with its arguments and weights, made for big tables.

    A lookup never copies the table. An id that is negative or too large is an error, which under
    XLA gives a row of NaN and is raised later. With an `exact=True` optimizer, whatever reads the
    table sees the rows that the dense optimizer would have produced.

    Args:
        lookup_l2: Adds `lookup_l2 * sum(row**2)` to the loss, once for each distinct row that a
            call looks up. Unlike `embeddings_regularizer`, it keeps the gradient sparse.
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
        if self.built and (self._is_held or self._codec):  # Each holder's config builds it.
            return
        size, workers = self.input_dim * self._row_bytes(), current_workers()
        split = (
            workers.split(self.name, self.input_dim, size, "row")
            if workers and not self._codec
            else None
        )
        rows = split.own_rows if split else self.input_dim
        setting = f"an `input_dim` of {self.input_dim:,}"
        refuse_what_cannot_be_built(self, setting, rows * self._row_bytes())
        if split and getattr(self, "lora_rank", None):
            refuse_share(self.name, "it cannot have LoRA", "Leave out `lora_rank`")
        if self._codec:
            self._add_codes(self.input_dim)
            self.built = True
        elif initializer := self._first_rows(size, workers, split):
            with (
                creating_own(workers),
                patched(self, "input_dim", rows),
                patched(self, "embeddings_initializer", initializer),
            ):
                super().build(input_shape)
        else:
            super().build(input_shape)
        if split:
            claim(self._base(), split)
        self._expect_lookups()

    def _first_rows(self, size: int, workers: Workers | None, split: Split | None) -> Any:
        """Under any other strategy with several machines, TensorFlow draws and sends them."""
        if in_session() or cluster_of([]) or (on_mirrored_workers() and not workers):
            return None
        shape = self.input_dim, self.output_dim
        return first_rows(self.embeddings_initializer, shape, size, workers, split)

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        """As the stock layer's. Keras would refuse any subclass, unless told not to check."""
        if self._codec:
            raise NotImplementedError(f"'{self.name}' is already quantized.")  # Keras skips it.
        usual = inspect.signature(super().quantize).bind(*args, **kwargs)
        if "type_check" in usual.signature.parameters and self.__module__.startswith(__package__):
            usual.arguments["type_check"] = False
        super().quantize(*usual.args, **usual.kwargs)

    def quantized_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {**super().get_config(), "lookup_l2": self.lookup_l2}
