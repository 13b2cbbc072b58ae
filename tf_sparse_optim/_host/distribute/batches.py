"""Every worker reads the whole batch, and each replica takes its examples.

TensorFlow would hand out files, and cut batches before Keras sees them. The order of examples would
then be another, and workers would trace anew at different steps, each waiting for the others.
"""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.workers import Workers

_SAMPLE = 1024  # Elements of a tensor that are compared.
_DIFFERENT = (
    "The workers have different batches, so they would repeat some examples and miss others. Give "
    "whatever shuffles your data one seed on all of them. If each reads examples of its own, pass "
    "`strategy.distribute_datasets_from_function(...)`."
)


def count_of(data: Any) -> int | tf.Tensor:
    first = next(it for it in tf.nest.flatten(data) if it is not None and it.shape.rank != 0)
    if first.shape.rank and first.shape[0] is not None:
        return first.shape[0]
    return first.nrows(tf.int32) if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]


def _require_same(workers: Workers, data: Any) -> Any:
    """Random augmentation may differ, so one tensor that tells examples apart is enough."""
    prints, varies = [], []
    for tensor in tf.nest.flatten(data, expand_composites=True):
        if tensor is not None:
            sample = tf.reshape(tensor, [-1])[:_SAMPLE]
            prints.append(tf.fingerprint(sample[None])[0])
            varies.append(tf.reduce_any(tf.not_equal(sample, sample[:1])))
    count = tf.cast([count_of(data)], tf.int64)
    own = tf.concat([count, tf.bitcast(tf.stack(prints), tf.int64), tf.cast(varies, tf.int64)], 0)
    each = workers.gather(own)
    agree = tf.reduce_all(tf.equal(each, each[:1]), 0)
    tells = agree[1 : 1 + len(prints)] & tf.cast(each[0, 1 + len(prints) :], tf.bool)
    is_same = agree[0] & (tf.reduce_all(agree) | tf.reduce_any(tells))
    return tf.raw_ops.Assert(condition=is_same, data=[_DIFFERENT])


def _between(tensor: Any, start: Any, stop: Any) -> Any:
    if tensor is None or tensor.shape.rank == 0:
        return tensor
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[start:stop]
    first, size = (tf.cast([it], tf.int64) for it in (start, stop - start))
    others = tensor.dense_shape[1:]
    part = tf.sparse.slice(tensor, tf.concat([first, 0 * others], 0), tf.concat([size, others], 0))
    part.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return part


def shared_out(strategy: Any, workers: Workers, data: Any) -> Any:
    """For each replica, its examples and their fraction of all. They exist only if all agree."""
    count, replicas = count_of(data), strategy.num_replicas_in_sync
    is_same = _require_same(workers, data) if workers.count > 1 else tf.no_op()

    def own(context: Any) -> tuple[Any, tf.Tensor]:
        at = context.replica_id_in_sync_group
        start, stop = (-(-count * edge // replicas) for edge in (at, at + 1))
        with tf.control_dependencies([is_same]):
            examples = tf.nest.map_structure(lambda it: _between(it, start, stop), data)
        return examples, tf.cast(stop - start, tf.float64) / tf.cast(count, tf.float64)

    return strategy.experimental_distribute_values_from_function(own)
