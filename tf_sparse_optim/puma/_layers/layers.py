"""The stock Dense and Conv2D, with their product made on a crossbar."""

import contextvars
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import tensorflow as tf

from tf_sparse_optim._host.keras_api import current, keras, register, require_working_keras
from tf_sparse_optim.puma._crossbar import product as _product
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, as_crossbar, seeded
from tf_sparse_optim.puma._crossbar.window import Window, shape_of

# While set, it is called with (layer, images, kernel) in place of each layer's product.
stand_in: contextvars.ContextVar[Callable[[Any, tf.Tensor, tf.Tensor], tf.Tensor] | None]
stand_in = contextvars.ContextVar("stand_in", default=None)


def _refuse(feature: str) -> NoReturn:
    raise ValueError(f"A crossbar layer does not support {feature}: its kernel is what cells hold.")


class CrossbarLayer(keras.layers.Layer):
    """What both layers add to the stock ones."""

    _window = Window()

    def __init__(self, *, crossbar: Crossbar | Mapping[str, Any] | None, **kwargs: Any) -> None:
        require_working_keras(self)
        for name in ("lora_rank", "lora_alpha", "quantization_config"):
            if kwargs.pop(name, None) is not None:
                _refuse(f"`{name}`")
        if isinstance(crossbar, Mapping):
            crossbar = Crossbar.from_config(crossbar)
        super().__init__(**kwargs)
        if getattr(self, "quantization_mode", None):
            _refuse("a quantized `dtype`")
        self._crossbar = seeded(as_crossbar(crossbar))

    @property
    def crossbar(self) -> Crossbar:
        """The hardware, with the device's seed filled in. `convert` moves a model to another."""
        return self._crossbar

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        Format(self.crossbar).check_overflow(math.prod(self.kernel.shape[:-1]))

    def enable_lora(self, *args: Any, **kwargs: Any) -> None:
        _refuse("LoRA")

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.pop("quantization_config", None)
        return {**config, "crossbar": self.crossbar.get_config()}

    def _dense(self, inputs: Any) -> tf.Tensor:
        if isinstance(inputs, tf.SparseTensor | tf.RaggedTensor):
            raise TypeError(f"`{self.name}` takes dense tensors, got a {type(inputs).__name__}.")
        return tf.convert_to_tensor(inputs)

    @tf.autograph.experimental.do_not_convert
    def _affine(self, images: tf.Tensor) -> tf.Tensor:
        """The product and the bias. Mixed precision does not shorten the weights first."""
        dtype = tf.float64 if self.compute_dtype == "float64" else tf.float32
        images = tf.cast(images, dtype)
        kernel = tf.cast(tf.convert_to_tensor(current(self.kernel)), dtype)
        kernel = tf.reshape(kernel, [*self._window.size, *kernel.shape[-2:]])
        if (replacement := stand_in.get()) is not None:
            outputs = replacement(self, images, kernel)
        else:
            outputs = _product.trainable(images, kernel, self._window, self.crossbar)
        if self.use_bias:
            outputs = tf.nn.bias_add(
                outputs, tf.cast(tf.convert_to_tensor(current(self.bias)), dtype)
            )
        return tf.cast(outputs, self.compute_dtype)


@register
class Dense(CrossbarLayer, keras.layers.Dense):
    """`keras.layers.Dense` on a crossbar.

    `activation(integer_matmul(input codes, weight codes) * both steps + bias)`, where a step is
    `range / (2**(bits - 1) - 1)` and a code is `round_half_even(clip(x, -range, range) / step)`.

    The layer keeps its float kernel. Gradients are those of the float product of the quantized
    operands, and zero for what a fixed range clipped. An example is one entry of the first axis;
    if it holds NaN or infinity, all its outputs are NaN.

    Args:
        crossbar: The hardware; None is `Crossbar()`. The other arguments, and the weights, are
            those of `keras.layers.Dense`, without LoRA.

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
        crossbar: Crossbar | None = None,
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

    def call(self, inputs: Any) -> tf.Tensor:
        inputs = self._dense(inputs)
        leading = shape_of(inputs)[:-1]
        images = tf.reshape(inputs, [leading[0], math.prod(leading[1:]), 1, self.kernel.shape[0]])
        return self.activation(tf.reshape(self._affine(images), [*leading, self.units]))


@register
class Conv2D(CrossbarLayer, keras.layers.Conv2D):
    """`keras.layers.Conv2D` on a crossbar.

    Each group's kernel is unrolled in the order height, width, channel, and tiled like any matrix.
    Each patch is then one input vector, and the patches of an image share its range. All else is
    as in `tso.puma.Dense`.

    Args:
        crossbar: The hardware; None is `Crossbar()`. The other arguments, and the weights, are
            those of `keras.layers.Conv2D`, without LoRA.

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
        crossbar: Crossbar | None = None,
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
        self._window = Window(
            tuple(self.kernel_size), tuple(self.strides), tuple(self.dilation_rate), self.groups
        )

    def call(self, inputs: Any) -> tf.Tensor:
        images = self._dense(inputs)
        if images.shape.rank != 4:
            raise ValueError(f"`{self.name}` takes inputs of rank 4, got shape {images.shape}.")
        channels_first = self.data_format == "channels_first"
        if channels_first:
            images = tf.transpose(images, [0, 2, 3, 1])
        if self.padding == "same":
            images = self._window.pad_same(images)
        if any(isinstance(n, int) and n < 1 for n in self._window.positions(images)):
            raise ValueError(
                f"Inputs of shape {inputs.shape} are smaller than `{self.name}`'s kernel."
            )
        outputs = self._affine(images)
        return self.activation(tf.transpose(outputs, [0, 3, 1, 2]) if channels_first else outputs)
