import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture
def saved(tmp_path):
    """A function that returns all that a checkpoint holds of a solver."""

    def read(solver):
        path = tf.train.Checkpoint(solver=solver).write(str(tmp_path / "state"))
        reader = tf.train.load_checkpoint(path)
        found = {
            name: np.asarray(reader.get_tensor(name)).tolist()
            for name in reader.get_variable_to_shape_map()
        }
        for name in [name for name in found if name.endswith("_ids")]:  # A hash table has no order.
            entries = found.pop(name.replace("_ids", "_entries"))
            found[name] = sorted(zip(found[name], entries, strict=True))
        return found

    return read


@pytest.fixture
def restore(tmp_path):
    """A function that carries one solver's state into another through a checkpoint."""

    def carry(source, target):
        path = tf.train.Checkpoint(solver=source).write(str(tmp_path / "carried"))
        tf.train.Checkpoint(solver=target).read(path).assert_consumed()
        return target

    return carry
