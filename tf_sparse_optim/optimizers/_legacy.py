"""The arguments that every optimizer of TensorFlow Addons took from Keras 2."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import flag, number
from tf_sparse_optim.optimizers._optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._settings import Setting


class Decaying(SparseOptimizer):
    """`decay` divides the rate by `1 + decay * iterations`."""

    decay = Setting(number, at_least=0)

    def _learning_rate_now(self) -> tf.Tensor:
        rate = super()._learning_rate_now()
        if not self.decay:
            return rate
        return rate / (1 + self.decay * tf.cast(self._steps_taken(), tf.float64))


class FromAddons(Decaying):
    """Its `options` also take `lr`, `decay` and `exact`."""

    exact = Setting(flag)

    def __init__(self, learning_rate: Any, options: dict[str, Any], **arguments: Any) -> None:
        learning_rate = options.pop("lr", learning_rate)
        more = {"decay": options.pop("decay", 0.0), "exact": options.pop("exact", False)}
        options.update((key, arguments.pop(key)) for key in {"name", "weight_decay"} & {*arguments})
        super().__init__(learning_rate, options, **more, **arguments)  # type: ignore[arg-type]
