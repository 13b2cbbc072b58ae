"""Estimates how often each row is a label, from the gaps between its occurrences.

This is Algorithm 2 of Yi et al. (RecSys 2019), with a record for each row in place of a hash. A gap
is counted in labels, so that neither repeats within a batch nor its size matter; and the average
needs no first guess, since it is divided by its own weight.

The records are a file format. Each holds the row's key, the number of labels at its last
occurrence, and the fading sums of its occurrences and of their gaps, in `_UNIT`s. The gap before a
first occurrence is negative: it may be only that the item was new, so the second replaces it.
"""

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import gather_over_replicas, replicas
from tf_sparse_optim._host.keras_api import Variable, substitute
from tf_sparse_optim._table.array import Array
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.ops._duplicates import first_occurrences

FIELDS = 4
_UNIT = 2**10
_KEPT = 0.99  # Of the past, at each occurrence.


def copies_among(rows: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """For each of a vector of rows, how many of the real ones are the same."""
    first = first_occurrences(rows)
    counts = tf.math.unsorted_segment_sum(tf.cast(is_real, tf.float64), first, tf.size(rows))
    return tf.gather(counts, first)


class Frequencies:
    """Of `[rows, FIELDS]` records, and a `[1, 1]` count of all labels so far."""

    def __init__(self, records: Variable, total: Variable) -> None:
        self._records, self._total = Array(records), Array(total)

    def _read(self, rows: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """A row that has changed hands has no past."""
        records = self._records.read(rows)
        records *= tf.cast(tf.equal(records[:, :1], keys[:, None]), tf.int64)
        _, last, count, span = tf.unstack(tf.cast(records, tf.float64), FIELDS, axis=1)
        total = self._total.read(tf.zeros([1], tf.int64))[0, 0]
        gap = tf.maximum(tf.cast(total, tf.float64) - last, 0)
        return total, gap, count / _UNIT, span / _UNIT

    def chances(self, rows: tf.Tensor, keys: tf.Tensor, is_label: tf.Tensor) -> tf.Tensor:
        """Each row's share of the labels. One that is a label now has been one at least once."""
        _, gap, count, span = self._read(rows, keys)
        return tf.maximum(count, tf.cast(is_label, tf.float64)) / tf.maximum(tf.abs(span) + gap, 1)

    def note(self, rows: tf.Tensor, keys: tf.Tensor, is_real: tf.Tensor) -> None:
        """A batch of labels. Every replica notes those of all."""
        if replicas() > 1 and tf.distribute.get_replica_context():
            batch = tf.stack([rows, keys, tf.cast(is_real, tf.int64)], 1)
            rows, keys, flags = tf.unstack(gather_over_replicas([batch])[0], 3, axis=1)
            is_real = flags > 0
        size, copies = tf.math.count_nonzero(is_real), copies_among(rows, is_real)
        total, gap, count, span = self._read(rows, keys)
        kept = _KEPT**copies * tf.cast(span > 0, tf.float64)
        sign = tf.cast(count > 0, tf.float64) * 2 - 1
        sums = count * kept + copies, (span * kept + gap + tf.cast(size, tf.float64)) * sign
        fixed = [tf.cast(tf.round(each * _UNIT), tf.int64) for each in sums]
        new = tf.stack([keys, tf.zeros_like(keys) + total + size, *fixed], 1)
        _write(self._records, rows, tf.where(copies[:, None] > 0, new, self._records.read(rows)))
        _write(self._total, tf.zeros([1], tf.int64), (total + size)[None, None])


def _write(array: Array, rows: tf.Tensor, values: tf.Tensor) -> None:
    """Repeated rows have the same values. Within `stateless_call`, `assign` only takes note."""
    if (given := substitute(array.variable)) is not None:
        array.variable.assign(tf.tensor_scatter_nd_update(given, rows[:, None], values))
        return
    for part in array.parts:
        Table.of(part).before_raw_write()
    array.write(rows, values)
