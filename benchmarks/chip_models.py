"""Whole models on the default crossbar: what moves there, how exactly, and how fast.

DistilBERT is keras-hub's, so all run in the environment that has it. No weights are downloaded.
"""

import json
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import environments, timing
from tf_sparse_optim import native, puma

keras = tf.keras
layers = keras.layers

FINE = puma.Crossbar(adc_bits=None, weight_bits=24, input_bits=24)
CALIBRATION_BATCHES = 4
RANDOM = np.random.default_rng(0)


def _application(name: str, batch: int) -> tuple[Any, Any]:
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    x = RANDOM.random((batch, 224, 224, 3), np.float32)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)  # Without these statistics, the signal of random weights dies out.
    return model, x


def _distilbert() -> tuple[Any, Any]:
    import keras_hub

    ids = RANDOM.integers(30522, size=(4, 128), dtype=np.int32)
    model = keras_hub.models.DistilBertBackbone(30522, 6, 12, 768, 3072)
    return model, {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def _on_sequences(body: Callable[[Any], Any]) -> tuple[Any, Any]:
    inputs = keras.Input([64, 256])
    return keras.Model(inputs, body(inputs)), RANDOM.standard_normal((32, 64, 256), np.float32)


def _attention(x: Any) -> Any:
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
    return layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "relu")(x)))


def _lstm(x: Any) -> Any:
    return layers.Dense(10)(layers.LSTM(256)(layers.Conv1D(256, 3)(x)))


MODELS = {
    "ResNet50, 4 images": lambda: _application("ResNet50", 4),
    "MobileNetV2, 8 images": lambda: _application("MobileNetV2", 8),
    "EfficientNetB0, 8 images": lambda: _application("EfficientNetB0", 8),
    "DistilBERT, 4 x 128 tokens": _distilbert,
    "Attention block, 32 x 64 tokens": lambda: _on_sequences(_attention),
    "`Conv1D` and LSTM, 32 x 64 steps": lambda: _on_sequences(_lstm),
}


def _measure(model: Any, x: Any) -> list[Any]:
    chip, x = puma.convert(model), tf.nest.map_structure(tf.constant, x)
    report, expected = puma.summary(chip, x, print_fn=None), model(x)
    error = np.linalg.norm(puma.convert(model, FINE)(x) - expected) / np.linalg.norm(expected)
    traced = {"float": tf.function(model), "chip": tf.function(chip)}
    times = timing.medians({name: lambda f=f: f(x) for name, f in traced.items()}, seconds=1.5)
    start = time.perf_counter()
    puma.calibrate(chip, tf.data.Dataset.from_tensors(x).repeat(CALIBRATION_BATCHES), verbose=False)
    passes = 1e3 * (time.perf_counter() - start) / (CALIBRATION_BATCHES * times["float"])
    shares = (f"{1 - it:.1%}" for it in (report.digital_weight_share, report.digital_share))
    return [*shares, f"{error:.0e}", times["float"], times["chip"] / times["float"], passes]


def run() -> dict[str, str]:
    header = ["", "on chip: with a weight", "of all", "error at 24 bits", "float, ms"]
    header += ["chip, x float", "`calibrate`, x float"]
    return {"chip_models": timing.table(header, environments.ask("hub", __name__, None))}


if __name__ == "__main__":
    if not native.available():
        raise RuntimeError(f"The benchmark needs the native library, which is {native.status()}.")
    warnings.filterwarnings("ignore", "These layers stay digital")
    keras.utils.set_random_seed(0)
    print(json.dumps([[name, *_measure(*make())] for name, make in MODELS.items()]))
