"""Looks up and pools the features of many tables, in one native op or with TensorFlow's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.variables import key_of, local
from tf_sparse_optim._host.distribute.workers import rows_in_all, split_of
from tf_sparse_optim._host.export import exporting, portable_format, refuse_portable
from tf_sparse_optim._host.gathering import (
    has_tangent,
    is_filled_in,
    is_recorded,
    is_wanted,
    shape_behind,
)
from tf_sparse_optim._host.keras_api import Variable, raw
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.codec import KERAS_INT8, codec_of
from tf_sparse_optim._table.ledger import BOOKS
from tf_sparse_optim._table.lookup import checked, own_rows, plain_table
from tf_sparse_optim._table.routing import sums_from_owners
from tf_sparse_optim._table.split import checked_by_all, workers_checking
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import load, threads
from tf_sparse_optim.ops._bags import COMBINERS, Bags
from tf_sparse_optim.ops._pooled import Pooled, PooledSlices


@dataclasses.dataclass(frozen=True)
class Request:
    """One feature's lookup.

    Attributes:
        name: For errors.
        read: Gives the rows for a vector of checked ids, in the working precision.
        is_plain: Whether the variable's rows are all that `read` would give.
        divisors: Of the rows of a table that Keras has quantized to int8.
        is_checked: Whether all workers have checked the ids together.
        is_own: Whether they count the rows of this worker's share.
    """

    name: str
    bags: Bags
    combiner: str
    variable: Variable
    read: Callable[[tf.Tensor], tf.Tensor]
    is_plain: bool = True
    divisors: Variable = None
    is_checked: bool = False
    is_own: bool = False

    @property
    def codec(self) -> int:
        """Its number for a native op, or 0."""
        codec = codec_of(self.variable)
        return codec.number if codec else KERAS_INT8 * (self.divisors is not None)

    @property
    def width(self) -> int:
        codec = codec_of(self.variable)
        return codec.width if codec else int(self.variable.shape[1])

    def real_ids(self) -> tuple[Bags, tf.Tensor]:
        """The bags and their checked ids, without padding. Under XLA it stays, as -1."""
        if portable_format():  # It stays there too, and weighs nothing.
            return self.bags, checked(self.variable, self.bags.flat_ids, self.name)
        bags = self.bags if in_xla() else self.bags.without_padding()
        if self.is_checked:
            return bags, tf.cast(bags.flat_ids, tf.int64)
        ids = checked(self.variable, bags.flat_ids, self.name)
        return bags, tf.where(tf.equal(ids, 0), -tf.ones_like(ids), ids) if bags.skips_zero else ids


Way = Callable[[Sequence[Request]], list[tf.Tensor]]


def pool(requests: Sequence[Request], concatenate: bool = False) -> list[tf.Tensor]:
    """A matrix for each request, with a row for each bag; or one, with those side by side."""
    # An eager tape hands zeros to an output that is not used, and they would touch its rows.
    is_each_apart = tf.executing_eagerly() and is_recorded() and not concatenate
    groups: dict[tuple[Way, object, int], dict[int, Request]] = {}
    for index, request in enumerate(requests):
        groups.setdefault((*_way(request), is_each_apart and index), {})[index] = request
    results: dict[int, tf.Tensor] = {}
    for (way, *_), group in groups.items():
        if way is _pool_natively and concatenate and len(groups) == 1:
            return _pool_natively(requests, concatenate)
        results.update(zip(group, way(list(group.values()))))
    ordered = [results[index] for index in range(len(requests))]
    return (
        [tf.concat([tf.cast(r, ordered[0].dtype) for r in ordered], 1)] if concatenate else ordered
    )


def _way(request: Request) -> tuple[Way, object]:
    """The function that pools it, and what those that it takes at once must have in common."""
    if split_of(request.variable) and not request.is_own:
        return _pool_on_owners, None
    if _can_be_native(request):
        return _pool_natively, (local(request.variable).device, _precision(request))
    return _pool_each, None


def checked_together(requests: Sequence[Request]) -> list[Request]:
    """On several workers, with ids that exist only if those of all are good."""
    workers = next(filter(None, (workers_checking(it.variable) for it in requests)), None)
    if workers is None:
        return list(requests)
    lookups = [(it.name, it.bags.ids, rows_in_all(it.variable)) for it in requests]
    return [
        dataclasses.replace(it, bags=dataclasses.replace(it.bags, ids=ids), is_checked=True)
        for it, ids in zip(requests, checked_by_all(workers, lookups))
    ]


def _pool_on_owners(requests: Sequence[Request]) -> list[tf.Tensor]:
    """After `checked_together`."""

    def own(variable: Variable, bags: Bags) -> Request:
        def read(ids: tf.Tensor) -> tf.Tensor:
            return tf.cast(own_rows(variable, ids), working_dtype(variable))

        name = Table.of(variable).name
        return Request(name, bags, "sum", variable, read, is_checked=True, is_own=True)

    wanted = [(request.variable, request.bags) for request in requests]
    sums = sums_from_owners(wanted, lambda asked: pool([own(*each) for each in asked]))
    return [it.bags.divided(rows, it.combiner) for it, rows in zip(requests, sums)]


def _pool_each(requests: Sequence[Request]) -> list[tf.Tensor]:
    return [*map(_pool_with_tensorflow, requests)]


def _precision(request: Request) -> tf.DType:
    return tf.float32 if request.codec else working_dtype(request.variable)


def _pool_with_tensorflow(request: Request) -> tf.Tensor:
    if portable_format() and request.bags.splits is not None:
        refuse_portable(f"the ragged or sparse ids of `{request.name}`")
    is_served = exporting() and not (is_recorded() or in_xla() or portable_format())
    table = plain_table(request.variable) if is_served and request.is_plain else None
    if table and table.variable.dtype == _precision(request):
        ids = checked(request.variable, request.bags.flat_ids, request.name)
        return request.bags.combine_from(table.whole(), ids, request.combiner)
    bags, ids = request.real_ids()
    return bags.combine(request.read(ids), request.combiner)


def _can_be_native(request: Request) -> bool:
    table = plain_table(request.variable) if request.is_plain else None
    if table is None or table.is_read_whole:
        return False
    variable, weights = local(request.variable), request.bags.weights
    if weights is not None and weights.dtype != _precision(request):
        return False
    return kernels(variable) is not None and not has_tangent(variable.handle, weights)


def _pool_natively(requests: Sequence[Request], concatenate: bool = False) -> list[tf.Tensor]:
    firsts = {key_of(request.variable): request for request in requests}
    tables, state, kinds = {key: it.variable for key, it in firsts.items()}, [], []
    for request in firsts.values():
        handles, kind = Table.of(request.variable).for_a_read()
        state += handles + ([] if request.divisors is None else [local(request.divisors).handle])
        kinds.append(kind)
    first, (slots, movers, scales) = local(requests[0].variable), zip(*kinds)
    splits, weights = zip(*(r.bags.for_an_op(_precision(requests[0])) for r in requests))
    widths = [request.width for request in requests]
    outputs = kernels(first).tso_pool(
        state,
        [request.bags.ids for request in requests],
        splits,
        weights,
        M=1 if concatenate else len(requests),
        features=[request.name for request in requests],
        table_of=[list(tables).index(key_of(request.variable)) for request in requests],
        combiners=[COMBINERS.index(request.combiner) for request in requests],
        skips_zero=[int(request.bags.skips_zero) for request in requests],
        tables=[Table.of(variable).name for variable in tables.values()],
        slots=slots,
        movers=movers,
        scales=scales,
        widths=widths,
        codecs=[request.codec for request in firsts.values()],
        table_types=[raw(variable).dtype for variable in tables.values()],
        threads=threads(),
    )
    for output, request, width in zip(outputs, requests, [sum(widths)] if concatenate else widths):
        output.set_shape(
            [request.bags.ids.shape[0] if request.bags.splits is None else None, width]
        )
    return outputs


_OF_TABLES = ("tables", "slots", "movers", "scales", "codecs", "table_types")
_OF_FEATURES = ("features", "combiners", "skips_zero", "widths")


class _Inputs:
    """Those of a `TsoPool` or a `TsoProducts`, as its gradient sees them."""

    def __init__(self, op: Any) -> None:
        self.op, self.table_of, self._starts = op, op.get_attr("table_of"), [0]
        for slots, codec in zip(op.get_attr("slots"), op.get_attr("codecs")):
            more = int(codec == KERAS_INT8) if slots < 0 else slots + BOOKS
            self._starts.append(self._starts[-1] + 1 + more)

    def place(self, feature: int, kind: int) -> int:
        """Of a feature's ids, splits or weights."""
        return self._starts[-1] + kind * len(self.table_of) + feature

    def bags(self, feature: int) -> Bags:
        # `identity` brings them into the graph of the backward pass, once the op has checked them.
        with tf.control_dependencies([] if tf.executing_eagerly() else self.op.outputs[:1]):
            ids, *others = (tf.identity(self.op.inputs[self.place(feature, k)]) for k in range(3))
        splits, weights = (None if x.shape.num_elements() == 0 else x for x in others)
        return Bags(ids, splits, weights, bool(self.op.get_attr("skips_zero")[feature]))

    def one_feature(self, feature: int) -> dict[str, Any]:
        """The arguments of the op for this feature alone."""
        op, table = self.op, self.table_of[feature]
        ids, splits, weights = ([op.inputs[self.place(feature, kind)]] for kind in range(3))
        return {
            "state": list(op.inputs)[self._starts[table] : self._starts[table + 1]],
            **{"ids": ids, "splits": splits, "weights": weights, "M": 1, "table_of": [0]},
            **{name: [op.get_attr(name)[table]] for name in _OF_TABLES},
            **{name: [op.get_attr(name)[feature]] for name in _OF_FEATURES},
            "threads": threads(),
        }

    def is_quantized(self, feature: int) -> bool:
        return bool(self.op.get_attr("codecs")[self.table_of[feature]])

    def products(self, feature: int, pooled: Pooled) -> tf.Tensor:
        """Of each id's row with its bag's gradient."""
        ops, arguments, bags = load().ops, self.one_feature(feature), pooled.bags
        assert ops is not None
        if not self.is_quantized(feature):
            return ops.tso_products(per_bag=pooled.per_bag, **arguments)[0]
        splits, weights = Bags(bags.flat_ids).for_an_op(tf.float32)
        each_alone = {"ids": [bags.flat_ids], "splits": [splits], "weights": [weights]}
        [rows] = ops.tso_pool(**arguments | each_alone)
        return tf.reduce_sum(rows * tf.gather(pooled.per_bag, bags.bag_of_each_id()), 1)

    def of_tables(self, parts: dict[int, list[Pooled]]) -> list[Any]:
        """A gradient for each input, of which only the tables have any."""
        gradients: list[Any] = [None] * len(self.op.inputs)
        for table, each in parts.items():
            shape = shape_behind(self.op.inputs[self._starts[table]])
            known = tf.get_static_value(shape)
            joined = Pooled.joined(each)
            joined = dataclasses.replace(joined, checked_for=None if known is None else known[0])
            dtype = tf.as_dtype(self.op.get_attr("table_types")[table])
            gradients[self._starts[table]] = PooledSlices(joined, shape, dtype)
        return gradients


@tf.RegisterGradient("TsoPool")
def _gradient(op: Any, *upstream: tf.Tensor) -> list[Any]:
    inputs, widths, of_weights = _Inputs(op), op.get_attr("widths"), {}
    given = [tf.convert_to_tensor(gradient) for gradient in upstream]
    matrices = [tf.ensure_shape(it, output.shape) for it, output in zip(given, op.outputs)]
    parts: dict[int, list[Pooled]] = {}
    for feature, combiner in enumerate(COMBINERS[index] for index in op.get_attr("combiners")):
        index, column = (feature, 0) if len(given) > 1 else (0, sum(widths[:feature]))
        if len(given) > 1 and is_filled_in(given[index]):
            continue
        bags = inputs.bags(feature)
        own = Pooled(bags, matrices[index], widths[feature], column)
        if bags.weights is not None and is_wanted(op, inputs.place(feature, 2)):
            # The loss is linear in each row's product with its bag's gradient: a row of width 1.
            products = inputs.products(feature, own)
            with tf.GradientTape() as tape:
                tape.watch(bags.weights)
                again = bags.combine(tf.reshape(products, [-1, 1]), combiner)
            of_weights[inputs.place(feature, 2)] = tape.gradient(again, bags.weights)
        if inputs.is_quantized(feature):
            continue
        if combiner != "sum":
            own = Pooled(bags, bags.divided(own.per_bag, combiner), own.width)
        parts.setdefault(inputs.table_of[feature], []).append(own)
    return [of_weights.get(place, found) for place, found in enumerate(inputs.of_tables(parts))]


@tf.RegisterGradient("TsoProducts")
def _gradient_of_products(op: Any, upstream: tf.Tensor) -> list[Any]:
    inputs, per_bag = _Inputs(op), tf.identity(op.inputs[-1])
    bags = inputs.bags(0)
    bags = dataclasses.replace(bags, weights=tf.reshape(upstream, tf.shape(bags.ids)))
    weighted = {"weights": [bags.weights], "combiners": [COMBINERS.index("sum")]}
    [pooled] = load().ops.tso_pool(**inputs.one_feature(0) | weighted)  # type: ignore[union-attr]
    pooled.set_shape(per_bag.shape)
    return [*inputs.of_tables({0: [Pooled(bags, per_bag, per_bag.shape[1])]})[:-1], pooled]
