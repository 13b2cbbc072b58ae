"""`python -m tf_sparse_optim` prints what a bug report needs."""

import importlib.metadata
import platform

import tensorflow as tf

import tf_sparse_optim as tso
from tf_sparse_optim._host.keras_api import KERAS_3, PACKAGE, why_keras_cannot_work
from tf_sparse_optim.native._library import report

_WHEELS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")


def _overlap() -> list[str]:
    """These wheels all unpack into one folder, and pip does not mind."""
    found = {
        name: each.version
        for name in _WHEELS
        for each in importlib.metadata.distributions(name=name)
    }
    if len(found) < 2:
        return []
    return [
        f"Overlap: {' and '.join(f'{name} {version}' for name, version in found.items())} have "
        f"overwritten each other's files. Run `pip uninstall {' '.join(found)}`, and install the "
        "one that you want. `pip install --no-deps` adds this package without `tensorflow`."
    ]


def main() -> None:
    base = why_keras_cannot_work() or ("Keras 3 optimizers" if KERAS_3 else "OptimizerV2")
    print(f"tf_sparse_optim {tso.__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"TensorFlow {tf.__version__}", *_overlap(), sep="\n")
    print(f"tf.keras is {PACKAGE.__name__} {PACKAGE.__version__} ({base})")
    print(*report(), sep="\n")


if __name__ == "__main__":
    main()
