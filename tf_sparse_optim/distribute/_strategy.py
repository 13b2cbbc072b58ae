"""Several workers, on which `fit` runs and among which tables are split."""

from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import integer, optional
from tf_sparse_optim._host.distribute.fit import FitsOnWorkers, feed_collectives_in_loops
from tf_sparse_optim._host.distribute.saving import guard_saving
from tf_sparse_optim._host.distribute.workers import Workers
from tf_sparse_optim._host.keras_api import require_working_keras


class MultiWorkerStrategy(FitsOnWorkers):
    """TensorFlow's `MultiWorkerMirroredStrategy`, with Keras 3's `fit` and with split tables.

    Create it before any other op runs, and build and compile the model in its `scope()`. All
    workers run the same program. `fit`, `evaluate` and `predict` then give what one process would,
    short last batches included. Unless TensorFlow has a seed, it gets one for all workers, so that
    they shuffle alike.

    Args:
        cluster_resolver: None reads `TF_CONFIG`.
        communication_options: As in TensorFlow.
        shard_above: Each of our tables with more bytes is split among the workers, by row or by the
            hash of the key, with all its state. None splits nothing. The rest is mirrored.
    """

    def __init__(
        self,
        cluster_resolver: Any = None,
        communication_options: Any = None,
        *,
        shard_above: int | None = 2**26,
    ) -> None:
        require_working_keras(self)
        shard_above = optional(integer, "shard_above", shard_above, at_least=0)
        super().__init__(cluster_resolver, communication_options)
        self._workers = Workers(self, shard_above)
        if self._workers.count > 1:
            guard_saving()
            feed_collectives_in_loops()
            if tf.compat.v1.random.get_seed(None)[0] is None:
                tf.random.set_seed(self._workers.seed(None))

    @property
    def plan(self) -> dict[str, str]:
        """By the name of each of our tables that was built in its scope, where it lives."""
        return dict(self._workers.plan)
