"""Under every option a pooled step equals the float64 oracle, and has no row for each id."""

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso
from tests.reference.optimizers import Oracle
from tests.support import KERAS_3, assert_close, assert_same, keras, values
from tf_sparse_optim.layers import EmbeddingBag, EmbeddingCollection

pytestmark = pytest.mark.usefixtures("native")

ROWS, BATCH, SIZES, WIDTHS = 3000, 256, (21, 1), (32, 5)
CASES = {
    "plain": {},
    "global_clipnorm": {"global_clipnorm": 20.0},
    "clipnorm": {"clipnorm": 60.0},
    "clipvalue": {"clipvalue": 0.7},
    "accumulation": {"gradient_accumulation_steps": 2},
    "accumulation_clipped": {"gradient_accumulation_steps": 2, "global_clipnorm": 20.0},
    "exact_clipped": {"exact": True, "weight_decay": 0.5, "global_clipnorm": 20.0},
    "exact_accumulation": {"exact": True, "gradient_accumulation_steps": 2},
    "loss_scaling": {"clipvalue": 0.7},
    "two_layers": {"clipnorm": 60.0},
    "trained_weights": {},
    "replicas": {"global_clipnorm": 20.0},
}


class Pooling:
    def __init__(self, case, strategy):
        self.case, self.rng = case, np.random.default_rng(0)
        self.first = [self.rng.normal(size=(ROWS, width)).astype("f") for width in WIDTHS]
        self.strategy = strategy if case == "replicas" else tf.distribute.get_strategy()
        self.config = {"learning_rate": 0.1, "epsilon": 0.1, **CASES.get(case, {})}
        with self.strategy.scope():
            self.tables = [
                EmbeddingBag(*w.shape, keras.initializers.Constant(w), mask_zero=True)
                for w in self.first
            ]
            self.layer = EmbeddingCollection(dict(zip("ab", self.tables)), concatenate=True)
            self.layer.build()
            self.optimizer = tso.optimizers.SparseAdam(**self.config)
        if case == "loss_scaling":
            self.optimizer = keras.mixed_precision.LossScaleOptimizer(self.optimizer)
        self.variables = [table.embeddings for table in self.tables]
        self.step = tf.function(lambda *batch: self.strategy.run(self.replica, batch))

    def replica(self, *batch):
        context = tf.distribute.get_replica_context()
        count, own = context.num_replicas_in_sync, context.replica_id_in_sync_group
        a, b, weights, upstream = (x[own::count] for x in batch)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            pooled = self.layer({"a": a, "b": b}, {"a": weights})
            if self.case == "two_layers":
                pooled += tf.pad(self.tables[0](b), [[0, 0], [0, WIDTHS[1]]])
            loss = self.optimizer.scale_loss(tf.reduce_sum(pooled * upstream))
        trained = [weights] * (self.case == "trained_weights")
        gradients = tape.gradient(loss, self.variables + trained)
        if self.case == "noise":
            noise = tso.callbacks.GradientNoise(seed=1)
            gradients = noise.apply(gradients, self.variables, self.optimizer)
        self.optimizer.apply_gradients(zip(gradients, self.variables))
        return gradients[2:]

    def batch(self):
        a, b = ((self.rng.random((BATCH, size)) ** 3 * ROWS).astype(int) for size in SIZES)
        return a, b, *(self.rng.normal(size=(BATCH, n)).astype("f") for n in (21, sum(WIDTHS)))


def spread(ids, weights, per_bag):
    rows = np.float64(weights)[..., None] * per_bag[:, None]
    return ids[ids > 0], rows[ids > 0]


def computed(function):
    """The ops that a trace cannot drop."""
    graph, found = function.graph, set()
    waiting = [*graph.control_outputs, *(output.op for output in graph.outputs)]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [*(given.op for given in op.inputs), *op.control_inputs]
    return found


@pytest.mark.medium(but=["accumulation_clipped", "exact_accumulation"])
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_oracle_and_stays_fused(case, strategy):
    if case == "loss_scaling" and not KERAS_3:
        pytest.skip("Keras 2's LossScaleOptimizer reads a row for each id.")
    ours = Pooling(case, strategy)
    oracle = Oracle("SparseAdam", ours.first, **ours.config)
    for _ in range(4):
        a, b, weights, upstream = batch = ours.batch()
        found, (left, right) = ours.step(*batch), np.split(upstream, WIDTHS[:1], 1)
        gradients = [spread(a, weights, left), spread(b, np.ones(b.shape), right)]
        if case == "two_layers":
            both = zip(gradients[0], spread(b, np.ones(b.shape), left))
            gradients[0] = tuple(map(np.concatenate, both))
        if case == "trained_weights":
            assert_close(found, [(oracle.weights[0][a] * left[:, None]).sum(2) * (a > 0)], 1e-4)
        oracle.step(gradients)
    assert_close(ours.variables, oracle.weights, 1e-4)
    kinds = {op.type for op in computed(ours.step.get_concrete_function(*batch))}
    assert not kinds & {"GatherV2", "ResourceGather", "Unique", "UnsortedSegmentSum"}


@pytest.mark.medium
def test_noise_has_a_row_only_for_each_distinct_id(strategy, monkeypatch):
    found = []
    for switch in "01":
        monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", switch)
        ours = Pooling("noise", strategy)
        ours.step(*(batch := ours.batch()))
        found.append(values(ours.variables))
    assert_close(*found)
    ops = computed(ours.step.get_concrete_function(*batch))
    assert all(op.outputs[0].shape.rank == 1 for op in ops if op.type == "GatherV2")


@pytest.mark.medium(but=["global_clipnorm"])
@pytest.mark.parametrize("case", ["global_clipnorm", "accumulation_clipped", "trained_weights"])
def test_threads_and_instruction_sets_change_no_bit(case, strategy, monkeypatch):
    found = []
    for threads, isa in (("1", "baseline"), ("2", "avx2"), ("8", "avx512")):
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", threads)
        monkeypatch.setenv("TF_SPARSE_OPTIM_ISA", isa)
        ours = Pooling(case, strategy)
        outputs = [ours.step(*ours.batch()) for _ in range(2)]
        found.append(values(ours.variables + outputs[-1]))
    assert_same(found[1] + found[2], found[0] * 2)


@pytest.mark.medium
@pytest.mark.skipif(not KERAS_3, reason="Needs Keras 3.")
def test_loss_scaling_skips_a_pooled_gradient_that_is_not_finite(strategy):
    ours = Pooling("loss_scaling", strategy)
    ours.step(*ours.batch())
    before, batch = values(ours.variables), ours.batch()
    batch[-1][3, -1] = np.inf
    ours.step(*batch)
    assert_same([*ours.variables, ours.optimizer.dynamic_scale], [*before, 2**14])


class Changed(keras.Model):
    def __init__(self, changes_values):
        super().__init__()
        self.table, self.changes_values = EmbeddingBag(9, 2), changes_values

    def call(self, ids):
        return self.table(ids)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            pooled = self(data[0])
        gradient = tape.gradient(pooled, self.table.embeddings)
        if self.changes_values:
            gradient = tf.IndexedSlices(tf.tanh(gradient.values), gradient.indices)
        self.optimizer.apply_gradients([(gradient, self.table.embeddings)])
        return {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}, None),
        ({"use_ema": True}, "keep its average"),
        ({"changes_values": True}, "a row for each id"),
        ({"jit_compile": True}, "XLA compiles the step"),
    ],
    ids=str,
)
def test_audit_tells_why_a_step_leaves_the_fused_path(options, cause):
    options, ids = dict(options), np.ones((3, 2), int)
    (model := Changed(options.pop("changes_values", False)))(ids)
    jit_compile = options.pop("jit_compile", False)
    model.compile(tso.optimizers.SparseAdam(**options), jit_compile=jit_compile)
    [line] = tso.tables.audit(model, ids, print_fn=None)
    assert [cause in detour for detour in line.detours] == [True] * bool(cause)
    assert ("leaves the fused path" in str(line)) == bool(cause)
