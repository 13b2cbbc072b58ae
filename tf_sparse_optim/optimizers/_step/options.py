"""The options that every optimizer takes."""

from typing import Any, TypedDict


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
