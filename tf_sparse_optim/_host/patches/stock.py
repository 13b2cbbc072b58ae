"""Changes how a stock optimizer treats its gradients. None of their classes has a hook for that."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tf_sparse_optim._host.distribute.variables import Pairs, replicas, sum_over_replicas
from tf_sparse_optim._host.keras.stock import innermost
from tf_sparse_optim._host.keras_api import KERAS_3, Optimizer, keras
from tf_sparse_optim._host.patches.methods import patched

# Up to Keras 3.4, `apply` clips each call's gradients, before it accumulates them.
_CLIPS_FIRST = KERAS_3 and "_clip_gradients" in keras.optimizers.Optimizer.apply.__code__.co_names


def apply_summed(optimizer: Optimizer, pairs: Pairs) -> None:
    """Takes a step on gradients that are already summed over replicas."""
    if not KERAS_3:
        optimizer.apply_gradients(pairs, experimental_aggregate_gradients=replicas() == 1)
        return
    with contextlib.ExitStack() as stack:
        for worker in innermost(optimizer):
            stack.enter_context(patched(worker, "_all_reduce_sum_gradients", list))
        optimizer.apply_gradients(pairs)


@contextlib.contextmanager
def changing_gradients(optimizer: Optimizer, change: Callable[[Pairs], Pairs]) -> Iterator[None]:
    """Has a stock optimizer pass its gradients through `change`.

    By then they are unscaled, summed over replicas and accumulated, and not yet clipped.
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
