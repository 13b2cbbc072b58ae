"""Bit-exact simulation of memristor crossbar accelerators, as Keras layers that train."""

import sys as _sys

from tf_sparse_optim.puma._crossbar.codes import quantize
from tf_sparse_optim.puma._crossbar.config import Crossbar, Device
from tf_sparse_optim.puma._crossbar.product import integer_matmul
from tf_sparse_optim.puma._layers.layers import Conv2D, Dense
from tf_sparse_optim.puma._tools.calibrate import calibrate
from tf_sparse_optim.puma._tools.convert import convert
from tf_sparse_optim.puma._tools.cost import Cost
from tf_sparse_optim.puma._tools.reports import summary, validate
from tf_sparse_optim.puma._training.sliced_training import SlicedTraining
from tf_sparse_optim.puma._training.sliced_weights import SlicedWeights
from tf_sparse_optim.puma._training.write import WriteModel

__all__ = [
    "Conv2D",
    "Cost",
    "Crossbar",
    "Dense",
    "Device",
    "SlicedTraining",
    "SlicedWeights",
    "WriteModel",
    "calibrate",
    "convert",
    "integer_matmul",
    "quantize",
    "summary",
    "validate",
]

# Where format 1's pickles look for these classes.
_sys.modules[f"{__name__}._config"] = _sys.modules[Crossbar.__module__]
_sys.modules[f"{__name__}._write"] = _sys.modules[WriteModel.__module__]
