"""The stock Dense and Conv2D, with their product made on a crossbar."""

from collections.abc import Mapping
from typing import Any

from tf_sparse_optim._host.keras_api import keras, register, require_working_keras
from tf_sparse_optim.puma._crossbar.config import seeded
from tf_sparse_optim.puma._layers import designs
from tf_sparse_optim.puma._layers.base import CrossbarLayer, Placement, Site, refuse
from tf_sparse_optim.puma._layers.convolutions import ConvKind
from tf_sparse_optim.puma._layers.dense import DenseKind
from tf_sparse_optim.puma._layers.designs import Design


class _Configured(CrossbarLayer):
    """Takes its hardware as an argument, and saves it in its own config."""

    def __init__(self, *, crossbar: Design | Mapping[str, Any] | None, **kwargs: Any) -> None:
        require_working_keras(self)
        for name in ("lora_rank", "lora_alpha", "quantization_config"):
            if kwargs.pop(name, None) is not None:
                refuse(f"`{name}`")
        # Format 1 does not say who chose the range, and `calibrate` always does.
        has_saved_range = isinstance(crossbar, Mapping) and bool(crossbar.get("input_range"))
        calibrated = kwargs.pop("calibrated", has_saved_range) and has_saved_range
        if isinstance(crossbar, Mapping):
            crossbar = designs.from_config(crossbar)
        super().__init__(**kwargs)
        if getattr(self, "quantization_mode", None):
            refuse("a quantized `dtype`")
        Site(self, "kernel").place(Placement(seeded(designs.as_design(crossbar)), calibrated))

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        designs.check_overflow(self.crossbar, self._matrices("kernel").rows)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.pop("quantization_config", None)
        calibrated = Site(self, "kernel").placement.calibrated
        return {**config, "crossbar": self.crossbar.get_config(), "calibrated": calibrated}


@register
class Dense(_Configured, DenseKind, keras.layers.Dense):
    """`keras.layers.Dense` on a crossbar.

    `activation(integer_matmul(input codes, weight codes) * both steps + bias)`, where a step is
    `range / (2**(bits - 1) - 1)` and a code is `round_half_even(clip(x, -range, range) / step)`.

    The layer keeps its float kernel. Gradients are those of the float product of the quantized
    operands, and zero for what a fixed range clipped. An example is one entry of the first axis;
    if it holds NaN or infinity, all its outputs are NaN.

    Args:
        crossbar: A `Crossbar` or an `AnalogTile`; None is `Crossbar()`. The other arguments, and
            the weights, are those of `keras.layers.Dense`, without LoRA.

    Example:

    >>> layer = tso.puma.Dense(3, crossbar=tso.puma.Crossbar(adc_bits=6))
    >>> layer(tf.ones([2, 5, 8])).shape
    TensorShape([2, 5, 3])
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        *,
        crossbar: Design | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            units=units,
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            activity_regularizer=activity_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            crossbar=crossbar,
            **kwargs,
        )


@register
class Conv2D(_Configured, ConvKind, keras.layers.Conv2D):
    """`keras.layers.Conv2D` on a crossbar.

    Each group's kernel is unrolled in the crossbar's `row_order`, and tiled like any matrix. Each
    patch is then one input vector. All else is as in `tso.puma.Dense`.

    Args:
        crossbar: A `Crossbar` or an `AnalogTile`; None is `Crossbar()`. The other arguments, and
            the weights, are those of `keras.layers.Conv2D`, without LoRA.

    Example:

    >>> layer = tso.puma.Conv2D(4, 3, padding="same", crossbar=tso.puma.Crossbar(adc_bits=4))
    >>> layer(tf.ones([2, 8, 8, 3])).shape
    TensorShape([2, 8, 8, 4])
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, int],
        strides: int | tuple[int, int] = (1, 1),
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: int | tuple[int, int] = (1, 1),
        groups: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        *,
        crossbar: Design | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            filters=filters,
            kernel_size=kernel_size,
            strides=strides,
            padding=padding,
            data_format=data_format,
            dilation_rate=dilation_rate,
            groups=groups,
            activation=activation,
            use_bias=use_bias,
            kernel_initializer=kernel_initializer,
            bias_initializer=bias_initializer,
            kernel_regularizer=kernel_regularizer,
            bias_regularizer=bias_regularizer,
            activity_regularizer=activity_regularizer,
            kernel_constraint=kernel_constraint,
            bias_constraint=bias_constraint,
            crossbar=crossbar,
            **kwargs,
        )
