"""Runs in the process from which all tasks are forked, and gives them a network of their own.

Where it cannot, no cluster is started.
"""

import sys

from examples import private_network

# pytest imports this file too, in search of doctests.
_IS_ISOLATED = "pytest" not in sys.modules and private_network.enter()


def is_isolated():
    return _IS_ISOLATED


import tensorflow as tf  # noqa: E402

_ = tf.keras.Model  # Loaded once, here, so that a task starts in a moment.
