"""The crossbar layers' whole forward pass, beside the float32 layer on the same threads."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks import timing
from examples import fashion_mnist_data, puma_fashion_mnist
from tf_sparse_optim import native, puma

DESIGNS = {
    "`Crossbar()`": puma.Crossbar(),
    "`adc_bits=5`": puma.Crossbar(adc_bits=5),
    "`adc_bits=5, adc_step=3`": puma.Crossbar(adc_bits=5, adc_step=3),
    "`program_noise=0.02`": puma.Crossbar(device=puma.Device(program_noise=0.02, seed=0)),
    "`read_noise=0.02`": puma.Crossbar(device=puma.Device(read_noise=0.02, seed=0)),
    "`PCM()`": puma.Crossbar(device=puma.PCM(seed=0)),
    "`PCM()`, compensated": puma.Crossbar(device=puma.PCM(seed=0), compensation="global"),
    '`ReRAM("milo2021")`': puma.Crossbar(device=puma.ReRAM("milo2021", seed=0)),
}


def _traced(
    function: Callable[..., Any], x: tf.Tensor, use_native: bool = True
) -> Callable[[], Any]:
    switch = mock.patch.dict(os.environ, TF_SPARSE_OPTIM_NATIVE="0")
    with contextlib.nullcontext() if use_native else switch:
        concrete = tf.function(function).get_concrete_function(x)
    return lambda: concrete(x)


def _compare(
    product: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    make_layer: Callable[[puma.Crossbar], Any],
    x: tf.Tensor,
    slow_designs: int,
) -> str:
    """Every design on the native path, and the first few on the TensorFlow path."""
    layers = {name: make_layer(crossbar) for name, crossbar in DESIGNS.items()}
    for layer in layers.values():
        layer.build(x.shape)
    kernel = tf.Variable(layer.get_weights()[0])
    calls = {"float32 product": _traced(lambda x: product(x, kernel), x)}
    for name, layer in layers.items():
        calls[name] = _traced(layer, x)
    for name in list(layers)[:slow_designs]:
        calls[f"{name}, TensorFlow path"] = _traced(layers[name], x, use_native=False)
    times = timing.medians(calls)
    base = times["float32 product"]
    return timing.table(["", "ms", "x float32"], [[name, t, t / base] for name, t in times.items()])


def _evaluate_cnn() -> list[list[Any]]:
    """Runs in a process of its own, whose peak memory then says what evaluation needs."""
    images, _ = puma_fashion_mnist.scaled(fashion_mnist_data.load()[1])
    tf.keras.utils.set_random_seed(0)
    model = puma_fashion_mnist.make_model()
    chip = puma.convert(model, puma.Crossbar(adc_bits=5))
    rows = []
    for name, subject in (("float32", model), ("`adc_bits=5`", chip)):
        predict = functools.partial(subject.predict, batch_size=250, verbose=0)
        calls = {str(n): functools.partial(predict, images[:n]) for n in (1000, 10_000)}
        few, many = timing.medians(calls).values()
        rows.append([name, few, many, many / few, timing.resident_bytes("VmHWM") / 1e6])
    return rows


def _scaling() -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows = pool.submit(_evaluate_cnn).result()
    return timing.table(["", "1,000 images, ms", "10,000 images, ms", "ratio", "peak MB"], rows)


def run() -> dict[str, str]:
    if not native.available():
        raise RuntimeError(f"The benchmark needs the native library, which is {native.status()}.")
    tf.keras.utils.set_random_seed(0)
    normal = np.random.default_rng(0).standard_normal
    return {
        "crossbar": _compare(
            tf.matmul,
            lambda crossbar: puma.Dense(512, crossbar=crossbar),
            tf.constant(normal((128, 512), np.float32)),
            slow_designs=4,
        ),
        "crossbar_conv": _compare(
            lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"),
            lambda crossbar: puma.Conv2D(64, 3, padding="same", crossbar=crossbar),
            tf.constant(normal((8, 16, 16, 64), np.float32)),
            slow_designs=1,
        ),
        "crossbar_cnn": _scaling(),
    }
