"""The TensorFlow path, against the list of GPU kernels that the `tensorflow` wheel carries."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import tf_sparse_optim as tso
from tests.support import VARIANTS, create, keras, label, recommender, state

pytestmark = [
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This wheel has no GPU kernels."),
    pytest.mark.filterwarnings("ignore:.*sweeps"),
]

O, Adam, Sliced = tso.optimizers, tso.optimizers.SparseAdam, tso.puma.SlicedTraining  # noqa: E741
ROWS = 30
STACKS = {
    "clipnorm": lambda: Adam(clipnorm=1.0, weight_decay=0.1, loss_scale_factor=2.0),
    "clipvalue": lambda: Adam(clipvalue=1.0, skip_nonfinite=True),
    "global_clipnorm": lambda: Adam(global_clipnorm=1.0, skip_nonfinite=True),
    "use_ema": lambda: Adam(use_ema=True, ema_overwrite_frequency=2),
    "accumulation": lambda: Adam(gradient_accumulation_steps=2),
    "slot_dtype": lambda: Adam(slot_dtype="bfloat16"),
    "exact": lambda: Adam(exact=True, weight_decay=0.1),
    "exact, sweeping": lambda: O.SparseNadam(exact=True),
    "MovingAverage": lambda: O.MovingAverage(Adam(), dynamic_decay=True),
    "SWA": lambda: O.SWA(Adam()),
    "Lookahead": lambda: O.Lookahead(Adam(gradient_accumulation_steps=2)),
    "VariableClipping": lambda: O.VariableClipping(Adam(), 1.0, {"embeddings": [1]}),
    "sliced": lambda: Sliced(Adam(), write=tso.puma.WriteModel(0.1, 1.0)),
    "wide slices": lambda: Sliced(Adam(), (8, 16, 17, 32), 32, 8),
}


@functools.cache
def gpu_kernels(op_type):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [kernel for kernel in found if kernel.device_type in ("GPU", "DEFAULT")]


def has_gpu_kernel(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        types = value.list.type if value.HasField("list") else [value.type]
        return set(types) <= set(constraint.allowed_values.list.type)

    return any(all(map(allows, kernel.constraint)) for kernel in gpu_kernels(node.op))


def host_only(function):
    """The ops without a GPU kernel. Errors' strings, and key maps, are on the host anyway."""
    graph, found = function.get_concrete_function().graph.as_graph_def(), set()
    for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]:
        types = [tf.as_dtype(v.type).name for _, v in sorted(node.attr.items()) if v.type]
        if not has_gpu_kernel(node) and "string" not in types and "CPU" not in node.device:
            found.add((node.op, *types))
    return found


def check(optimizer, monkeypatch, noise=None, dtype="float32"):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    model = recommender(ROWS, layer=tso.layers.Embedding, lookup_l2=0.1, dtype=dtype)
    variables = model.trainable_variables
    optimizer.build(variables)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            loss = [model(np.int32([[1, 2], [2, 3]])), *model.losses]
        gradients = tape.gradient(loss, variables)
        if noise:
            gradients = noise.apply(gradients, variables, optimizer)
        optimizer.apply_gradients(zip(gradients, variables))

    assert host_only(step) == set()
    assert not [v for v in state(optimizer) if v.dtype == "int32" and len(v.shape)]


def test_the_check_finds_a_known_offender():
    flags, ids = tf.Variable([False]), tf.constant([0], tf.int64)
    scatter = tf.function(lambda: flags.scatter_update(tf.IndexedSlices([True], ids)))
    assert host_only(scatter) == {("ResourceScatterUpdate", "int64", "bool")}


@pytest.mark.medium(but=["NovoGrad-"])
@pytest.mark.slow(
    but=["SparseAdam-", "SparseFtrl-", "LAMB-", "NovoGrad-", "SparseAdagrad-rowwise*"]
)
@pytest.mark.parametrize(("name", "config"), VARIANTS, ids=label)
def test_rules(name, config, monkeypatch):
    check(create(name, config), monkeypatch)


@pytest.mark.medium(but=["accumulation"])
@pytest.mark.slow(but=["exact", "Lookahead", "sliced", "accumulation"])
@pytest.mark.parametrize("stack", STACKS)
def test_options_wrappers_and_slices(stack, monkeypatch):
    check(STACKS[stack](), monkeypatch)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_tables(dtype, monkeypatch):
    check(O.Lookahead(Adam(use_ema=True)), monkeypatch, dtype=dtype)


@pytest.mark.parametrize("noise", ["GradientNoise", "WriteNoise"])
def test_noise(noise, monkeypatch):
    check(O.SparseSGD(), monkeypatch, getattr(tso.callbacks, noise)())


@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
def test_pooling_and_the_sampled_softmax(kind, monkeypatch):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    table = tso.layers.EmbeddingBag(ROWS, 4, mask_zero=True, combiner="sqrtn")
    softmax = tso.layers.SampledSoftmax(table, 3, np.ones(ROWS))
    softmax.build()
    make = {"dense": tf.identity, "ragged": tf.RaggedTensor.from_tensor}.get(
        kind, tf.sparse.from_dense
    )
    ids, weights = make(tf.constant([[1, 2]], tf.int64)), make(tf.ones([1, 2]))

    @tf.function(autograph=False)
    def gradients():
        with tf.GradientTape() as tape:
            loss = softmax(table(ids, weights), tf.constant([1]))
        return tape.gradient(loss, table.trainable_variables)

    assert host_only(gradients) == set()


@pytest.mark.medium(but=["1"])
@pytest.mark.parametrize("min_count", [1, 3])
def test_keyed_steps_and_the_journal(min_count, monkeypatch, tmp_path):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    table = tso.layers.KeyedEmbedding(ROWS, 4, min_count=min_count, evict="lfu", ttl=9)
    model = keras.Sequential([keras.Input([], dtype="int64"), table])
    model.compile(optimizer := Adam(gradient_accumulation_steps=2))
    optimizer.build(model.trainable_variables)
    checkpoints = tso.tables.Checkpoints(model, tmp_path)

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            rows = [model(tf.constant([1, 2], tf.int64), training=flag) for flag in (True, False)]
        optimizer.apply_gradients([(tape.gradient(rows, table.embeddings), table.embeddings)])

    assert host_only(step) == set() and checkpoints.restore() is None


def test_crossbar_layers(monkeypatch):
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    device = tso.puma.Device(program_noise=0.1, read_noise=0.1, stuck_on=0.1)
    designs = [tso.puma.Crossbar(rows=4, adc_bits=3, adc_step=3), tso.puma.Crossbar(device=device)]
    layers = [tso.puma.Conv2D(2, 2, padding="same", crossbar=designs[0]), keras.layers.Flatten()]
    layers.append(tso.puma.Dense(1, crossbar=designs[1]))
    model = keras.Sequential([keras.Input([3, 3, 2]), *layers])

    @tf.function(autograph=False)
    def gradients():
        with tf.GradientTape() as tape:
            loss = model(tf.ones([2, 3, 3, 2]))
        return tape.gradient(loss, model.trainable_variables)

    assert host_only(gradients) == set()
