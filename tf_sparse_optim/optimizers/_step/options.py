"""The options that every optimizer takes."""

import re
from collections.abc import Sequence
from typing import Any, TypedDict

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of, whole
from tf_sparse_optim._host.keras_api import Variable, path_of


class Options(TypedDict, total=False):
    """Keyword arguments of every optimizer. All cost only the touched rows.

    Attributes:
        weight_decay: Before the step, `w -= learning_rate * weight_decay * w`.
        clipnorm: The largest norm of one variable's gradient, after repeated ids are summed.
        clipvalue: The largest magnitude of an element of that gradient.
        global_clipnorm: The largest norm of all gradients together.
        use_ema: Keeps a moving average of the weights, which replaces them when `fit` ends.
        ema_momentum: Its decay, 0.99 by default.
        ema_overwrite_frequency: Also replaces the weights once in so many steps.
        loss_scale_factor: Multiplies the loss, and divides the gradients.
        gradient_accumulation_steps: Steps once in so many calls, on the mean gradient.
        slot_dtype: "bfloat16" stores slots in half the memory, rounded stochastically.
        skip_nonfinite: Leaves alone the rows whose gradient has a NaN or an infinity, and counts
            them in `skipped_rows`.
        name: The optimizer's name.
    """

    weight_decay: Any
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    slot_dtype: str | None
    skip_nonfinite: bool
    name: str | None


class Exemptions:
    """Variables, given as such or by patterns that are found in their names."""

    def __init__(self, variables: Sequence[Variable] = (), patterns: Sequence[str] = ()) -> None:
        self._paths = {key_of(variable): path_of(variable) for variable in variables}
        self._patterns = [re.compile(pattern) for pattern in tf.nest.flatten(patterns)]

    def __contains__(self, variable: Variable) -> bool:
        names = (variable.name, path_of(variable), re.sub(r"/part_\d+$", "", path_of(variable)))
        matches = (pattern.search(name) for pattern in self._patterns for name in names)
        return any(key_of(v) in self._paths for v in (variable, whole(variable))) or any(matches)

    def patterns(self) -> list[str]:
        """The same choice in a form that can be saved."""
        # A model that is loaded may put its own name before a path, or leave it out.
        tails = ("/".join(path.split("/")[-2:]) for path in self._paths.values())
        return [p.pattern for p in self._patterns] + [f"(^|/){re.escape(t)}$" for t in tails]
