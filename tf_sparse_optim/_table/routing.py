"""A lookup in tables that are split among workers: ids go to their owners, and rows come back.

A share is an ordinary table to its owner, which gets the gradient of what it sent.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of
from tf_sparse_optim._host.distribute.workers import Split, Workers, split_of
from tf_sparse_optim._host.keras_api import Variable, raw
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim.ops._bags import Bags

# From bags of a share's own ids, the sum of each.
Answer = Callable[[list[tuple[Variable, Bags]]], list[tf.Tensor]]


def _by_owner(owners: tf.Tensor, count: int, *items: tf.Tensor) -> list[tf.Tensor]:
    """How many each worker owns; then the items in the order of the workers."""
    parts = [tf.dynamic_partition(item, tf.cast(owners, tf.int32), count) for item in items]
    counts = tf.stack([tf.shape(part, tf.int64)[0] for part in parts[0]])
    return [counts, *(tf.concat(each, 0) for each in parts)]


def _distinct(
    values: tf.Tensor, count: int, owners_of: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """How many each worker owns, they themselves by worker, and the place of each value."""
    distinct, places = tf.unique(values)
    counts, order = _by_owner(owners_of(distinct), count, tf.range(tf.size(distinct)))
    return counts, tf.gather(distinct, order), tf.gather(tf.math.invert_permutation(order), places)


def _agreed(workers: Workers, counts: Sequence[tf.Tensor]) -> tf.Tensor:
    """From each item's rows for each receiver, those of all: by item, sender and receiver."""
    each = tf.reshape(workers.gather(tf.concat(counts, 0)), [workers.count, -1, workers.count])
    return tf.transpose(each, [1, 0, 2])


class _Rows:
    """Asks for the distinct rows of some features of one table, and pools them here."""

    def __init__(self, split: Split, features: Sequence[Bags]) -> None:
        self._features, count = features, split.workers.count
        ids = tf.concat([tf.cast(bags.flat_ids, split.id_type) for bags in features], 0)
        self.id_counts, ids, self._places = _distinct(ids, count, lambda ids: ids % count)
        self.bag_counts, self.ids, self.sizes, self.weights = self.id_counts, ids // count, (), ()

    def sums(self, rows: tf.Tensor) -> list[tf.Tensor]:
        places = tf.split(self._places, [tf.size(bags.ids) for bags in self._features])
        return [
            bags.combine_from(rows, own, "sum", is_sparse=False)
            for bags, own in zip(self._features, places)
        ]


class _Sums:
    """Asks each owner for the sum of its part of each bag, if it has any."""

    def __init__(self, split: Split, features: Sequence[Bags]) -> None:
        [bags], count = features, split.workers.count
        ids = tf.cast(bags.flat_ids, split.id_type)
        own, self._count = ids // count, tf.size(bags.every_split()) - 1
        owners = tf.cast(ids - own * count, tf.int32)
        weights = () if bags.weights is None else (tf.reshape(bags.weights, [-1]),)
        self.id_counts, self.ids, *self.weights = _by_owner(owners, count, own, *weights)
        sizes = tf.raw_ops.DenseBincount(
            input=owners * self._count + bags.numbers(),
            size=count * self._count,
            weights=tf.zeros([0], split.id_type),
        )
        self.bag_counts = tf.math.count_nonzero(tf.reshape(sizes, [count, self._count]), 1)
        asked = tf.cast(tf.where(sizes > 0)[:, 0], tf.int32)
        self.sizes, self._bags = (tf.gather(sizes, asked),), asked % tf.maximum(self._count, 1)

    def sums(self, parts: tf.Tensor) -> list[tf.Tensor]:
        return [tf.math.unsorted_segment_sum(parts, self._bags, self._count)]


def _is_small(bags: Bags, count: int) -> bool:
    """Whether a bag's rows are no more than its sums would be."""
    size = bags.ids.shape[1:].num_elements()
    return bags.splits is None and size is not None and size <= count


def sums_from_owners(wanted: Sequence[tuple[Variable, Bags]], answer: Answer) -> list[tf.Tensor]:
    """Of bags of checked ids, with their gradient. All tables travel in one message."""
    groups: dict[object, list[int]] = {}
    splits = [split for variable, _ in wanted if (split := split_of(variable))]
    workers, asks, variables = splits[0].workers, [], []
    for at, (variable, bags) in enumerate(wanted):
        groups.setdefault(key_of(variable) if _is_small(bags, workers.count) else at, []).append(at)
    for key, group in groups.items():
        features = [wanted[at][1].without_padding() for at in group]
        asks.append((_Sums if isinstance(key, int) else _Rows)(splits[group[0]], features))
        variables.append(wanted[group[0]][0])
    counts = _agreed(workers, [it for ask in asks for it in (ask.id_counts, ask.bag_counts)])
    items, kinds = [], []
    for at, ask in enumerate(asks):
        items += [ask.ids, *ask.sizes, *ask.weights]
        kinds += [2 * at, *[2 * at + 1] * len(ask.sizes), *[2 * at] * len(ask.weights)]
    got, asked = iter(workers.swap(items, tf.gather(counts, kinds))), []
    for variable, ask in zip(variables, asks):
        ids, sizes = next(got), next(got) if ask.sizes else None
        ends = None if sizes is None else tf.pad(tf.cumsum(tf.cast(sizes, tf.int64)), [[1, 0]])
        asked.append((variable, Bags(ids, ends, next(got) if ask.weights else None)))
    answers = [tf.cast(it, working_dtype(of)) for it, of in zip(answer(asked), variables)]
    replies = workers.swap(answers, tf.transpose(counts[1::2], [0, 2, 1]))
    found = {
        at: sums
        for group, ask, reply in zip(groups.values(), asks, replies)
        for at, sums in zip(group, ask.sums(reply))
    }
    return [found[at] for at in range(len(wanted))]


def owners_of(keys: tf.Tensor, count: int) -> tf.Tensor:
    return tf.bitcast(tf.fingerprint(keys[:, None]), tf.int64) % count


def rows_of_keys(
    variable: Variable, keys: tf.Tensor, find: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Each key's row in the whole table. `find` gives those in this share, or 0.

    The first worker's row 0 is the fallback of all.
    """
    if (split := split_of(variable)) is None or raw(variable) is None:
        return find(keys)
    workers, count = split.workers, split.workers.count
    counts, distinct, places = _distinct(keys, count, lambda keys: owners_of(keys, count))
    times = tf.math.unsorted_segment_sum(tf.ones_like(keys), places, tf.size(distinct))
    counts = _agreed(workers, [counts])
    [got] = workers.swap([tf.stack([distinct, times], 1)], counts)
    rows = tf.gather(find(tf.repeat(got[:, 0], got[:, 1])), tf.cumsum(got[:, 1], exclusive=True))
    rows = rows * count + workers.index * tf.sign(rows)
    [found] = workers.swap([rows], tf.transpose(counts, [0, 2, 1]))
    return tf.ensure_shape(tf.gather(found, places), keys.shape)
