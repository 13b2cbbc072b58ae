"""The workers of our strategy, what they send each other, and the variables that they split."""

import contextlib
import dataclasses
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.gathering import is_filled_in
from tf_sparse_optim._host.keras_api import KERAS_3, Variable, path_of, raw
from tf_sparse_optim._host.patches.methods import without_broadcast

# An instance key keeps the first shape that it is used with. So a message is padded to one of these
# sizes, by at most 9%, and each size and type has a key. TensorFlow counts its own from 1.
_SIZES = 16 * np.unique([math.ceil(2 ** (step / 8)) for step in range(8 * 32)])
_TYPES = (tf.int32, tf.int64, tf.float32, tf.float64)
_FIRST_KEY = 2**30
_SPLIT = "tf_sparse_optim_split"


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])


class Workers:
    """All of them must make the same calls, in the same order.

    Attributes:
        plan: What `MultiWorkerStrategy.plan` shows.
    """

    def __init__(self, strategy: Any, shard_above: int | None) -> None:
        extended, self._shard_above = strategy.extended, shard_above
        self.count, self.index = extended._num_workers, extended._id_in_cluster  # Private.
        self.plan: dict[str, str] = {}
        self._devices = extended.worker_devices
        self._host = tf.DeviceSpec.from_string(self._devices[0]).replace(
            device_type="CPU", device_index=0
        )
        self._turn = tf.Variable(0, trainable=False)  # TensorFlow keeps the order of its users.

    @staticmethod
    def of(strategy: Any) -> "Workers | None":
        return vars(strategy).get("_workers")

    def _trade(self, pieces: Sequence[Sequence[tf.Tensor]], largest: tf.Tensor) -> tf.Tensor:
        """From some vectors for each worker, a padded row from each. None has over `largest`."""
        kind = tf.searchsorted(_SIZES, largest[None])[0]
        size, dtype, padded = tf.gather(_SIZES, kind), pieces[0][0].dtype, []
        for to, vectors in enumerate(pieces):
            sent = () if to == self.index else vectors
            padded += [*sent, tf.zeros([size - sum(tf.size(it, tf.int64) for it in sent)], dtype)]
        with tf.device(self._host.to_string()):
            got = tf.raw_ops.CollectiveAllToAllV2(
                input=tf.reshape(tf.concat(padded, 0), [self.count, -1]),
                group_size=self.count,
                group_key=_FIRST_KEY,
                instance_key=_FIRST_KEY + kind * len(_TYPES) + _TYPES.index(dtype),
                ordering_token=[self._turn.handle],
            )
        return tf.ensure_shape(got, [self.count, None])

    def _send(self, parts: Sequence[Sequence[tf.Tensor]], counts: tf.Tensor) -> list[tf.Tensor]:
        """From each item's rows for each receiver, its rows from all. A type takes one message."""
        results, shapes = {}, [each[0].shape[1:] for each in parts]
        sizes = counts * tf.constant([[[it.num_elements()]] for it in shapes], tf.int64)
        for dtype in dict.fromkeys(each[0].dtype for each in parts):
            chosen = [at for at, each in enumerate(parts) if each[0].dtype == dtype]
            pieces = [*zip(*([_flat(part) for part in parts[at]] for at in chosen))]
            own = tf.gather(sizes, chosen)
            others = tf.reduce_sum(own, 0) * (1 - tf.eye(self.count, dtype=tf.int64))
            got = self._trade(pieces, tf.reduce_max(others))
            for sender in set(range(self.count)) - {self.index}:
                lengths = tf.pad(own[:, sender, self.index], [[0, 1]], constant_values=-1)
                pieces[sender] = tf.split(got[sender], lengths, num=len(chosen) + 1)
            for at, each in zip(chosen, zip(*pieces)):
                joined = tf.concat(each, 0)
                results[at] = tf.reshape(joined, [-1, *shapes[at]]) if shapes[at].rank else joined
        return [results[at] for at in range(len(parts))]

    def _swap(self, items: Sequence[tf.Tensor], counts: tf.Tensor) -> list[tf.Tensor]:
        own = tf.unstack(counts[:, self.index], len(items))
        return self._send([tf.split(*each, num=self.count) for each in zip(items, own)], counts)

    def swap(self, items: Sequence[tf.Tensor], counts: tf.Tensor) -> list[tf.Tensor]:
        """Of each item, sends each worker some rows in turn, and returns those from all.

        `counts` has their numbers, by item, sender and receiver. Gradients go the other way.
        """
        floats = [at for at, item in enumerate(items) if item.dtype.is_floating]
        ints = [at for at in range(len(items)) if at not in floats]

        def some(chosen: list[int], of: Any, counts: tf.Tensor) -> dict[int, tf.Tensor]:
            given = [tf.convert_to_tensor(of[at]) for at in chosen]
            return dict(zip(chosen, self._swap(given, tf.gather(counts, chosen)) if chosen else ()))

        @tf.custom_gradient
        def sent(*values: tf.Tensor) -> Any:
            def back(*upstream: Any) -> list[tf.Tensor | None]:
                shapes = (tf.TensorShape([None]).concatenate(it.shape[1:]) for it in values)
                given = dict(zip(floats, upstream))
                used = [at for at in floats if not is_filled_in(given[at])]
                given = {at: tf.ensure_shape(given[at], it) for at, it in zip(floats, shapes)}
                return [*map(some(used, given, tf.transpose(counts, [0, 2, 1])).get, floats)]

            return [*some(floats, dict(zip(floats, values)), counts).values()], back

        found = some(ints, items, counts)
        found.update(zip(floats, sent(*(items[at] for at in floats)) if floats else ()))
        return [found[at] for at in range(len(items))]

    def gather(self, vector: tf.Tensor) -> tf.Tensor:
        """A row from each worker. The vectors have one size."""
        size = tf.size(vector, tf.int64)
        got = tf.unstack(self._trade([[vector]] * self.count, size)[:, :size])
        return tf.stack([*got[: self.index], vector, *got[self.index + 1 :]])

    def gather_rows(self, items: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Of each item, the rows of all workers in turn; and their numbers, by item and worker."""
        counts = tf.transpose(self.gather(tf.stack([tf.shape(it, tf.int64)[0] for it in items])))
        to_each = tf.tile(counts[..., None], [1, 1, self.count])
        return self._send([[item] * self.count for item in items], to_each), counts

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """Eagerly, each worker's result, as JSON gives it. If it fails on any, it raises on all."""
        failure = None
        try:
            report = [work(), None]
        except Exception as error:
            report, failure = [None, f"{type(error).__name__}: {error}"], error
        codes = np.frombuffer(f"{json.dumps(report)}\n".encode(), np.uint8).astype(np.int32)
        [got], _ = self.gather_rows([tf.constant(codes)])
        reports = [*map(json.loads, got.numpy().astype(np.uint8).tobytes().splitlines())]
        if failure is not None:
            raise failure
        for index, (_, problem) in enumerate(reports):
            if problem:
                raise OSError(f"worker {index} failed with {problem}")
        return [result for result, _ in reports]

    def seed(self, own: int | None) -> int:
        """The chief's, which draws one if it has none."""
        with tf.init_scope():
            return self.together(lambda: random.getrandbits(30) if own is None else own)[0]

    def split(self, name: str, rows: int, size: int, how: str) -> "Split | None":
        """For a table of so many bytes, or None if it is to be mirrored."""
        is_large = self._shard_above is not None and size > self._shard_above
        if not (is_large and 1 < self.count < rows):
            self.plan[name] = f"mirrored: {size:,} bytes"
            return None
        if len(self._devices) > 1 or "CPU" not in self._devices[0]:
            raise ValueError(
                f"'{name}' can be split only with one replica a worker, on the CPU. Hide the GPUs, "
                "or give the strategy `shard_above=None`."
            )
        self.plan[name] = f"split by {how}: {size // self.count:,} bytes on each of {self.count}"
        return Split(self, rows)


@dataclasses.dataclass(frozen=True)
class Split:
    """Marks a variable that holds one worker's share of so many `rows`."""

    workers: Workers
    rows: int

    @property
    def own_rows(self) -> int:
        """Row `i` is number `i // count` of worker `i % count`, so frequent ids spread evenly."""
        return len(range(self.workers.index, self.rows, self.workers.count))

    @property
    def id_type(self) -> tf.DType:
        return tf.int32 if self.rows <= tf.int32.max else tf.int64

    def mark(self, variable: Variable) -> None:
        for holder in (variable, raw(variable), *raw(variable).values):
            holder.__dict__[_SPLIT] = self


def split_of(variable: Variable) -> Split | None:
    return vars(variable).get(_SPLIT)


def names_of_shares(variables: Iterable[Variable]) -> list[str]:
    return [path_of(variable) for variable in variables if split_of(variable)]


def rows_in_all(variable: Variable) -> int:
    return split.rows if (split := split_of(variable)) else variable.shape[0]


def current_workers() -> Workers | None:
    return Workers.of(tf.distribute.get_strategy())


@contextlib.contextmanager
def creating_own(workers: Workers | None) -> Iterator[None]:
    """Given workers, each creates a variable with values of its own, and at once."""
    with contextlib.ExitStack() as stack:
        if workers is not None:
            stack.enter_context(tf.init_scope())
            stack.enter_context(without_broadcast(tf.distribute.get_strategy().extended))
        if workers is not None and KERAS_3:  # Private: it would wait for the end of this scope.
            from keras.src.backend.common import global_state as state

            scope = state.get_global_attribute("stateless_scope")
            state.set_global_attribute("stateless_scope", None)
            stack.callback(state.set_global_attribute, "stateless_scope", scope)
        yield
