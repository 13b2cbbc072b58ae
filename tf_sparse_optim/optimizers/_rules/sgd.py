"""Gradient descent, with momentum."""

from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras_api import register
from tf_sparse_optim._host.state import Slot
from tf_sparse_optim._table.coasting import Coasting
from tf_sparse_optim.optimizers import _settings as settings
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._rule import Descent, Rule, Step, Tensors, Updated, kernel_name
from tf_sparse_optim.optimizers._settings import Setting
from tf_sparse_optim.optimizers._step.options import Options


def _sgd(has_momentum: bool, nesterov: bool) -> Rule:
    if not has_momentum:
        plain = Descent(lambda g, _, step: (step.lr * g, []))
        return Rule("sgd", [], plain, coasting=lambda _: Coasting(()))

    def formula(w: tf.Tensor, g: tf.Tensor, slots: Tensors, step: Step) -> Updated:
        m = step.momentum * slots[0] - step.lr * g
        return w + (step.momentum * m - step.lr * g if nesterov else m), [m]

    return Rule(
        kernel_name("sgd_momentum", nesterov=nesterov),
        [Slot("momentum")],
        formula,
        lambda given: {"drive": given.momentum if nesterov else 1.0},
        lambda given: Coasting((given.momentum,), mover=0),
    )


@register
class SparseSGD(SparseOptimizer):
    """Keras's `SGD`, on the rows that a batch touches.

        m = momentum * m - lr * g
        w += momentum * m - lr * g if nesterov else m

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        momentum: In [0, 1]. With 0 there is no slot.
        nesterov: Uses Nesterov's momentum.
        exact: Gives the dense optimizer's result, in which idle rows move too.
        **options: `weight_decay`, clipping and the other options of every optimizer.

    >>> table = tf.Variable([[1.0], [1.0]])
    >>> gradient = tf.IndexedSlices([[0.5], [0.5]], [0, 0])
    >>> _ = tso.optimizers.SparseSGD(0.1).apply_gradients([(gradient, table)])
    >>> table.numpy().ravel().round(4)
    array([0.9, 1. ], dtype=float32)
    """

    momentum = settings.share()
    nesterov, exact = Setting(flag), Setting(flag)

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *,
        exact: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, options, momentum=momentum, nesterov=nesterov, exact=exact)

    def _rule(self) -> Rule:
        return _sgd(self._is_nonzero("momentum"), self.nesterov)
