"""Exact mode's bookkeeping: what the idle rows of one table have missed.

Each row has a stamp, the step up to which it is true. The history is a ring with an entry for each
recent step `l`, which tells a row stamped `l` how to catch up. Every step also catches up a few
rows in turn, so that no stamp outlives its entry. The native twin is in `ledger.h`.

None of this is saved. The ledger is settled before anyone reads or writes the table or its slots
(see `watch.py`), so files hold exactly what the dense optimizer's would.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_optim._host.distribute import beside, copies, local, on_server
from tf_sparse_optim._host.gathering import differentiate_as_gather, show_to_tapes
from tf_sparse_optim._host.keras_api import path_of
from tf_sparse_optim._host.servers import near
from tf_sparse_optim._host.tracing import in_xla
from tf_sparse_optim._host.turns import taking_turns
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.native._library import threads
from tf_sparse_optim.ops._duplicates import distinct
from tf_sparse_optim.ops._rows import Rows, across_row, assign, end_sparse_access, read
from tf_sparse_optim.optimizers._core.coasting import HISTORY, Coasting
from tf_sparse_optim.optimizers._core.gradient import valid_ids
from tf_sparse_optim.optimizers._core.paths import Step, Target, Tensors, update_with_tensorflow

# Columns of the history: the log of the weight decay so far, as it was at the entry's step and
# when its sums last changed; then one sum for each node.
_DECAY_THEN, _DECAY_AT_SUMS, _SUMS = range(3)

_SWEEP_ELEMENTS = 2**22  # The TensorFlow path settles a table in blocks, to bound its memory.

differentiate_as_gather("TsoLookUp")


class _Copy(NamedTuple):
    """One replica's variables."""

    arrays: list[Any]  # The table, then its slots.
    stamps: Any
    history: Any
    clock: Any  # Steps since all rows were last caught up.

    @property
    def handles(self) -> Tensors:
        return [v.handle for v in (*self.arrays, self.stamps, self.history, self.clock)]


class Ledger:
    def __init__(self, table: Any, slots: Sequence[Any], coasting: Coasting) -> None:
        self.owes = 0  # Calls that have taken steps since the last settlement.
        self._name, self._rows, self._coasting = path_of(table), table.shape[0], coasting
        self._nodes, self._terms = coasting.quadrature
        with beside(table):
            own = [
                tf.Variable(lambda s=shape, d=dtype: tf.zeros(s, d), trainable=False)
                for shape, dtype in (
                    ([self._rows], tf.int64),
                    ([HISTORY, _SUMS + len(self._nodes)], tf.float64),
                    ([], tf.int64),
                )
            ]
        self._variables = [table, *slots, *own]

    def _copy(self, replica: int | None = None) -> _Copy:
        held = [local(v) if replica is None else copies(v)[replica] for v in self._variables]
        return _Copy(held[:-3], *held[-3:])

    def _native_arguments(self, copy: _Copy, ids: tf.Tensor | None) -> dict[str, Any]:
        coasting = self._coasting
        return {
            "state": copy.handles,
            "rates": tf.constant(coasting.rates, tf.float64),
            "nodes": tf.constant(self._nodes),
            "epsilon": tf.constant(coasting.epsilon, tf.float64),
            "ids": [] if ids is None else [tf.cast(ids, tf.int64)],
            "table": self._name,
            "mover": coasting.mover if coasting.window else -1,
            "scale": coasting.scale,
            "threads": threads(),
        }

    def is_behind(self) -> bool:
        """Whether some row may have missed a step."""
        # A step may have been counted before the last settlement, and have landed after it.
        with tf.init_scope():
            return bool(self.owes or read(self._copy().clock).numpy())

    def settle(self) -> None:
        """Catches up every row on every replica, now."""
        if self.is_behind():
            self.owes = 0
            with tf.init_scope():
                self.catch_up_everywhere(None)

    def settle_in_graph(self) -> None:
        """Catches up every row on this replica when the graph runs, if any is behind."""
        tf.cond(read(self._copy().clock) > 0, lambda: self.catch_up(None), lambda: None)

    def catch_up_everywhere(self, ids: tf.Tensor | None) -> None:
        for replica, table in enumerate(copies(self._variables[0])):
            with tf.device(table.device):
                self.catch_up(ids, replica)
                if not on_server(table):
                    end_sparse_access(table)

    def catch_up(self, ids: tf.Tensor | None, replica: int | None = None) -> None:
        """Catches up rows in place: a vector of ids, which may repeat, or None for all.

        After all rows the ledger starts anew, so that a run goes on from a save with the same
        roundings as one that resumes from it.
        """
        copy = self._copy(replica)
        if ops := kernels(copy.stamps):
            ops.tso_catch_up(**self._native_arguments(copy, ids))
        else:
            with taking_turns(copy.stamps, [] if ids is None else [ids]), near(copy.stamps):
                self._catch_up_with_tensorflow(copy, ids)

    def _catch_up_with_tensorflow(self, copy: _Copy, ids: tf.Tensor | None) -> None:
        if ids is not None:
            self._visit(copy, Rows(distinct(valid_ids(ids, self._rows))[0]))
            return
        if tf.executing_eagerly():
            block = max(_SWEEP_ELEMENTS // max(math.prod(copy.arrays[0].shape[1:]), 1), 1)
            for start in range(0, self._rows, block):
                ids = tf.range(start, min(start + block, self._rows), dtype=tf.int64)
                self._visit(copy, Rows(ids))
        else:
            self._visit(copy, Rows())
        for variable in (copy.stamps, copy.history, copy.clock):
            Rows().fill(variable, 0)

    def look_up(self, ids: tf.Tensor) -> tf.Tensor | None:
        """Catches up a vector of ids in place and returns their rows, if one native op can."""
        copy = self._copy()
        table, ops = copy.arrays[0], kernels(copy.stamps)
        if ops is None:
            return None
        show_to_tapes(table)
        rows = ops.tso_look_up(**self._native_arguments(copy, ids), dtype=table.dtype)
        rows.set_shape(ids.shape.concatenate(table.shape[1:]))
        return rows

    def peek(self, ids: tf.Tensor) -> tf.Tensor:
        """The caught-up rows for a vector of ids, leaving the table as it is."""
        return self._caught_up(self._copy(), Rows(ids))[0]

    def step(self, step: Step, target: Target) -> tf.Tensor:
        """Takes a step on the table. Returns the count of skipped rows."""
        copy, gradient = self._copy(), target.gradient
        drive = tf.convert_to_tensor(self._coasting.drive(step.scalars), tf.float64)
        if step.decay is not None and not in_xla():
            message = f"Exact mode on `{self._name}` needs learning_rate * weight_decay < 1, got"
            small = tf.raw_ops.Assert(condition=step.decay < 1, data=[message, step.decay])
            with tf.control_dependencies([small]):
                gradient = gradient.with_values(tf.identity(gradient.values))
        if ops := kernels(copy.stamps):
            skipped = ops.tso_apply_exact(
                **self._native_arguments(copy, gradient.rows.ids),
                terms=tf.constant(self._terms),
                drive=drive,
                scalars=step.packed(),
                gradient=gradient.values,
                rule=step.kernel,
                skip_nonfinite=step.skip_nonfinite,
            )
            skipped.set_shape([])
            return skipped
        ready = [gradient.values]
        with tf.control_dependencies(ready), taking_turns(copy.stamps, ready):
            rows, now = gradient.touched(), read(copy.clock) + 1
            self._visit(copy, rows)
            skipped = update_with_tensorflow(step, target)
            rows.fill(copy.stamps, now)
            self._advance(copy, drive, tf.zeros_like(drive) if step.decay is None else step.decay)
            share = -(-self._rows // (HISTORY - 1))
            turn = now % (HISTORY - 1) * share + tf.range(share, dtype=tf.int64)
            turn = valid_ids(turn, self._rows) if in_xla() else turn[turn < self._rows]
            self._visit(copy, Rows(turn))
        return skipped

    def _visit(self, copy: _Copy, rows: Rows) -> None:
        now = read(copy.clock)
        if rows.ids is not None and not in_xla():
            rows = Rows(tf.boolean_mask(rows.ids, rows.read(copy.stamps) < now))
        for variable, values in zip(copy.arrays, self._caught_up(copy, rows)):
            rows.write(variable, values)
        rows.fill(copy.stamps, now)

    def _caught_up(self, copy: _Copy, rows: Rows) -> Tensors:
        coasting, now, stamps = self._coasting, read(copy.clock), rows.read(copy.stamps)
        w, *slots = (rows.read(variable) for variable in copy.arrays)

        def per_row(values: tf.Tensor) -> tf.Tensor:
            return across_row(tf.cast(values, w.dtype), w.shape.rank)

        entries = tf.unstack(Rows(stamps % HISTORY).read(copy.history), axis=1)
        log_decay = Rows(now % HISTORY).read(copy.history)[_DECAY_THEN]
        w *= per_row(tf.exp(log_decay - entries[_DECAY_THEN]))
        if coasting.window:
            decay = tf.exp(log_decay - entries[_DECAY_AT_SUMS])
            moves = [per_row(total * decay) * slots[coasting.mover] for total in entries[_SUMS:]]
            if coasting.scale >= 0:
                root = tf.sqrt(slots[coasting.scale])
                nodes = self._nodes.tolist()
                moves = [m / (root * node + coasting.epsilon) for m, node in zip(moves, nodes)]
            w += tf.add_n(moves)
        gaps = tf.cast(now - stamps, tf.float64)
        return [w] + [slot * per_row(rate**gaps) for slot, rate in zip(slots, coasting.rates)]

    def _advance(self, copy: _Copy, drive: tf.Tensor, decay: tf.Tensor) -> None:
        now = read(copy.clock)
        log_decay = Rows(now % HISTORY).read(copy.history)[_DECAY_THEN] + tf.math.log1p(-decay)
        if len(self._terms):
            recent = Rows((now - tf.range(len(self._terms), dtype=tf.int64)) % HISTORY)
            entries = recent.read(copy.history)
            then, sums = entries[:, :1], entries[:, _SUMS:] * (1 - decay) + drive * self._terms
            recent.write(copy.history, tf.concat([then, tf.fill(then.shape, log_decay), sums], 1))
        fresh = tf.pad([[log_decay, log_decay]], [[0, 0], [0, len(self._nodes)]])
        Rows((now[None] + 1) % HISTORY).write(copy.history, fresh)
        assign(copy.clock, now + 1)
