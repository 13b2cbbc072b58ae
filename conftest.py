"""Fixtures for the tests and the docstring examples."""

import fnmatch
import gc
import itertools
import os
import random

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# With one thread for each core, a small machine would hide races between ops.
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "8")

import hypothesis
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_optim as tso

# Two devices, for MirroredStrategy.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
# For a long run: pytest --hypothesis-profile=long tests/optimizers/test_histories.py
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=400
)
hypothesis.settings.load_profile("seeded")

# Tracing is most of the tests' time, and these two are much of tracing's.
tf.debugging.disable_traceback_filtering()
gc.freeze()
gc.set_threshold(50_000, 20, 20)
_finished = itertools.count(1)


def pytest_itemcollected(item):
    """Takes a mark off the cases that its `but` names, by their ids. `*` is a wildcard."""
    for mark in [mark for mark in item.own_markers if "but" in mark.kwargs]:
        if any(fnmatch.fnmatchcase(item.callspec.id, name) for name in mark.kwargs["but"]):
            item.own_markers.remove(mark)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name, obj):
    """Refuses a name in a mark's `but` that no case has."""
    cases = yield
    for mark in getattr(obj, "pytestmark", ()) if isinstance(cases, list) else ():
        for pattern in mark.kwargs.get("but", ()):
            if not fnmatch.filter([case.callspec.id for case in cases], pattern):
                pytest.fail(f"{name} has no case {pattern!r}.", pytrace=False)
    return cases


@pytest.fixture(params=["native", "tensorflow"])
def path(request, monkeypatch):
    """Runs a test on both paths."""
    if request.param == "native":
        request.getfixturevalue("native")
    else:
        monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "0")
    return request.param


@pytest.fixture
def native(monkeypatch):
    """Runs a test on the native path. With TF_SPARSE_OPTIM_NATIVE=1 a missing library fails it."""
    if os.environ.get("TF_SPARSE_OPTIM_NATIVE") != "1" and not tso.native.available():
        pytest.skip(tso.native.status())
    monkeypatch.setenv("TF_SPARSE_OPTIM_NATIVE", "1")


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def isa(request, native, monkeypatch):
    """Runs a test on the native path with each instruction set that the processor has."""
    monkeypatch.setenv("TF_SPARSE_OPTIM_ISA", request.param)
    if not tso.native.status().endswith(f"({request.param})"):
        pytest.skip(f"This processor lacks {request.param}.")
    return request.param


@pytest.fixture(scope="session")
def strategy():
    """The process's one MirroredStrategy: the collective ops of a second would reuse its keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(autouse=True, scope="session")
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(np=np, tf=tf, keras=tf.keras, tso=tso)


@pytest.fixture
def seeded():
    """Seeds TensorFlow's own random ops. That empties its cache of kernels, which takes time."""
    tf.keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _fresh_keras():
    random.seed(0)  # Keras's initializers draw their seeds from this.
    np.random.seed(0)
    yield
    tf.keras.mixed_precision.set_global_policy("float32")
    if next(_finished) % 200 == 0:  # Survivors die too, and would add up to gigabytes.
        gc.unfreeze()
    gc.collect()  # With the survivors frozen, each collection walks only one test's objects.
    gc.freeze()
