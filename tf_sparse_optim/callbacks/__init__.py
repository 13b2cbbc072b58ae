"""Callbacks for `model.fit`."""

from tf_sparse_optim.callbacks._average_checkpoint import AverageModelCheckpoint
from tf_sparse_optim.callbacks._delta_checkpoint import DeltaCheckpoint
from tf_sparse_optim.callbacks._gradient_noise import GradientNoise
from tf_sparse_optim.callbacks._saturation_monitor import SaturationMonitor
from tf_sparse_optim.callbacks._write_noise import WriteNoise

__all__ = [
    "AverageModelCheckpoint",
    "DeltaCheckpoint",
    "GradientNoise",
    "SaturationMonitor",
    "WriteNoise",
]
