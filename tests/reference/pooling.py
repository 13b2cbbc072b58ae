"""Pooled lookups in float64, one id at a time."""

import numpy as np


def _divisor(weights, combiner):
    return {"sum": 1.0, "mean": sum(weights), "sqrtn": np.sqrt(sum(w * w for w in weights))}[
        combiner
    ]


def _members(bags, weights, skips_zero):
    for index, bag in enumerate(bags):
        own = [1.0] * len(bag) if weights is None else weights[index]
        yield [(i, float(w)) for i, w in zip(bag, own, strict=True) if i or not skips_zero]


def pool(table, bags, weights=None, combiner="sum", skips_zero=False):
    pooled = np.zeros((len(bags), table.shape[1]))
    for out, members in zip(pooled, _members(bags, weights, skips_zero)):
        if divisor := _divisor([w for _, w in members], combiner):
            out += sum(w * np.float64(table[i]) for i, w in members) / divisor
    return pooled


def gradient(upstream, bags, weights=None, combiner="sum", skips_zero=False):
    """(ids, a row for each)."""
    ids, rows = [], []
    for given, members in zip(np.float64(upstream), _members(bags, weights, skips_zero)):
        divisor = _divisor([w for _, w in members], combiner)
        ids += [i for i, _ in members]
        rows += [given * (w / divisor if divisor else 0) for _, w in members]
    return np.array(ids, np.int64), np.reshape(rows, (len(ids), upstream.shape[1]))
