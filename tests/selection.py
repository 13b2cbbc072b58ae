"""Keeps the usual run short. `--all-cases`, which `make test-all` passes, runs everything."""

import collections
import itertools
import zlib

import tensorflow as tf

from tf_sparse_optim._host.keras_api import KERAS_3

_ENVIRONMENT = 2 if KERAS_3 else int(tf.__version__.startswith("2.15"))


def _is_ours(case):
    half = zlib.crc32(case.nodeid.encode()) % 2
    return half == _ENVIRONMENT or case.get_closest_marker("everywhere")


def _values(item):
    return [(name, repr(value)) for name, value in item.callspec.params.items()]


def _sample(cases):
    """Few cases, among which every value of every parameter occurs."""
    start = 0 if KERAS_3 else (len(cases) // 2 + 1) % len(cases)  # Each Keras has its own sample.
    cases, uses = cases[start:] + cases[:start], collections.Counter()
    while useful := [case for case in cases if not all(uses[v] for v in _values(case))]:
        case = min(useful, key=lambda case: sum(uses[v] for v in _values(case)))
        uses.update(_values(case))
        yield case


def _share(name, cases):
    """Every third case, and at least one. Each environment starts at another."""
    return cases[(zlib.crc32(name.encode()) + _ENVIRONMENT) % min(3, len(cases)) :: 3]


def usual(items):
    """All but the `extended` tests, and the cases that the `sampled` and `shared` ones leave out.

    The two environments of Keras 2 halve the rest between them, unless it is marked `everywhere`.
    """
    kept = (item for item in items if not item.get_closest_marker("extended"))
    for name, group in itertools.groupby(kept, lambda item: item.nodeid.split("[")[0]):
        cases = list(group)
        marks = {mark.name for mark in cases[0].iter_markers()}
        if "sampled" in marks:
            cases = list(_sample(cases))
        if "shared" in marks and len(cases) > 1:
            yield from _share(name, cases)
        else:
            yield from cases if KERAS_3 else filter(_is_ours, cases)
