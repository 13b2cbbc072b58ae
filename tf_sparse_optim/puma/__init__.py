"""Bit-sliced crossbars and analog tiles of memristors, as Keras layers that train."""

import sys as _sys

from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._analog.wires import Wires
from tf_sparse_optim.puma._crossbar.aware import ClipSigma, HardwareAware
from tf_sparse_optim.puma._crossbar.codes import quantize
from tf_sparse_optim.puma._crossbar.config import Crossbar, Device
from tf_sparse_optim.puma._crossbar.devices import PCM, MeasuredDevice, ReRAM
from tf_sparse_optim.puma._crossbar.product import integer_matmul
from tf_sparse_optim.puma._layers.layers import Conv2D, Dense
from tf_sparse_optim.puma._tools.aging import set_time
from tf_sparse_optim.puma._tools.calibrate import calibrate
from tf_sparse_optim.puma._tools.convert import convert
from tf_sparse_optim.puma._tools.cost import Cost
from tf_sparse_optim.puma._tools.reports import summary, validate
from tf_sparse_optim.puma._tools.sweep import sweep
from tf_sparse_optim.puma._training.pulse_devices import ConstantStep, SoftBounds, TikiTaka
from tf_sparse_optim.puma._training.pulsed_training import PulsedTraining
from tf_sparse_optim.puma._training.pulsed_weights import PulsedWeights
from tf_sparse_optim.puma._training.sliced_training import SlicedTraining
from tf_sparse_optim.puma._training.sliced_weights import SlicedWeights
from tf_sparse_optim.puma._training.write import WriteModel

__all__ = [
    "AnalogTile",
    "ClipSigma",
    "ConstantStep",
    "Conv2D",
    "Cost",
    "Crossbar",
    "Dense",
    "Device",
    "HardwareAware",
    "MeasuredDevice",
    "PCM",
    "PulsedTraining",
    "PulsedWeights",
    "ReRAM",
    "SlicedTraining",
    "SlicedWeights",
    "SoftBounds",
    "TikiTaka",
    "Wires",
    "WriteModel",
    "calibrate",
    "convert",
    "integer_matmul",
    "quantize",
    "set_time",
    "summary",
    "sweep",
    "validate",
]

# Where format 1's pickles look for these classes.
_sys.modules[f"{__name__}._config"] = _sys.modules[Crossbar.__module__]
_sys.modules[f"{__name__}._write"] = _sys.modules[WriteModel.__module__]
