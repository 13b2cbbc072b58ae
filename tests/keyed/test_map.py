"""The map alone: against a dict, and one path against the other."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import tf_sparse_optim as tso
from tests.distribute.training import on_path
from tests.reference.key_map import DictMap
from tests.support import assert_same, keras, values

pytestmark = pytest.mark.filterwarnings("ignore:.*is full")

Keyed = tso.layers.KeyedEmbedding
EDGES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -(2**32), 2**31, 2**53 + 1, 2**53]
some_keys = st.lists(st.sampled_from([*EDGES, *range(2, 10)]), max_size=9)


def int64(keys):
    return tf.constant(np.array(keys, np.int64))


def held(layer):
    return set(layer.items()[0].numpy().tolist())


class AgainstADict(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([1, 4, 9]),
        min_count=st.sampled_from([1, 1, 2, 3]),
        evict=st.sampled_from(["lru", "lfu", None]),
        ttl=st.sampled_from([None, 1, 3]),
    )
    def begin(self, capacity, **policy):
        self.model = DictMap(capacity, **policy)
        self.layers = [Keyed(capacity, 1, "zeros", seed=0, **policy) for _ in range(2)]

    def on_both(self, work):
        found = []
        for layer, is_native in zip(self.layers, (True, False)):
            with on_path(is_native):
                found.append(work(layer))
        return found

    def expect(self, keys, results):
        expected = [self.model.held[key].value if key in self.model.held else 0 for key in keys]
        assert_same(results, [np.reshape(expected, [-1, 1])] * 2)

    @rule(keys=some_keys)
    def train(self, keys):
        results = self.on_both(lambda layer: layer(int64(keys), training=True))
        self.model.call(keys, held(self.layers[0]))
        self.expect(keys, results)

    @rule(keys=some_keys)
    def predict(self, keys):
        self.expect(keys, self.on_both(lambda layer: layer(int64(keys))))

    @rule(keys=some_keys, value=st.integers(1, 99))
    def assign(self, keys, value):
        given = {key: value + at for at, key in enumerate(keys)}
        arguments = int64([*given]), np.reshape([*given.values()], [-1, 1])
        if not self.model.has_room_for(keys):
            with pytest.raises(ValueError, match="has room for"):
                self.layers[0].assign(*arguments)
            return
        self.on_both(lambda layer: layer.assign(*arguments))
        self.model.assign(given, held(self.layers[0]))

    @rule(keys=some_keys)
    def remove(self, keys):
        self.on_both(lambda layer: layer.remove(int64(keys)))
        self.model.remove(keys)

    @invariant()
    def agree(self):
        model, (keys, rows) = self.model, self.on_both(Keyed.items)[0]
        assert dict(zip(keys.numpy(), rows.numpy()[:, 0])) == {
            key: each.value for key, each in model.held.items()
        }
        assert self.layers[0].size() == len(keys) == len(model.held)
        share = model.fallbacks / max(model.lookups, 1)
        assert self.layers[0].statistics() == (model.admitted, model.evicted, share)
        assert_same(self.layers[0].weights, values(self.layers[1].weights))


TestAgainstADict = AgainstADict.TestCase
TestAgainstADict.settings = settings(
    max_examples=settings().max_examples // 2, stateful_step_count=15, phases=[Phase.generate]
)


@pytest.mark.medium
@pytest.mark.slow(but=["*'lfu'*"])
@pytest.mark.parametrize(
    "policy",
    [{}, {"evict": "lfu", "min_count": 3, "ttl": 9}, {"evict": None, "min_count": 2, "ttl": 4}],
    ids=str,
)
def test_both_paths_leave_the_same_bytes_in_a_table_that_samples(native, policy):
    layers, rng = [Keyed(5000, 3, seed=1, **policy) for _ in range(2)], np.random.default_rng(0)
    spec = [tf.TensorSpec([None], tf.int64)]
    steps = [tf.function(lambda x, it=it: it(x, training=True), spec) for it in layers]
    for step in range(30):
        keys = (rng.random(7000 if step % 7 == 6 else 2500) ** 3 * 20_000).astype(int) + 150 * step
        found = steps[0](keys)
        with on_path(native=False):
            assert_same([steps[1](keys), layers[1](int64(keys))], [found] * 2)
    assert_same(layers[0].weights, values(layers[1].weights))
    assert layers[0].statistics().evicted > 2000
    assert layers[0]._map_index.numpy()[:, -1].any(), "No bucket has overflowed."


@pytest.mark.parametrize("step", [1, 2**16, 2**32, 2**48])
def test_regular_keys_spread_evenly_and_the_index_does_not_age(native, step):
    layer = Keyed(8000, 1)
    for start in range(0, 60_000, 2000):
        layer(int64(np.arange(start, start + 2000) * step), training=True)
    index = layer._map_index.numpy()
    assert np.count_nonzero(index[:, :-1]) == layer.size() == 8000
    assert (index[:, -1] > 0).mean() < 0.06 and index[:, -1].sum() < 150


@pytest.mark.slow(but=["lru-1000"])
@pytest.mark.parametrize(("evict", "least"), [("lru", 1000), ("lfu", 990)])
def test_sampling_spares_the_keys_in_use(native, evict, least):
    layer, hot = Keyed(20_000, 1, evict=evict), np.arange(1000)
    for step in range(100):
        layer(int64(hot[step % 5 :: 5].repeat(2)), training=True)
        layer(int64(10**6 + 500 * step + np.arange(500)), training=True)
    assert len(held(layer) & set(hot)) >= least
    assert layer.statistics().admitted <= 50_000 + 2000 - least


def test_few_keys_are_admitted_early_and_none_late(native):
    layer, keys = Keyed(50_000, 1, min_count=2), int64(np.arange(150_000) * 7919)
    for start in range(0, 150_000, 5000):
        layer(keys[start : start + 5000], training=True)
    assert layer.size() < 0.005 * 150_000
    layer(keys[-45_000:], training=True)
    assert held(layer) >= set(keys[-45_000:].numpy().tolist())


def test_a_new_key_does_not_inherit_the_frequency_of_its_row(path):
    layer = Keyed(2, 1, evict="lfu")
    for keys in ([1] * 50 + [2] * 90, [3], [2], [4]):
        layer(int64(keys), training=True)
    layer.remove([2])
    for keys in ([5] * 3, [6]):
        layer(int64(keys), training=True)
    assert held(layer) == {5, 6}


@pytest.mark.parametrize("min_count", [1, 2, 200])
def test_the_map_takes_at_most_40_bytes_a_row(min_count):
    (layer := Keyed(100_000, 1, min_count=min_count)).build()
    assert sum(array.nbytes for array in values(layer.non_trainable_weights)) <= 40 * 100_000


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation", "reach"),
    [
        (keras.initializers.RandomUniform(1, 3), 2, 3**-0.5, 1),
        (keras.initializers.RandomNormal(1, 2), 1, 2, 12),
        (keras.initializers.TruncatedNormal(1, 2), 1, 2 * 0.87963, 4),
    ],
    ids=["uniform", "normal", "truncated"],
)
def test_a_new_row_depends_on_the_seed_and_the_key_alone(initializer, mean, deviation, reach):
    def rows(keys, capacity=4000, seed=5):
        return Keyed(capacity, 33, initializer, seed=seed)(int64(keys), training=True).numpy()

    found = rows(keys := np.arange(3000))
    assert_same([rows(keys[::-7], capacity=500)], [found[::-7]])
    assert abs(found.mean() - mean) < 0.02 and abs(found.std() - deviation) < 0.02
    assert np.abs(found - mean).max() <= reach
    for other in (rows(keys, seed=6), np.roll(found, 1, 0), np.roll(found, 1, 1)):
        assert abs(np.corrcoef(found.ravel(), other.ravel())[0, 1]) < 0.015


def test_junk_in_the_map_is_refused_by_the_native_op(native):
    (layer := Keyed(10, 1)).build()
    layer._map_counters.assign(np.full((1, 13), 99))
    with pytest.raises(tf.errors.InvalidArgumentError, match="damaged"):
        layer(int64([1]), training=True)
