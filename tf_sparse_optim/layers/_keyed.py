"""An embedding for any key, with no vocabulary."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.arguments import choice, integer, optional
from tf_sparse_optim._host.distribute.servers import cluster_of, racing_workers
from tf_sparse_optim._host.distribute.workers import (
    Split,
    creating_own,
    current_workers,
    rows_in_all,
    split_of,
)
from tf_sparse_optim._host.export import exporting, portable_format, refuse_portable
from tf_sparse_optim._host.gathering import is_recorded
from tf_sparse_optim._host.keras.shapes import output_spec
from tf_sparse_optim._host.keras.table_layers import (
    TakesKeys,
    add_array,
    on_the_host,
    refuse_what_cannot_be_built,
)
from tf_sparse_optim._host.keras_api import (
    KERAS_3,
    Variable,
    keras,
    raw,
    register,
    require_working_keras,
    substitute,
)
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim._host.tapes import on_change_of_recording
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.codec import Codec
from tf_sparse_optim._table.keyed.contents import Contents
from tf_sparse_optim._table.keyed.design import EVICTIONS, MOST_ROWS, MOST_WAITS, Counters, Design
from tf_sparse_optim._table.keyed.fresh import FreshRows
from tf_sparse_optim._table.keyed.key_map import KeyMap
from tf_sparse_optim._table.lookup import expect_lookups, look_up, marked
from tf_sparse_optim._table.pooling import Request
from tf_sparse_optim._table.routing import rows_of_keys
from tf_sparse_optim._table.split import claim, refuse_share, workers_checking
from tf_sparse_optim.layers._features import Feature, look_up_features
from tf_sparse_optim.layers._held import Holdable
from tf_sparse_optim.layers._inputs import Restore, to_bags
from tf_sparse_optim.layers._keys import Keys

_GRACE = 8  # Calls for each racing worker, whose step may still be under way.


class Statistics(NamedTuple):
    admitted: int
    evicted: int
    fallback_share: float


@register
class KeyedEmbedding(Holdable, TakesKeys):
    """An embedding for any int64 or string. No two keys share a row, and memory is bounded.

    It is a map from keys to rows in front of an ordinary table, `embeddings`. Row 0 is the
    fallback: it starts at zeros, trains, and serves every key that has no row. Only a training call
    gives keys rows: one with `training=True`, or with no `training` under a gradient tape. A key's
    first value depends on `seed` and the key alone, and its slots start afresh. Strings are known
    by their `tf.fingerprint`.

    Args:
        capacity: How many keys can have a row at a time.
        output_dim: The width of a row.
        embeddings_initializer: Keras's uniform, normal, truncated normal or constant one.
        min_count: A key gets a row in the training call that brings this occurrence of it.
        evict: What a full table gives up: "lru" is a row that has long been unused, "lfu" one that
            was seldom used, and None nothing. It is never a row of the current step.
        ttl: A row that is unused for this many training calls loses its key.
        mask_value: The key that is padding. It gives zeros, a mask and no gradient.
        seed: For the first values. None is the initializer's, or else one drawn from `random`.
        **kwargs: Those of every layer.

    >>> layer = tso.layers.KeyedEmbedding(1000, 4, min_count=2)
    >>> tuple(layer(tf.constant(["tea", "milk", "tea"]), training=True).shape)
    (3, 4)
    >>> layer.size()
    1
    """

    lookup_l2 = None

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        *,
        min_count: int = 1,
        evict: str | None = "lru",
        ttl: int | None = None,
        mask_value: int | str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_working_keras(self)
        super().__init__(**kwargs)
        hint = "Split the keys over several tables."
        self.capacity = integer("capacity", capacity, at_least=1)
        integer("capacity", capacity, at_most=MOST_ROWS, hint=hint)
        self.output_dim = integer("output_dim", output_dim, at_least=1)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.min_count = integer("min_count", min_count, at_least=1, at_most=MOST_WAITS)
        self.evict = choice("evict", evict, EVICTIONS)
        self.ttl = optional(integer, "ttl", ttl, at_least=1, at_most=2**40, hint="None is never.")
        self.seed = optional(integer, "seed", seed, at_least=-(2**63), at_most=2**63 - 1)
        self._keys = Keys(self.name, mask_value)
        self._fresh = FreshRows(self.embeddings_initializer, self.output_dim)
        self.mask_value, self.supports_masking = self._keys.mask_value, mask_value is not None

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        grace = _GRACE * racing_workers(cluster_of([]))
        whole = design = Design(self.capacity, self.min_count, self.evict, self.ttl, grace)
        workers = None if self._codec else current_workers()
        size = self.capacity * self._row_bytes()
        if split := workers.split(self.name, self.capacity, size, "key") if workers else None:
            design = dataclasses.replace(whole, capacity=split.own_rows)
        size = (design.capacity + 1) * self._row_bytes()
        size += sum(math.prod(shape) * dtype.size for shape, dtype in design.arrays().values())
        refuse_what_cannot_be_built(self, f"a `capacity` of {self.capacity:,}", size)
        seeds = (self.seed, self.embeddings_initializer.get_config().get("seed"))
        seed = next((s for s in seeds if isinstance(s, int)), None)
        seed = random.getrandbits(63) if seed is None else seed
        with creating_own(split.workers if split else None):
            self._add_weights(design, split.workers.seed(seed) if split else seed)
        if split:
            claim(self._base(), Split(split.workers, self.capacity + 1))
            for name, (shape, _) in whole.arrays().items():
                claim(getattr(self, f"_map_{name}"), Split(split.workers, shape[0]))
        self._use_map(design)
        self.built = True

    def _add_weights(self, design: Design, seed: int) -> None:
        def counters(*_: Any, **__: Any) -> tf.Tensor:
            return tf.constant([[seed * (name == "seed") for name in Counters._fields]], tf.int64)

        rows = design.capacity + 1
        if self._codec:
            self._add_codes(rows)
        else:
            self.embeddings = add_array(
                self, "embeddings", (rows, self.output_dim), self.variable_dtype
            )
        for name, (shape, dtype) in design.arrays().items():
            with on_the_host():
                first: Any = counters if name == "counters" else "zeros"
                array = add_array(self, name, shape, dtype.name, first)
            setattr(self, f"_map_{name}", array)  # A `tf.train.Checkpoint` finds attributes.

    def _use_map(self, design: Design) -> None:
        arrays = {name: getattr(self, f"_map_{name}") for name in design.arrays()}
        self._map = KeyMap(design, self._base(), arrays, self._fresh)
        expect_lookups(self._base())

    def _float_rows(self) -> Variable:
        return self.embeddings

    def _quantize(self, codec: Codec) -> None:
        super()._quantize(codec)
        self._use_map(self._map.design)

    # A call.

    def _request(
        self, name: str, keys: Any, weights: Any, combiner: str | None
    ) -> tuple[Request, Restore]:
        """Its ids are keys, until `_resolve`."""
        if portable_format():
            refuse_portable(f"the key map of '{self.name}'")
        dtype = tf.float64 if self.variable_dtype == "float64" else tf.float32
        keys = self._keys.as_integers(keys, pools=combiner is not None)
        bags, restore = to_bags(name, keys, weights, combiner is not None, False, dtype)
        if self._keys.padding is not None:
            bags = bags.only(tf.not_equal(bags.flat_ids, self._keys.padding), dtype)

        def read(rows: tf.Tensor) -> tf.Tensor:
            return tf.cast(marked(look_up(self._base(), rows), rows), dtype)

        return Request(name, bags, combiner or "sum", self._base(), read), restore

    def _resolve(
        self, requests: Sequence[Request], training: Any, others: Sequence[Request]
    ) -> list[Request]:
        """Turns the keys of all of its features into rows, in one call of the map."""
        flat = [request.bags.flat_ids for request in requests]
        weights = [r.bags.weights for r in (*requests, *others) if r.bags.weights is not None]
        checked = [request.bags.ids for request in others if workers_checking(request.variable)]
        with tf.control_dependencies(weights + checked):  # They exist only if they are good.
            keys = tf.identity(tf.concat(flat, 0))
        bounds = [(request.bags.ids, rows_in_all(request.variable)) for request in others]
        with on_the_host():
            rows = self._rows_of(keys, training, bounds)
            each = [rows] if len(flat) == 1 else tf.split(rows, [tf.size(keys) for keys in flat])
        return [
            dataclasses.replace(request, bags=request.bags.with_ids(own))
            for request, own in zip(requests, each)
        ]

    def _rows_of(self, keys: tf.Tensor, training: Any, others: Sequence[Any] = ()) -> tf.Tensor:
        return rows_of_keys(self._base(), keys, lambda own: self._own_rows(own, training, others))

    def _own_rows(self, keys: tf.Tensor, training: Any, others: Sequence[Any]) -> tf.Tensor:
        if raw(self._base()) is None:  # Keras 3 has yet to fill it, and only infers shapes.
            return tf.zeros_like(keys)
        if tf.is_tensor(training) and (training := tf.get_static_value(training)) is None:
            raise TypeError(f"'{self.name}' needs `training` as a Python bool, not as a tensor.")
        is_stateless = substitute(self._base()) is not None
        if not self.trainable or self._codec or exporting() or (is_stateless and not training):
            return self._map.find(keys)
        if training is None:
            on_change_of_recording(self._ask_for_training)
            training = is_recorded()
        if not training:
            return self._map.read(keys)
        refuse_sessions("Training a KeyedEmbedding")
        if in_xla():
            raise ValueError(
                f"'{self.name}' is a KeyedEmbedding, whose training does not compile under XLA. "
                "Pass `jit_compile=False`."
            )
        if is_stateless:
            raise ValueError(
                f"'{self.name}' writes its map in place, so it cannot train statelessly."
            )
        return self._map.admit(keys, others)

    def _ask_for_training(self) -> None:
        raise RuntimeError(
            f"'{self.name}' is given no `training` in a function that is called both under a "
            "gradient tape and without one. Pass `training=True` or `training=False`."
        )

    def call(self, inputs: Any, training: Any = None) -> Any:
        features, keys = {self.name: Feature(self)}, {self.name: inputs}
        return look_up_features(self, features, keys, {}, training=training)[self.name]

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self._keys.mask(inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*tf.TensorShape(input_shape).as_list(), self.output_dim)

    def compute_output_spec(self, inputs: Any, training: Any = None) -> Any:
        self._keys.check(tf.as_dtype(inputs.dtype))
        return output_spec(self.compute_output_shape(inputs.shape), self.compute_dtype, inputs)

    # Between steps.

    def _between_steps(self, method: str) -> Contents:
        if not tf.executing_eagerly():
            raise RuntimeError(f"Call `{method}` between steps, outside any traced function.")
        self._build_inside()
        if split_of(self._base()):
            cure = "Restore its checkpoint in one process"
            refuse_share(self.name, f"`{method}` would see only one share", cure)
        return Contents(self._map)

    def size(self) -> int:
        """How many keys have a row."""
        now = (held := self._between_steps("size")).store.counters()
        return int(now.used - now.freed) - held.expired()

    def items(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys that have a row, and those rows. A string is given as its int64 fingerprint."""
        rows, keys, use = (held := self._between_steps("items")).records()
        is_live = held.is_live(use)
        return keys[is_live], held.values(rows[is_live])

    def keys_of(self, strings: Any) -> Any:
        """The int64 keys of strings, as `items` and `TopK` give them. Integers stay as they are."""
        return self._keys.as_integers(strings)

    def assign(self, keys: Any, rows: Any) -> None:
        """Sets the rows of distinct keys, and admits those that have none, whatever `min_count`.

        It evicts as a training call does. If there is not room for all, nothing changes.
        """
        held, keys = self._between_steps("assign"), self._keys.as_integers(keys)
        values = tf.cast(np.asarray(rows), self.variable_dtype)
        if values.shape != (expected := (*keys.shape, self.output_dim)):
            raise ValueError(f"`rows` must have the shape {expected}, got {values.shape}.")
        keys = tf.reshape(keys, [-1])
        if len(np.unique(keys)) < len(keys):
            raise ValueError("`keys` must be distinct, and some repeat.")
        if self._keys.padding in keys.numpy():
            raise ValueError(f"{self.mask_value!r} is the `mask_value`, which has no row.")
        held.assign(keys, tf.reshape(values, [-1, self.output_dim]))

    def remove(self, keys: Any) -> None:
        """Frees the rows of these keys, and clears them. Keys that have none are ignored."""
        held, keys = self._between_steps("remove"), self._keys.as_integers(keys)
        held.remove(tf.unique(tf.reshape(keys, [-1])).y)

    def statistics(self) -> Statistics:
        """How many keys were `admitted` so far, how many of them were `evicted` or have expired,
        and the `fallback_share` of the lookups in training calls.
        """
        now = (held := self._between_steps("statistics")).store.counters()
        share = int(now.fallbacks) / max(int(now.lookups), 1)
        return Statistics(int(now.admitted), int(now.evicted) + held.expired(), share)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        names = ("capacity", "output_dim", "min_count", "evict", "ttl", "mask_value", "seed")
        legacy = {} if KERAS_3 else {"use_legacy_format": True}
        initializer = keras.initializers.serialize(self.embeddings_initializer, **legacy)
        own = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **own, "embeddings_initializer": initializer}
