"""The two kinds of hardware that a kernel can be on."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_optim.puma._analog import product as _analog
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._crossbar import product as _sliced
from tf_sparse_optim.puma._crossbar.chip import Chip
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format
from tf_sparse_optim.puma._crossbar.fields import check_part, part_from
from tf_sparse_optim.puma._crossbar.window import Window

Design = Crossbar | AnalogTile


def as_design(design: Any, name: str = "crossbar") -> Design:
    """None is the default `Crossbar`."""
    if design is not None:
        check_part(name, design, Crossbar, AnalogTile, optional=False)
    return design or Crossbar()


def from_config(config: Mapping[str, Any]) -> Design:
    return part_from(config, Crossbar, AnalogTile)


def check_overflow(design: Design, inputs: int) -> None:
    if isinstance(design, Crossbar):
        Format(design).check_overflow(inputs)


def multiply(
    x: tf.Tensor, kernel: tf.Tensor, window: Window, design: Design, chip: Chip, learned: Any
) -> tf.Tensor:
    product = _sliced.trainable if isinstance(design, Crossbar) else _analog.trainable
    return _sliced.multiply(x, kernel, window, design, chip, product, learned)
