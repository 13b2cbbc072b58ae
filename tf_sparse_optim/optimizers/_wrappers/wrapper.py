"""The base class of the wrappers."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host import stock
from tf_sparse_optim._host.adapter import HostWrapper
from tf_sparse_optim._host.keras_api import raw, require_working_keras
from tf_sparse_optim.ops._rows import Rows
from tf_sparse_optim.optimizers._core.base import Base
from tf_sparse_optim.optimizers._core.gradient import Gradient
from tf_sparse_optim.optimizers._core.optimizer import SparseOptimizer
from tf_sparse_optim.optimizers._core.options import Options


class Wrapper(Base, HostWrapper):
    """Does something around another optimizer's step, and lets all else reach through.

    A subclass implements `_layout` and `_step`, in which it calls `_inner_step`.
    """

    def __init__(self, optimizer: Any, name: str | None) -> None:
        require_working_keras(self)
        super().__init__(stock.wrappable(optimizer), name)
        for worker in stock.innermost(self.inner_optimizer):
            if isinstance(worker, SparseOptimizer):
                worker._move_in_the_open()

    def _inner_rows(self, gradient: Gradient) -> Rows:
        """The rows that the inner optimizer's coming step may change."""
        inner = stock.working_on(self.inner_optimizer, gradient.variable)
        if isinstance(inner, Base):
            return inner._moving_rows(gradient)
        if not gradient.is_sparse or stock.is_lazy(inner, gradient.variable):
            return gradient.touched()
        self._warn_once(
            gradient.variable,
            f"{type(inner).__name__} may move any row, so every step sweeps the table. Wrap an "
            "optimizer from tso.optimizers instead.",
        )
        return Rows()

    def _moving_rows(self, gradient: Gradient) -> Rows:
        return self._inner_rows(gradient)

    def _steps_taken(self) -> tf.Tensor:
        return tf.cast(tf.identity(raw(self.iterations)), tf.int64)

    def _inner_step(self, gradients: list[Gradient]) -> tf.Tensor:
        """Returns whether `iterations` advanced, as it does not while gradients accumulate."""
        before, inner = self._steps_taken(), self.inner_optimizer
        if isinstance(inner, Base):
            inner._step(gradients)
        else:
            stock.apply_summed(inner, [(g.for_keras(), g.variable) for g in gradients])
        return self._steps_taken() > before

    def __getattr__(self, name: str) -> Any:
        is_public = not name.startswith("_") or name == "_model_variables_moving_average"
        if not is_public or "inner_optimizer" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr":
            name = "learning_rate"
        super().__setattr__(name, value)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """The loss as the inner optimizer scales it."""
        return getattr(self.inner_optimizer, "scale_loss", lambda same: same)(loss)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        """Exempts variables from the inner optimizer's weight decay."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def catch_up(self) -> None:
        if isinstance(self.inner_optimizer, Base):
            self.inner_optimizer.catch_up()

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """What the inner optimizer does at the end of `fit`."""
        self.catch_up()
        if hasattr(self.inner_optimizer, "finalize_variable_values"):
            self.inner_optimizer.finalize_variable_values(var_list)

    def _reset(self, variables: Sequence[Any] | None, rows: Rows) -> None:
        if not isinstance(self.inner_optimizer, Base):
            raise TypeError(
                "`reset_slots` cannot know the initial state of a stock optimizer. "
                "Wrap an optimizer from tso.optimizers."
            )
        self.inner_optimizer._reset(variables, rows)
        super()._reset(variables, rows)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        config = {name: getattr(self, name) for name in self._arguments() if name != "optimizer"}
        return {"optimizer": stock.serialize(self.inner_optimizer), **config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        """The wrapper that `get_config` describes."""
        return cls(
            **{**config, "optimizer": stock.deserialize(config["optimizer"], custom_objects)}
        )


def _of_inner(name: str) -> property:
    def get(self: Wrapper) -> Any:
        return getattr(self.inner_optimizer, name) if "inner_optimizer" in vars(self) else None

    def put(self: Wrapper, value: Any) -> None:
        if "inner_optimizer" in vars(self):  # Not the defaults that Keras's constructor sets.
            setattr(self.inner_optimizer, name, value)
        elif name == "iterations":
            self._iterations = value

    return property(get, put)


for _name in {"learning_rate", "iterations", *Options.__annotations__} - {"name"}:
    setattr(Wrapper, _name, _of_inner(_name))
