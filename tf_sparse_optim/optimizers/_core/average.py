"""A running average of the weights that equals the dense one at the cost of the touched rows.

Each step does `average = d * average + (1 - d) * w`, with any `d`. While a row stands still, those
steps add up to one whose `d` is their product. So a clock sums `log(d)`, each row remembers the
clock at its last visit, and a row is visited only just before it moves, or when it is read.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute import on_server
from tf_sparse_optim._host.state import Slot, SlotFinder
from tf_sparse_optim._host.turns import taking_turns
from tf_sparse_optim.ops._rows import Rows, across_row, end_sparse_access, increase, read

# Stands in for log(0). The clock starts here, so the first visit sets the average to the weights.
_FORGET = -40.0

AVERAGE = Slot("average")
BOOKKEEPING = [
    Slot("average_stamp", per="row", dtype=tf.float64),
    Slot("average_clock", per="optimizer", fill=_FORGET, dtype=tf.float64),
]


def visit(state: SlotFinder, weights: Any, rows: Rows) -> tf.Tensor:
    """Brings these rows of the average up to date, and returns them."""
    average, stamps = state("average", weights), state("average_stamp", weights)
    clock = read(state("average_clock"))
    # Concurrent workers can leave a stamp that is later than the clock read here.
    missed = across_row(tf.minimum(clock - rows.read(stamps), 0.0), weights.shape.rank)
    old, w = rows.read(average), rows.read(weights, average.dtype)
    blended = old - tf.cast(tf.math.expm1(missed), average.dtype) * (w - old)
    new = tf.where(missed <= _FORGET, w, blended)
    rows.write(average, new)
    rows.fill(stamps, clock)
    return new


def advance(state: SlotFinder, decay: tf.Tensor) -> None:
    """Counts one step of the average, with this float64 decay."""
    increase(state("average_clock"), tf.maximum(tf.math.log(decay), _FORGET))


def up_to_date(copies: Iterator[tuple[Any, SlotFinder]]) -> Iterator[tuple[Any, Any]]:
    """(weights, their average), each after a visit to all of its rows."""
    for weights, state in copies:
        end_sparse_access(weights)
        with taking_turns(weights) if on_server(weights) else contextlib.nullcontext():
            visit(state, weights, Rows())
        yield weights, state("average", weights)
