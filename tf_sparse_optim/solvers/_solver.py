"""The base class of the solvers, which says how they are copied."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from tf_sparse_optim._host.sessions import refuse_sessions


class Solver(tf.Module):
    """`construct(blank)` makes an uninitialized object a new solver with the same arguments."""

    def __init__(self, name: str, construct: Callable[[Any], None]) -> None:
        refuse_sessions(type(self).__name__)
        super().__init__(name=name)
        self._construct = construct

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A copy of the attributes would share the hash tables, and trace into the original.
        twin = memo[id(self)] = object.__new__(type(self))
        self._construct(twin)
        with tempfile.TemporaryDirectory() as folder:
            path = tf.train.Checkpoint(solver=self).write(f"{folder}/state")
            tf.train.Checkpoint(solver=twin).read(path).assert_consumed()
        for name, value in vars(self).items():
            if not name.startswith("_"):
                setattr(twin, name, copy.deepcopy(value, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be pickled or copied shallowly. Save it with "
            "tf.train.Checkpoint, or copy it with copy.deepcopy."
        )
