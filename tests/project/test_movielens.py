"""The examples and the claims that rest on the real ratings."""

import importlib.util
import re

import pytest

from benchmarks import accuracy
from tests.support import keras_3_only, run_python

pytestmark = keras_3_only


@pytest.mark.medium
@pytest.mark.parametrize("compare", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_example_beats_the_mean(tmp_path, compare):
    plot = tmp_path / "plot.png"
    flags = ["--buckets=16384", "--width=4", "--epochs=1", "--learning_rate=0.01", f"--plot={plot}"]
    report = run_python("-m", "examples.movielens", f"--compare={compare}", *flags).stdout
    baseline, *errors = map(float, re.findall(r"  (\d\.\d{3})\b", report.split("test RMSE")[-1]))
    assert len(errors) == (3 if compare else 1) and max(errors) < 0.92 < baseline
    assert plot.exists() == compare


@pytest.mark.slow
def test_a_keyed_table_learns_a_stream_and_a_second_process_follows(tmp_path):
    flags = ["--ratings=20000", f"--plot={tmp_path / 'plot.png'}"]
    report = run_python("-m", "examples.live_movielens", *flags).stdout
    mean, full, hashed, *keyed = map(float, re.findall(r"\| (\d\.\d{3}) ", report))
    assert len(keyed) == 2 and max(full, *keyed) < hashed < mean
    assert 0 < float(re.search(r"differ by at most (.*)\.", report)[1]) < 1e-4  # It holds int8.


@pytest.mark.slow
def test_the_custom_loop(capsys):
    from examples import custom_loop

    custom_loop.main([])
    assert float(capsys.readouterr().out.split()[-1]) < 0.92


@pytest.mark.slow
def test_exact_mode_ends_at_the_dense_weights(monkeypatch):
    monkeypatch.setattr(accuracy, "WIDTH", 4)  # The benchmark has the full width, and Adam too.
    found = accuracy.distances("AdamW", weight_decay=0.1)
    assert found["exact"][0] < 1e-3 and found["exact"][1] < 1e-4
    assert found["lazy"][0] > 0.1


@pytest.mark.slow
def test_pooled_ranking_is_as_good_as_with_stock_layers():
    flags = ["--keras_rs"] if importlib.util.find_spec("keras_rs") else []
    report = run_python("-m", "examples.ranking", "--rows=9067", "--epochs=1", *flags).stdout
    mean, stock, *ours = map(float, re.findall(r"\| (\d\.\d{3}) ", report))
    assert len(ours) == 2 + len(flags) and max(ours) < stock + 0.01 < mean - 0.1


@pytest.mark.slow
def test_sampled_retrieval_has_the_recall_that_the_manual_states():
    report = run_python("-m", "examples.retrieval").stdout
    popular, full, sampled = map(float, re.findall(r"\| (\d\.\d{3}) ", report))
    assert sampled > max(0.8 * full, 1.5 * popular)
