"""Looks up and pools the features of many tables, in one native op or with TensorFlow's."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import is_sharded
from tf_sparse_optim._host.distribute.variables import key_of, local, replicas
from tf_sparse_optim._host.gathering import (
    is_filled_in,
    is_recorded,
    is_wanted,
    shape_behind,
    show_to_tapes,
)
from tf_sparse_optim._host.keras_api import KERAS_3, Variable, raw, substitute
from tf_sparse_optim._host.state import working_dtype
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._table.ledger import BOOKS, Ledger
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._bags import COMBINERS, Bags, PooledSlices
from tf_sparse_optim.ops._checks import checked_ids


@dataclasses.dataclass(frozen=True)
class Request:
    """One feature's lookup.

    Attributes:
        name: For errors.
        rows: How many the table has.
        read: Gives the rows for a vector of ids, in the working precision.
        variable: The table, if its rows are all that `read` would give.
    """

    name: str
    bags: Bags
    combiner: str
    rows: int
    read: Callable[[tf.Tensor], tf.Tensor]
    variable: Variable | None

    def real_ids(self) -> tuple[Bags, tf.Tensor]:
        """The bags and their checked ids, without padding. Under XLA it stays, as -1."""
        bags = self.bags if in_xla() else self.bags.without_padding()
        ids = checked_ids(bags.flat_ids, self.rows, self.name)
        return bags, tf.where(tf.equal(ids, 0), -tf.ones_like(ids), ids) if bags.skips_zero else ids


def pool(requests: Sequence[Request], concatenate: bool = False) -> list[tf.Tensor]:
    """A matrix for each request, with a row for each bag; or one, with those side by side."""
    results: dict[int, tf.Tensor] = {}
    groups: dict[tuple[object, ...], dict[int, Request]] = {}
    # An eager tape hands zeros to an output that is not used, and they would touch its rows.
    is_each_apart = tf.executing_eagerly() and is_recorded() and not concatenate
    for index, request in enumerate(requests):
        if _can_be_native(request):
            place = local(request.variable).device, working_dtype(request.variable)
            groups.setdefault((*place, is_each_apart and index), {})[index] = request
        else:
            results[index] = _pool_with_tensorflow(request)
    for group in groups.values():
        if concatenate and len(group) == len(requests):
            return _pool_natively(requests, concatenate)
        results.update(zip(group, _pool_natively(list(group.values()), False)))
    ordered = [results[index] for index in range(len(requests))]
    return (
        [tf.concat([tf.cast(r, ordered[0].dtype) for r in ordered], 1)] if concatenate else ordered
    )


def _pool_with_tensorflow(request: Request) -> tf.Tensor:
    bags, ids = request.real_ids()
    return bags.combine(request.read(ids), request.combiner)


def _leaves_rows_behind(request: Request) -> bool:
    """Whether the op may compute caught-up rows, and leave it to the step to write them.

    The weights' gradient reads the rows again, and Keras 2's stock optimizers write them unheard.
    """
    return KERAS_3 and request.bags.weights is None


def _can_be_native(request: Request) -> bool:
    variable = request.variable
    if variable is None or is_sharded(variable) or substitute(variable) is not None:
        return False
    Table.expect_lookups(variable)
    table = Table.of(variable)
    if table.is_read_whole or kernels(local(variable)) is None:
        return False
    return replicas() == 1 or table.ledger_for_reading() is None


def _pool_natively(requests: Sequence[Request], concatenate: bool) -> list[tf.Tensor]:
    tables = {key_of(request.variable): request.variable for request in requests}
    ledgers: dict[str, Ledger] = {}
    for request in requests:
        if ledger := Table.of(request.variable).ledger_for_reading():
            if _leaves_rows_behind(request):
                ledgers[key_of(request.variable)] = ledger
            else:
                ledger.catch_up(request.real_ids()[1])
    state: list[tf.Tensor] = []
    kinds = []
    for key, variable in tables.items():
        show_to_tapes(raw(variable))
        state += ledgers[key].handles() if key in ledgers else [local(variable).handle]
        kinds.append(ledgers[key].layout() if key in ledgers else (-1, -1, -1))
    first, (slots, movers, scales) = local(requests[0].variable), zip(*kinds)
    splits, weights = zip(*(request.bags.for_an_op(working_dtype(first)) for request in requests))
    widths = [int(raw(request.variable).shape[1]) for request in requests]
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
        table_types=[raw(variable).dtype for variable in tables.values()],
        threads=threads(),
    )
    for output, request, width in zip(outputs, requests, [sum(widths)] if concatenate else widths):
        output.set_shape(
            [request.bags.ids.shape[0] if request.bags.splits is None else None, width]
        )
    return outputs


@tf.RegisterGradient("TsoPool")
def _gradient(op: Any, *upstream: tf.Tensor) -> list[tf.Tensor | PooledSlices | None]:
    table_of, widths, types = map(op.get_attr, ("table_of", "widths", "table_types"))
    count, inputs, dtype = len(widths), list(op.inputs), op.outputs[0].dtype
    first_id, starts = len(inputs) - 3 * count, [0]
    for slots in op.get_attr("slots"):
        starts.append(starts[-1] + 1 + (0 if slots < 0 else slots + BOOKS))
    given = [tf.convert_to_tensor(gradient) for gradient in upstream]
    given = tf.split(given[0], widths, axis=1) if len(given) < count else given

    gradients: list[tf.Tensor | PooledSlices | None] = [None] * len(inputs)
    pooled: dict[int, list[tuple[Bags, tf.Tensor]]] = {}
    for feature, (combiner, skips_zero) in enumerate(
        zip(op.get_attr("combiners"), op.get_attr("skips_zero"))
    ):
        if len(upstream) > 1 and is_filled_in(given[feature]):
            continue
        table, at_weights = table_of[feature], first_id + 2 * count + feature
        # `identity` brings them into the graph of the backward pass.
        ids, *others = (tf.identity(x) for x in inputs[first_id + feature :: count])
        splits, weights = (None if x.shape.num_elements() == 0 else x for x in others)
        bags = Bags(ids, splits, weights, bool(skips_zero))
        pooled.setdefault(table, []).append(
            (bags, bags.divided(given[feature], COMBINERS[combiner]))
        )
        if weights is not None and is_wanted(op, at_weights):
            rows = tf.raw_ops.ResourceGather(
                resource=inputs[starts[table]], indices=bags.flat_ids, dtype=types[table]
            )
            rows.set_shape([None, widths[feature]])
            with tf.GradientTape() as tape:
                tape.watch(weights)
                again = bags.combine(tf.cast(rows, dtype), COMBINERS[combiner])
            gradients[at_weights] = tape.gradient(again, weights, given[feature])
    for table, parts in pooled.items():
        bags, per_bag = zip(*parts)
        gradients[starts[table]] = PooledSlices(
            Bags.joined(bags, dtype),
            per_bag[0] if len(parts) == 1 else tf.concat(per_bag, 0),
            shape_behind(inputs[starts[table]]),
            tf.as_dtype(types[table]),
        )
    return gradients
