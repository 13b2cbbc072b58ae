"""What Keras's `fit` needs in order to give on several workers what it gives in one process."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.batches import count_of, shared_out
from tf_sparse_optim._host.distribute.losses import distribute_metrics, weigh_by_shares, with_share
from tf_sparse_optim._host.distribute.saving import refuse_callbacks
from tf_sparse_optim._host.distribute.variables import holds_on_all_replicas
from tf_sparse_optim._host.distribute.workers import Workers, names_of_shares
from tf_sparse_optim._host.keras import stock
from tf_sparse_optim._host.keras_api import KERAS_3, keras
from tf_sparse_optim._host.patches import stack
from tf_sparse_optim._host.patches.fit import models_in_training, running_fit
from tf_sparse_optim._host.patches.methods import patched
from tf_sparse_optim._host.tracing import in_xla

_KERAS, _POLICY = ("keras.", "tf_keras."), tf.data.experimental.AutoShardPolicy
_STEPS = ("one_step_on_data", "step_function")  # Private: the trainers' names for a step.
_PREDICTING = ("one_step_on_data_distributed", "predict_function")
_OF_ALL = "tf_sparse_optim_of_all"  # Marks a log that needs no reducing.


class FitsOnWorkers(tf.distribute.MultiWorkerMirroredStrategy):
    _workers: Workers

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """Keras 3 builds a model on the mean of the batches, and reduces scalar logs on axis 0."""
        if _OF_ALL in getattr(value, "__dict__", ()):  # A variable reads itself for `getattr`.
            return value
        if not stack.called_from("keras.src.backend.tensorflow.trainer"):
            return super().reduce(reduce_op, value, axis)
        if stack.called_from("keras.", "_maybe_symbolic_build"):
            return self.experimental_local_results(value)[0]
        is_log = stack.called_from("keras.", "reduce_per_replica")
        return super().reduce(reduce_op, value, None if is_log else axis)

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        """Keras gets whole batches, unless the user has chosen how to share them out."""
        if self._workers.count == 1 or not stack.called_from(_KERAS):
            return super().experimental_distribute_dataset(dataset, options)
        if (fit := running_fit()) and isinstance(given := fit.f_locals["callbacks"], list | tuple):
            refuse_callbacks(fit.f_locals["self"], given)
        policy = dataset.options().experimental_distribute.auto_shard_policy
        is_chosen = policy in (_POLICY.OFF, _POLICY.FILE)
        return super().experimental_distribute_dataset(dataset, options) if is_chosen else dataset

    def run(
        self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        is_keras = any(stack.called_from(_KERAS, name) for name in _STEPS)
        calls = stack.calls_on(keras.Model) if is_keras and self.num_replicas_in_sync > 1 else []
        if not calls:
            return super().run(fn, args, kwargs, options)
        if in_xla():
            raise ValueError(
                "XLA cannot compile a step on several workers. Pass `jit_compile=False`, and put "
                "the dense layers in a tso.layers.Compiled."
            )
        step = tf.__internal__.autograph.tf_convert(
            fn, tf.__internal__.autograph.control_status_ctx(), convert_by_default=False
        )
        model = calls[0].f_locals["self"]
        weigh_by_shares()
        distribute_metrics(model, self)
        is_whole = not any(
            isinstance(it, tf.distribute.DistributedValues) for it in tf.nest.flatten(args)
        )
        args = shared_out(self, self._workers, *args) if is_whole else args

        @tf.autograph.experimental.do_not_convert
        def weighted(data: Any, share: tf.Tensor | None = None) -> Any:
            if share is None:
                count = tf.cast(count_of(data), tf.float64)
                share = count / tf.distribute.get_replica_context().all_reduce("sum", count)
            with with_share(share):
                return step(data)

        with _keeping_statistics(model), _for_stock_optimizer(model):
            outputs = super().run(weighted, args, kwargs, options)
        is_prediction = any(stack.called_from(_KERAS, name) for name in _PREDICTING)
        return outputs if is_prediction else _logs_of_all(model, outputs)


def _logs_of_all(model: Any, logs: Any) -> Any:
    """Keras 3 would average the replicas' own metrics, and Keras 2 add up those of all."""
    if not isinstance(logs, dict):
        return logs
    if KERAS_3:
        results = model.get_metrics_result()
    else:
        results = {it.name: logs.get(it.name) for it in model.metrics}
    if results.keys() != logs.keys():  # They are a custom step's own, as Keras too decides.
        return logs
    logs = {name: tf.convert_to_tensor(it) if KERAS_3 else it for name, it in results.items()}
    for log in logs.values():
        setattr(log, _OF_ALL, True)
    return logs


@functools.cache
def feed_collectives_in_loops() -> None:
    """Private: a function in a loop, as under Keras 3's `steps_per_execution`, asks the loop's
    graph for the keys of its collectives, and nobody feeds those.
    """
    from tensorflow.python.ops.control_flow_v2_func_graphs import ControlFlowFuncGraph

    def capture_outside(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with graph.outer_graph.as_default():
            return graph.outer_graph.capture_call_time_value(*args, **kwargs)

    ControlFlowFuncGraph.capture_call_time_value = capture_outside


def _for_stock_optimizer(model: Any) -> contextlib.AbstractContextManager[None]:
    """Refuses a share before slots are created, which the chief would send to other sizes. And has
    all workers skip a step that overflows on one, or the others would wait for ever.
    """
    if not any(it is model for it in models_in_training()):
        return contextlib.nullcontext()
    optimizer = model.optimizer
    kinds = (cls for it in stock.innermost(optimizer) for cls in type(it).__mro__)
    if any(cls.__module__.startswith("tf_sparse_optim.") for cls in kinds):
        return contextlib.nullcontext()
    if shares := names_of_shares(model.trainable_weights):
        raise ValueError(
            f"'{shares[0]}' is split among the workers, so a stock optimizer cannot train it. Use "
            "one from tso.optimizers, or give the strategy a larger `shard_above`."
        )
    if not (KERAS_3 and isinstance(optimizer, keras.optimizers.LossScaleOptimizer)):
        return contextlib.nullcontext()
    check = optimizer.check_finite
    return patched(optimizer, "check_finite", lambda grads: holds_on_all_replicas(check(grads)))


@contextlib.contextmanager
def _keeping_statistics(model: Any) -> Iterator[None]:
    """A worker without examples would make Keras 3's moving means NaN."""

    def guarded(layer: Any) -> Callable[..., Any]:
        def moments(inputs: tf.Tensor, mask: Any) -> Any:
            found = type(layer)._moments(layer, inputs, mask)
            kept = (tf.cast(it, inputs.dtype) for it in (layer.moving_mean, layer.moving_variance))
            return [tf.where(tf.size(inputs) > 0, new, old) for new, old in zip(found, kept)]

        return moments

    with contextlib.ExitStack() as patches:
        for layer in model._flatten_layers() if KERAS_3 else ():
            if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized:
                patches.enter_context(patched(layer, "_moments", guarded(layer)))
        yield
