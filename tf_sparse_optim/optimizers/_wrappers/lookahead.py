"""Lookahead."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim.ops._rounding import SYNCHRONIZATION, stream_of
from tf_sparse_optim.ops._rows import Rows
from tf_sparse_optim.optimizers._core.gradient import Gradient
from tf_sparse_optim.optimizers._core.options import share
from tf_sparse_optim.optimizers._core.pending import XLA_SWEEP, PendingRows
from tf_sparse_optim.optimizers._wrappers.wrapper import Wrapper


@register
class Lookahead(Wrapper):
    """Lookahead (Zhang et al., arXiv 1907.08610), as in TensorFlow Addons.

    Every `sync_period` steps, `w = slow = slow + slow_step_size * (w - slow)`. That visits only the
    rows that have moved since the last time.

    Args:
        optimizer: An optimizer, ours or stock, or its name.
        sync_period: The steps between two synchronizations.
        slow_step_size: In [0, 1].
        name: The wrapper's name.

    >>> w = tf.Variable(0.0)
    >>> optimizer = tso.optimizers.Lookahead(tso.optimizers.SparseSGD(1.0), sync_period=2)
    >>> for _ in range(2):
    ...     _ = optimizer.apply_gradients([(tf.constant(-1.0), w)])
    >>> float(w)
    1.0
    """

    def __init__(
        self,
        optimizer: Any,
        sync_period: int = 6,
        slow_step_size: float = 0.5,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, name)
        self.sync_period = integer("sync_period", sync_period, at_least=1)
        self.slow_step_size = share("slow_step_size", slow_step_size)

    def _layout(self) -> list[Slot]:
        return [Slot("slow"), *PendingRows.layout("ahead")]

    def _ahead(self, gradient: Gradient) -> PendingRows:
        return PendingRows(self._state, "ahead", gradient.variable)

    def _next_step_syncs(self) -> tf.Tensor:
        return tf.equal((self._steps_taken() + 1) % self.sync_period, 0)

    def _moving_rows(self, gradient: Gradient) -> Rows:
        return self._ahead(gradient).joined(self._inner_rows(gradient), self._next_step_syncs())

    def _step(self, gradients: list[Gradient]) -> None:
        moving = [self._inner_rows(gradient) for gradient in gradients]
        for gradient, rows in zip(gradients, moving):
            if not rows.is_all and in_xla():
                self._warn_once(gradient.variable, XLA_SWEEP)
            # A row that is not ahead is its own slow weights, so they are copied as it leaves.
            ahead = self._ahead(gradient)
            leaving = rows.only(~rows.read(ahead.flags))
            leaving.write(self._state("slow", gradient.variable), rows.read(gradient.weights))
            ahead.add(rows)

        def synchronize() -> None:
            stream = stream_of(self._steps_taken(), SYNCHRONIZATION)
            for gradient, last in zip(gradients, moving):
                rows = self._ahead(gradient).take(last)
                held = self._state("slow", gradient.variable)
                slow = rows.read(held)
                slow += self.slow_step_size * (rows.read(gradient.weights, slow.dtype) - slow)
                rows.write(held, slow)
                rows.write(gradient.weights, slow, stream)

        syncs = self._next_step_syncs()
        tf.cond(syncs & self._inner_step(gradients), synchronize, lambda: None)
