"""Keras's losses and metrics, as those of the whole batch while each replica has a part of it.

Keras takes the mean of the replicas' means. That is wrong if their examples, masks or weights
differ, and for a function that gives one number for a batch.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import gather_over_replicas, replicas
from tf_sparse_optim._host.keras.inner_calls import mask_of, with_mask
from tf_sparse_optim._host.keras_api import KERAS_3, PACKAGE, Model, keras

# Private, as are the functions in it, and a metric's `_fn`.
_LOSSES = f"{PACKAGE.__name__}.src.{'losses.loss' if KERAS_3 else 'utils.losses_utils'}"


class _Replica(threading.local):
    share: Any = None  # Its fraction of the batch, during a step.
    is_whole = False  # Whether it is computing on the examples of all.
    was_scalar = False  # Whether the last loss gave one number.


_replica = _Replica()


@contextlib.contextmanager
def with_share(share: Any, is_whole: bool = False) -> Iterator[None]:
    before, _replica.share, _replica.is_whole = (_replica.share, _replica.is_whole), share, is_whole
    try:
        yield
    finally:
        _replica.share, _replica.is_whole = before


def _is_part() -> bool:
    return _replica.share is not None and not _replica.is_whole and replicas() > 1


def _is_scalar(values: Any) -> bool:
    return tf.is_tensor(values) and values.shape.rank == 0


def _share(like: tf.Tensor) -> tf.Tensor:
    return tf.cast(_replica.share, like.dtype)


def _sum_of_all(value: Any) -> tf.Tensor:
    own = tf.stop_gradient(tf.cast(value, tf.float64))
    return tf.distribute.get_replica_context().all_reduce("sum", own)


def _whole(part: Any) -> Any:
    """The examples of all replicas. The gradient reaches this one's."""
    if isinstance(part, tf.RaggedTensor | tf.SparseTensor):
        raise ValueError(
            "On several workers, a loss or a metric of ragged or sparse tensors must return a "
            "value for each example, got one number for the batch. Leave the mean to Keras."
        )
    if not tf.is_tensor(part) or part.shape.rank == 0:
        return part
    carrier = tf.float64 if part.dtype.is_floating else tf.int64
    own = tf.cast(tf.reshape(part, [-1]), carrier)
    joined, sizes = gather_over_replicas([tf.stop_gradient(own), tf.size(own, tf.int64)[None]])
    at = tf.distribute.get_replica_context().replica_id_in_sync_group
    start, joined = tf.cast(tf.reduce_sum(sizes[:at]), tf.int32), tf.stop_gradient(joined)
    joined = tf.concat([joined[:start], own, joined[start + tf.size(own) :]], 0)
    whole = tf.reshape(tf.cast(joined, part.dtype), tf.concat([[-1], tf.shape(part)[1:]], 0))
    whole.set_shape([None, *part.shape[1:]])
    return with_mask(whole, _whole(mask_of(part)))


def _counted_as(value: tf.Tensor, loss: tf.Tensor) -> tf.Tensor:
    """One's value, with the other's gradient."""
    return tf.stop_gradient(value) + (loss - tf.stop_gradient(loss))


def _call(usual: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
    own = usual(loss, *args, **kwargs)
    if not _is_part() or not _is_scalar(own) or loss.reduction in (None, "none"):
        return own
    is_keras_2_sum = not KERAS_3 and loss.reduction == "sum"  # It logs a mean of those.
    if not _replica.was_scalar:
        if not is_keras_2_sum:
            return own
        return _counted_as(tf.cast(_sum_of_all(own), own.dtype) / replicas(), own)
    args, kwargs = tf.nest.map_structure(_whole, (args, kwargs))
    with with_share(1.0, is_whole=True):
        whole = usual(loss, *args, **kwargs)
    if KERAS_3:
        return _counted_as(whole * _share(whole), whole)
    if is_keras_2_sum:
        return _counted_as(whole / replicas(), whole)
    return _counted_as(whole, tf.math.divide_no_nan(whole, _share(whole)))  # Keras 2 scales it.


def _scale(usual: Callable[..., Any], loss: tf.Tensor) -> tf.Tensor:
    return tf.math.multiply_no_nan(loss, _share(loss))


def _unscale(usual: Callable[..., Any], loss: tf.Tensor) -> tf.Tensor:
    # Keras 3 leaves the losses of no examples as a vector, whose mean is NaN.
    loss = tf.reduce_sum(loss) if loss.shape.num_elements() == 0 else loss
    return tf.math.divide_no_nan(loss, _share(loss))


def _reduce(usual: Callable[..., Any], values: Any, **how: Any) -> Any:
    """In Keras 3, a mean counts by its divisor."""
    _replica.was_scalar, reduction = _is_scalar(values), how["reduction"]
    weights, mask = how["sample_weight"], how["mask"]
    if not _is_part() or _replica.was_scalar or reduction in (None, "none", "sum"):
        return usual(values, **how)
    if reduction == "mean_with_sample_weight" and weights is not None:
        counted = importlib.import_module(_LOSSES).apply_mask(weights, mask, "float32", reduction)
    elif mask is not None:
        counted = mask
    elif None in values.shape[1:]:
        counted = tf.size(values)
    else:
        return usual(values, **how)
    divisor = tf.reduce_sum(tf.cast(counted, tf.float64))
    with with_share(tf.math.divide_no_nan(divisor, _sum_of_all(divisor))):
        return usual(values, **how)


def _mask(usual: Callable[..., Any], values: Any, weights: Any, mask: Any, reduction: str) -> Any:
    """In Keras 2, the positions that are left weigh as much as all did."""
    _replica.was_scalar = _is_scalar(values)
    if not _is_part() or _replica.was_scalar or mask is None or reduction in ("none", "sum"):
        return usual(values, weights, mask, reduction)
    mask = tf.cast(mask, values.dtype)
    factor = tf.math.divide_no_nan(_sum_of_all(tf.size(mask)), _sum_of_all(tf.reduce_sum(mask)))
    return usual(values, weights, mask * tf.cast(factor, mask.dtype), "sum")


def _count(usual: Callable[..., Any], values: Any) -> Any:
    """In Keras 2, the divisor of a mean that is then scaled by the share."""
    if not _is_part() or values.shape[1:].is_fully_defined():
        return usual(values)
    return tf.cast(_sum_of_all(tf.size(values)), values.dtype) * _share(values)


def _update(usual: Callable[..., Any], mean: Any, values: Any, sample_weight: Any = None) -> Any:
    """In Keras 3, one number for a batch, such as an output's loss, counts once in all."""
    if _is_part() and sample_weight is None and _is_scalar(values):
        values = tf.where(_replica.share > 0, values, tf.zeros_like(values))
        sample_weight = tf.cast(_replica.share, mean.dtype)
    return usual(mean, values, sample_weight)


def _function_of(metric: Any) -> Any:
    if "_fn" not in vars(metric):
        raise AttributeError("_fn")
    usual = vars(metric)["_fn"]

    def of_all(*args: Any, **kwargs: Any) -> Any:
        status = tf.__internal__.autograph.control_status_ctx()
        function = tf.__internal__.autograph.tf_convert(usual, status, convert_by_default=False)
        values = function(*args, **kwargs)
        if not _is_scalar(values):
            return values
        args = tf.nest.map_structure(_whole, args)
        with with_share(1.0, is_whole=True):
            return function(*args, **kwargs)

    return of_all if _is_part() else usual


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    usual = getattr(owner, name)

    @functools.wraps(usual)
    def in_a_step(*args: Any, **kwargs: Any) -> Any:
        return usual(*args, **kwargs) if _replica.share is None else wrapper(usual, *args, **kwargs)

    setattr(owner, name, in_a_step)


@functools.cache
def weigh_by_shares() -> None:
    """Outside `with_share`, all stays as it is."""
    losses = importlib.import_module(_LOSSES)
    if not hasattr(losses, "scale_loss_for_distribution"):
        raise RuntimeError(
            f"Keras {PACKAGE.__version__} does not average a loss over replicas. Run `pip install "
            "--upgrade keras`, or write a custom loop."
        )
    _wrap(losses, "scale_loss_for_distribution", _scale)
    if hasattr(losses, "unscale_loss_for_distribution"):
        _wrap(losses, "unscale_loss_for_distribution", _unscale)
    if KERAS_3:
        _wrap(losses, "reduce_weighted_values", _reduce)
        _wrap(keras.metrics.Mean, "update_state", _update)
    else:
        _wrap(losses, "apply_valid_mask", _mask)
        _wrap(losses, "_num_elements", _count)
    _wrap(keras.losses.Loss, "__call__", _call)
    keras.metrics.MeanMetricWrapper._fn = property(
        _function_of, lambda metric, function: vars(metric).update(_fn=function)
    )


def distribute_metrics(model: Model, strategy: Any) -> None:
    """A metric from outside the scope would count one worker's examples. Keras 2 refuses it."""
    for variable in (it for metric in model.metrics for it in metric.variables) if KERAS_3 else ():
        if not isinstance(variable._value, tf.distribute.DistributedValues):  # Private.
            with tf.init_scope(), strategy.scope():
                variable._initialize(variable._value.numpy())
