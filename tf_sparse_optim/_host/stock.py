"""Working with optimizers that are not ours: those of Keras 3, and both kinds of Keras 2."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from tf_sparse_optim._host.distribute import Pairs, key_of, replicas, sum_over_replicas
from tf_sparse_optim._host.keras_api import KERAS_3, keras

_LEGACY = {} if KERAS_3 else {"use_legacy_optimizer": True}
# Up to Keras 3.4, `apply` clips each call's gradients, before it accumulates them.
_CLIPS_FIRST = KERAS_3 and "_clip_gradients" in keras.optimizers.Optimizer.apply.__code__.co_names

_patches: dict[tuple[int, str], list[Any]] = {}


@contextlib.contextmanager
def patched(target: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows a method of one object. Replicas' threads may enter and leave in any order."""
    stack = _patches.setdefault((id(target), name), [])
    stack.append(value)
    vars(target)[name] = value
    try:
        yield
    finally:
        stack.pop()
        if stack:
            vars(target)[name] = stack[-1]
        else:
            del vars(target)[name], _patches[id(target), name]


def layers_of(optimizer: Any) -> Iterator[Any]:
    """An optimizer and all that it wraps or dispatches to, from the outside in."""
    yield optimizer
    for inner in _inside(optimizer):
        yield from layers_of(inner)


def innermost(optimizer: Any) -> list[Any]:
    """The optimizers that do the work."""
    return [layer for layer in layers_of(optimizer) if not _inside(layer)]


def _inside(optimizer: Any) -> list[Any]:
    if hasattr(optimizer, "inner_optimizer"):
        return [optimizer.inner_optimizer]
    return list(getattr(optimizer, "optimizers", ()))


def wrappable(optimizer: Any) -> Any:
    """The optimizer that a wrapper's first argument stands for."""
    if isinstance(optimizer, str | dict):
        optimizer = keras.optimizers.get(optimizer, **_LEGACY)
    if isinstance(optimizer, keras.mixed_precision.LossScaleOptimizer):
        raise TypeError(
            "`optimizer` must not be a LossScaleOptimizer. Put that around the wrapper instead, as "
            "`compile` does by itself under mixed_float16."
        )
    if isinstance(optimizer, (keras.optimizers if KERAS_3 else keras.optimizers.legacy).Optimizer):
        return optimizer
    if isinstance(optimizer, keras.optimizers.Optimizer):
        name = type(optimizer).__name__
        twin = name if hasattr(keras.optimizers.legacy, name) else "Adam"
        raise TypeError(
            f"In Keras 2 a wrapper needs a legacy optimizer, and this {name} is not one. Use "
            f"tf.keras.optimizers.legacy.{twin}, or one from tso.optimizers."
        )
    raise TypeError(f"`optimizer` must be an optimizer or the name of one, got {optimizer!r}.")


def serialize(optimizer: Any) -> dict[str, Any]:
    # Keras 2's newer format would bring a legacy optimizer back as its non-legacy twin.
    return keras.optimizers.serialize(optimizer, **({} if KERAS_3 else {"use_legacy_format": True}))


def deserialize(config: Any, custom_objects: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return keras.optimizers.deserialize(copy.deepcopy(config), custom_objects, **_LEGACY)


def working_on(optimizer: Any, variable: Any) -> Any:
    """`optimizer`, or the one to which Keras 3's `MultiOptimizer` hands this variable."""
    for inner in optimizer.optimizers if hasattr(type(optimizer), "optimizers") else ():
        if key_of(variable) in inner._trainable_variables_indices:
            return inner
    return optimizer


def worker_for(optimizer: Any, variable: Any) -> Any:
    """The innermost optimizer that updates this variable."""
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    chosen = working_on(optimizer, variable)
    return optimizer if chosen is optimizer else worker_for(chosen, variable)


def is_lazy(optimizer: Any, variable: Any) -> bool:
    """Whether a stock optimizer is known to move only the rows of a sparse gradient."""
    kind = type(optimizer)
    if variable.constraint is not None:
        return False
    if KERAS_3:
        options = ("weight_decay", "use_ema", "gradient_accumulation_steps", "momentum")
        plain = not any(getattr(optimizer, option, None) for option in options)
        return plain and kind in (keras.optimizers.SGD, keras.optimizers.Adagrad)
    legacy = keras.optimizers.legacy
    lazy = (legacy.SGD, legacy.Adagrad, legacy.Adadelta, legacy.Adamax, legacy.Ftrl)
    return kind in lazy or kind.__module__ == "tensorflow_addons.optimizers.lazy_adam"


def apply_summed(optimizer: Any, pairs: Pairs) -> None:
    """Takes a step on gradients that are already summed over replicas."""
    if not KERAS_3:
        optimizer.apply_gradients(pairs, experimental_aggregate_gradients=replicas() == 1)
        return
    with contextlib.ExitStack() as stack:
        for worker in innermost(optimizer):
            stack.enter_context(patched(worker, "_all_reduce_sum_gradients", list))
        optimizer.apply_gradients(pairs)


def learning_rate_of(optimizer: Any) -> Any:
    """The rate of the step that an optimizer is about to take."""
    if hasattr(optimizer, "_decayed_lr"):  # OptimizerV2, whose `learning_rate` may be a schedule.
        return optimizer._decayed_lr("float32")
    return optimizer.learning_rate


@contextlib.contextmanager
def changing_gradients(optimizer: Any, change: Callable[[Pairs], Pairs]) -> Iterator[None]:
    """Has a stock optimizer pass its gradients through `change`.

    By then they are unscaled, summed over replicas and accumulated, and not yet clipped. None of
    the three base classes has a public hook there.
    """
    kind = type(optimizer)
    if hasattr(kind, "_transform_gradients"):

        def transform(pairs: Pairs) -> Pairs:
            return kind._transform_gradients(optimizer, change(list(pairs)))

        with patched(optimizer, "_transform_gradients", transform):
            yield
        return

    def changing(variables: list[Any]) -> Any:
        def clip(gradients: list[Any]) -> list[Any]:
            pairs = list(zip(gradients, variables, strict=True))
            pairs = sum_over_replicas(pairs) if _CLIPS_FIRST else pairs
            return kind._clip_gradients(optimizer, [gradient for gradient, _ in change(pairs)])

        return patched(optimizer, "_clip_gradients", clip)

    def apply_3(gradients: list[Any], variables: list[Any]) -> None:
        # Keras 3 would clip each replica's share, and sum them last.
        pairs = optimizer._all_reduce_sum_gradients(list(zip(gradients, variables)))
        with changing(variables), patched(optimizer, "_all_reduce_sum_gradients", list):
            kind._backend_apply_gradients(optimizer, [g for g, _ in pairs], variables)

    def apply_early_3(gradients: list[Any], variables: Any = None) -> None:
        variables = optimizer._trainable_variables if variables is None else variables
        present = [v for g, v in zip(gradients, variables) if g is not None]
        with changing(present), patched(optimizer, "_all_reduce_sum_gradients", list):
            kind.apply(optimizer, gradients, variables)

    def apply_2(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        with changing([variable for gradient, variable in pairs if gradient is not None]):
            return kind.apply_gradients(optimizer, pairs, *args, **kwargs)

    if not KERAS_3:
        hook = patched(optimizer, "apply_gradients", apply_2)
    elif _CLIPS_FIRST:
        hook = patched(optimizer, "apply", apply_early_3)
    else:
        hook = patched(optimizer, "_backend_apply_gradients", apply_3)
    with hook:
        yield
