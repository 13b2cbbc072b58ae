"""Data that is awkward for both solvers."""

import copy

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import tf_sparse_optim as tso

KMeans, SDCA = tso.solvers.MiniBatchKMeans, tso.solvers.SDCA
X, Y = np.random.default_rng(0).normal(size=(12, 3)), np.arange(12) % 2
SOLVERS = {
    "sdca": (lambda: SDCA(3), lambda model, x: model.fit(x, Y, verbose=False)),
    "sdca steps": (lambda: SDCA(3), lambda model, x: model.partial_fit(x, Y, np.arange(12))),
    "kmeans": (lambda: KMeans(2), lambda model, x: model.fit(x, verbose=False)),
    "kmeans steps": (lambda: KMeans(2), lambda model, x: model.partial_fit(x)),
}


@pytest.mark.medium(but=["kmeans steps"])
@pytest.mark.parametrize(("make", "fit"), SOLVERS.values(), ids=SOLVERS)
def test_data_frames(make, fit):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = copy.deepcopy(fit(make(), frame.astype({"a": "Float64"})))
    np.testing.assert_array_equal(model.predict(frame), model.predict(X))
    with pytest.raises(ValueError, match=r"column 1 on, those are \['b', 'c'\], got \['c', 'b'\]"):
        model.predict(frame[["a", "c", "b"]])
    holed = frame.astype("Float64")
    holed.iloc[3, 1] = pd.NA
    for x in (holed, holed.to_numpy().tolist()):
        with pytest.raises(ValueError, match="got <NA>. Fill in or drop missing values"):
            fit(model, x)


@pytest.mark.medium(but=["names0-sdca", "names1-sdca"])
@pytest.mark.parametrize(("make", "fit"), SOLVERS.values(), ids=SOLVERS)
@pytest.mark.parametrize("names", [["a", "b", "c"], [3, 1, 2], [("a", 1), ("a", 2), ("b", 1)]])
def test_a_restored_solver_knows_its_columns(make, fit, names, tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=names)
    path = tf.train.Checkpoint(model=(model := fit(make(), frame))).write(tmp_path / "saved")
    tf.train.Checkpoint(model=(restored := make())).read(path).assert_consumed()
    np.testing.assert_array_equal(restored.predict(frame), model.predict(frame))
    with pytest.raises(ValueError, match="columns of training, in their order. From column 1"):
        restored.predict(frame.iloc[:, [0, 2, 1]])


def test_a_sparse_vector_is_named():
    if (vector := scipy.sparse.coo_array(np.ones(3))).ndim != 1:
        pytest.skip("This SciPy has no sparse vectors.")
    with pytest.raises(ValueError, match=r"got a sparse array of \(3,\)"):
        SDCA(3).predict(vector)


@pytest.mark.parametrize("solver", [SDCA, KMeans])
def test_more_than_memory_is_refused(solver):
    with pytest.raises(ValueError, match="1,099,511,627,77. .* GB, and this machine has"):
        solver(2**40)


@pytest.mark.parametrize(
    ("centers", "options"),
    [
        ([[0], [1], [99999]], {}),
        ([[0], [1], [1e12]], {"dtype": "float64"}),
        ([[1e6, 0], [1e6, 0.25], [-1e6, 0], [-1e6, 0.25]], {}),
        ([[1, 0], [1, 1e-4], [0, 1]], {"distance": "cosine"}),
    ],
)
def test_near_centres_are_told_apart_beside_far_ones(centers, options):
    centers = np.array(centers, options.get("dtype", "float32"))
    model, expected = KMeans(len(centers), init=centers, **options), list(range(len(centers)))
    for predict in (model.predict, tf.function(model.predict, autograph=False)):
        assert predict(tf.constant(centers)).numpy().tolist() == expected
    assert model.partial_fit(centers).counts_.tolist() == [1] * len(centers)
