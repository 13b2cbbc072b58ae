"""The first stage, which comes before the plan and any wrapper: replicas share their gradients."""

import dataclasses

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import (
    Pairs,
    gather_over_replicas,
    replicas,
    sum_over_replicas,
)
from tf_sparse_optim._host.distribute.workers import names_of_shares, split_of
from tf_sparse_optim._host.keras_api import KERAS_3, keras
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._table.split import refuse_share
from tf_sparse_optim.ops._bags import Bags
from tf_sparse_optim.ops._pooled import Pooled, PooledSlices, as_pooled


def exchange(pairs: Pairs) -> Pairs:
    """Each gradient summed over replicas. A pooled one travels as ids and a row for each bag."""
    if replicas() == 1 or tf.distribute.get_replica_context() is None:
        return sum_over_replicas(pairs)
    shares = names_of_shares(variable for _, variable in pairs)
    scaling = keras.mixed_precision.LossScaleOptimizer
    if shares and not KERAS_3 and stack.calls_on(scaling, any_thread=True):
        what = "Keras 2's `LossScaleOptimizer` would see only one share's gradient"
        refuse_share(shares[0], what, "Use `loss_scale_factor` or `mixed_bfloat16`")
    mirrored = {at: g for at, (g, variable) in enumerate(pairs) if not split_of(variable)}
    pooled = {at: found for at, g in mirrored.items() if (found := as_pooled(g))}
    joined = dict(zip(pooled, _of_all_replicas(list(pooled.values())))) if pooled else {}
    others = [pair for at, pair in enumerate(pairs) if at not in pooled]
    summed = iter(sum_over_replicas(others) if others else ())
    return [
        (joined[at], variable) if at in pooled else next(summed)
        for at, (_, variable) in enumerate(pairs)
    ]


def _of_all_replicas(gradients: list[PooledSlices]) -> list[PooledSlices]:
    """With the bags of each in turn. A matrix that several tables have columns of travels once."""
    each, sent = [*map(_scaled, gradients)], {}
    for at, pooled in enumerate(each):
        bags, splits = pooled.bags, pooled.bags.every_split()
        is_short = pooled.checked_for is not None and pooled.checked_for <= tf.int32.max
        sent["rows", id(pooled.matrix)] = pooled.matrix
        sent["ids", at] = tf.cast(bags.flat_ids, tf.int32) if is_short else bags.flat_ids
        sent["sizes", at] = tf.cast(splits[1:] - splits[:-1], tf.int32)
        if bags.weights is not None:
            sent["weights", at] = tf.reshape(bags.weights, [-1])
    got, joined = dict(zip(sent, gather_over_replicas(list(sent.values())))), []
    for at, (own, pooled) in enumerate(zip(gradients, each)):
        splits = tf.pad(tf.cumsum(tf.cast(got["sizes", at], tf.int64)), [[1, 0]])
        bags = Bags(got["ids", at], splits, got.get(("weights", at)), pooled.bags.skips_zero)
        pooled = dataclasses.replace(pooled, bags=bags, matrix=got["rows", id(pooled.matrix)])
        joined.append(PooledSlices(pooled, own.dense_shape, own.dtype))
    return joined


def _scaled(slices: PooledSlices) -> Pooled:
    if slices.scale is None:
        return slices.pooled
    rows = slices.pooled.per_bag * tf.cast(slices.scale, slices.pooled.matrix.dtype)
    return dataclasses.replace(slices.pooled, matrix=rows, column=0)
