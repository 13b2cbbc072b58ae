"""What SDCA remembers, and how a batch takes its part out and puts it back."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse_optim._host.distribute import sharding
from tf_sparse_optim._host.distribute.servers import cluster_of
from tf_sparse_optim._host.memory import require_memory
from tf_sparse_optim.native._choice import kernels
from tf_sparse_optim.ops._checks import require
from tf_sparse_optim.ops._shards import Shards
from tf_sparse_optim.solvers._batch import Data, Features
from tf_sparse_optim.solvers._duals import DualTable
from tf_sparse_optim.solvers._fitting import state
from tf_sparse_optim.solvers._sweep import Batch


class Part(NamedTuple):
    """The state of one batch."""

    sums: tf.Tensor
    duals: tf.Tensor
    checksums: tf.Tensor
    seen: tf.Tensor  # How many of the examples had state.


class LinearState(tf.Module):
    """The names of the attributes are a checkpoint format."""

    def __init__(self, size: int, num_shards: int) -> None:
        super().__init__(name="sdca")
        if cluster_of([]) is None:
            require_memory(f"SDCA with {size:,} weights", 8 * size, "Hash into fewer features")
        shards: list[tf.Variable] = []
        for shard in range(num_shards):
            rows = size // num_shards + (shard < size % num_shards)
            made = tf.Variable(tf.zeros([rows], tf.float64), trainable=False, name="sums")
            # A strategy with a partitioner splits it further.
            shards += made.variables if sharding.is_sharded(made) else [made]
        self.sums = sharding.join(shards, "sums")
        self.duals = DualTable([shard.device for shard in shards])
        self.steps = state(0, tf.int64, "steps")
        self.lowest_label = state(1, tf.float64, "lowest_label")
        # The last duality gap measured, its lower bound on the optimum, and `SDCA._stamp` then.
        self.gap = state([0, 0, -1], tf.float64, "gap")

    def clear(self) -> None:
        if self.steps.numpy() > 0:
            for shard in self.sums.variables:
                shard.assign(tf.zeros(shard.shape, tf.float64), read_value=False)
            self.duals.clear()
            self.steps.assign(0)
            self.lowest_label.assign(1)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Keeps a copy of the state meanwhile. A KeyboardInterrupt leaves what was learned."""
        variables = [*self.sums.variables, self.steps, self.lowest_label, self.gap]
        values, duals = [variable.read_value() for variable in variables], self.duals.export()
        try:
            yield
        except Exception:
            for variable, value in zip(variables, values):
                variable.assign(value, read_value=False)
            self.duals.load(duals)
            raise

    def gather(self, features: Features) -> tf.Tensor:
        return Shards(self.sums).gather(features.ids)

    def read(self, batch: Batch, ids: tf.Tensor, fresh: bool) -> Part:
        """The batch's state or, if `fresh`, what it will be after `clear`."""
        features = batch.features
        checksums = features.dot(tf.sin(tf.cast(features.ids + 1, tf.float64)))
        if fresh:
            sums = tf.zeros_like(features.ids, tf.float64)
            return Part(sums, tf.zeros_like(checksums), checksums, tf.constant(0, tf.int64))
        duals, stored = tf.unstack(self.duals.lookup(ids), 2, axis=1)
        # An example's old share of the sums is undone with its present features. If they have
        # changed, the sums are wrong for good and the gap certifies nothing.
        changed = abs(stored - checksums) > 1e-6 * tf.sqrt(batch.squared_norms)
        message = "An id must always name the same example, but these came with other features:"
        with tf.control_dependencies([require(~changed, message, ids)]):
            seen = tf.math.count_nonzero(~tf.math.is_nan(stored))
            return Part(self.gather(features), tf.identity(duals), checksums, seen)

    def write(
        self,
        data: Data,
        features: Features,
        part: Part,
        *,
        add: bool,
        steps: int,
        clear: bool = False,
    ) -> None:
        """Stores the duals, and stores or adds the sums, after dropping all else if `clear`."""
        finite = tf.math.is_finite(tf.concat([part.sums, part.duals], 0))
        message = "The weights overflowed, so nothing was changed. Scale the data or raise `l2`."
        with tf.control_dependencies([require(finite, message)]):
            if clear:
                self.clear()
            op = self._adder() if add else tf.raw_ops.ResourceScatterNdUpdate
            # No step reads the sums whole, and concurrent steps should not switch the mode.
            Shards(self.sums).scatter(op, features.ids, part.sums, stay_sparse=True)
            self.duals.insert(data.ids, tf.stack([part.duals, part.checksums], 1))
            self.lowest_label.assign(tf.minimum(self.lowest_label, tf.reduce_min(data.labels)))
            self.steps.assign_add(steps)

    def _adder(self) -> Any:
        shards = self.sums.variables
        # A parameter server may lack the library.
        local = all(tf.DeviceSpec.from_string(s.device).job in (None, "localhost") for s in shards)
        ops = kernels(*shards) if local else None
        return ops.tso_add_at if ops else tf.raw_ops.ResourceScatterNdAdd

    def require_all_seen(self, seen: int) -> None:
        """The gap is a sum over every example that has a share in the weights."""
        if seen != (known := int(self.duals.size())):
            raise ValueError(
                f"The duality gap needs each of the {known} examples trained on so far exactly "
                f"once, under the same id, but the data holds {seen} of them. A dataset must not "
                "repeat, drop a remainder, or use an id for two examples."
            )
