"""A parameter-server cluster of real processes."""

import contextlib
import functools

import tensorflow as tf

from tests.distribute import tasks
from tests.support import KERAS_3

SHARDS = 1 if KERAS_3 else 2  # Keras 3 has no sharded variables.
_chosen = {}


@functools.cache
def _coordinator():
    def partitioner(shape, dtype):
        return [min(_chosen["shards"], shape[0])] + [1] * (len(shape) - 1)

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver, None if KERAS_3 else partitioner)
    return tf.distribute.coordinator.ClusterCoordinator(strategy)


def coordinator(shards=SHARDS):
    """The chief's one coordinator, under which new variables get so many shards."""
    _chosen["shards"] = shards
    return _coordinator()


@contextlib.contextmanager
def cluster(workers, bare=None):
    """A chief, with two servers and these workers. The task `bare` does not import the package."""
    addresses = tasks.addresses(chief=1, worker=workers, ps=2)
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(tasks.Task(addresses, job, i)).begin(tasks.serve, (job, i) != bare)
            for job in ("ps", "worker")
            for i in range(len(addresses[job]))
        ]
        chief = stack.enter_context(tasks.Task(addresses, "chief"))
        tasks.results(started)
        yield chief
