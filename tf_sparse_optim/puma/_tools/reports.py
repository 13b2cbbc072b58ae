"""What a converted model loses, and what it costs."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim.puma._crossbar import product as _product
from tf_sparse_optim.puma._crossbar import steps as _steps
from tf_sparse_optim.puma._crossbar.config import Format, ceil_div
from tf_sparse_optim.puma._tools import probe as _probe

Report = dict[str, dict[str, float]]

_ERROR_COLUMNS = {"error": ("Error", ".3%"), "clipped": ("Clipped", ".3%")}
_COST_COLUMNS = {
    "arrays": ("Arrays", ","),
    "use": ("Use", ".1%"),
    "products": ("Products", ","),
    "conversions": ("Conversions", ","),
    "energy_nj": ("Energy (nJ)", ",.1f"),
    "latency_ns": ("Latency (ns)", ",.0f"),
}


def _table(rows: list[tuple[str, dict[str, float]]], columns: Mapping[str, tuple[str, str]]) -> str:
    lines = [["Layer", *(title for title, _ in columns.values())]]
    for name, row in rows:
        lines.append([name, *(format(row[key], spec) for key, (_, spec) in columns.items())])
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
    )


def _clipped_share(sample: _probe.Sample) -> float:
    form = Format(sample.crossbar)
    if form.lossless(min(sample.crossbar.rows, sample.matrices.shape[1])):
        return 0.0
    parts = _steps.unclipped_levels(sample.vectors, sample.matrices, form)
    return float(np.mean([np.mean(part.numpy() > form.adc_top) for part in parts]))


def validate(
    model: Any,
    x: Any,
    *,
    batch_size: int = 256,
    print_fn: Callable[[str], object] | None = print,
) -> Report:
    """Measures how far each crossbar layer is from float.

    `error` is the root mean square of the difference from the float product, over that of the
    float product. Both get the inputs that the layer gets in this model, so it is the layer's own
    error. `clipped` is the share of ADC conversions that were above the top level, counted on a
    random sample of 32 to 1,024 input vectors, fewer for larger layers.

    Args:
        model: A model with crossbar layers.
        x: Examples, as the model's inputs or as a batched `tf.data.Dataset`.
        batch_size: Examples run at once, unless `x` is a dataset.
        print_fn: Gets the table. None prints nothing.

    Returns:
        `{layer name: {"error": ..., "clipped": ...}}`, both as fractions.

    Example:

    >>> model = keras.Sequential([keras.Input([8]), tso.puma.Dense(4, name="hidden")])
    >>> report = tso.puma.validate(model, np.ones((2, 8)), print_fn=None)
    >>> report["hidden"]["error"] < 1e-3, report["hidden"]["clipped"]
    (True, 0.0)
    """
    layers = _probe.crossbar_layers(model)
    samples: dict[Any, _probe.Sample] = {}
    squares: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

    def visit(layer: Any, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        outputs = _product.forward(images, kernel, layer._window, layer.crossbar)
        exact = layer._window.float_product(images, kernel)
        squares[layer] += [np.square(t, dtype=np.float64).sum() for t in (outputs - exact, exact)]
        samples.setdefault(layer, _probe.Sample(layer, layer.crossbar)).add(images, kernel)
        return outputs

    _probe.run(model, _probe.batches(x, batch_size), visit)
    report = {}
    for name, layer in layers.items():
        if layer in samples:
            wrong, right = squares[layer]
            error = math.sqrt(wrong / right) if right else math.inf if wrong else 0.0
            report[name] = {"error": error, "clipped": _clipped_share(samples[layer])}
    if print_fn:
        print_fn(_table(list(report.items()), _ERROR_COLUMNS))
    return report


def _blank_example(model: Any) -> Any:
    inputs = getattr(model, "inputs", None)
    if not inputs or any(size is None for part in inputs for size in part.shape[1:]):
        raise ValueError("The cost depends on the input's shape, which is not fixed. Pass `x`.")
    # A Sequential that was never called has `inputs`, but in Keras 3 no `input`.
    structure = getattr(model, "input", inputs[0])
    return tf.nest.map_structure(lambda part: tf.zeros([1, *part.shape[1:]], part.dtype), structure)


def _cost(layer: Any, vectors: int, energy_nj: float, latency_ns: float) -> dict[str, float]:
    crossbar, groups = layer.crossbar, layer._window.groups
    form = Format(crossbar)
    rows, columns = math.prod(layer.kernel.shape[:-1]), layer.kernel.shape[-1]
    row_tiles = ceil_div(rows, crossbar.rows)
    tiles = groups * row_tiles * ceil_div(columns // groups, crossbar.cols)
    return {
        "arrays": tiles * form.planes,
        "use": rows * columns / (tiles * crossbar.rows * crossbar.cols),
        "products": vectors * tiles,
        "conversions": vectors * row_tiles * columns * form.planes * form.cycles,
        "energy_nj": vectors * tiles * energy_nj,
        "latency_ns": vectors * latency_ns,
    }


def summary(
    model: Any,
    x: Any = None,
    *,
    energy_nj: float = 43.97,
    latency_ns: float = 2304.0,
    print_fn: Callable[[str], object] | None = print,
) -> Report:
    """Counts what one example costs on the crossbars.

    A product is one input vector through one tile of `rows` x `cols` weights, with all its slices
    and cycles. A layer's tiles work side by side; its vectors, and the layers, take turns. Energy
    and latency are estimates, and leave out the digital layers and all movement of data.

    Args:
        model: A model with crossbar layers.
        x: Inputs, of which only the shape matters. Needed if the model does not fix it.
        energy_nj: Of one product. The default is the figure quoted for PUMA's 128 x 128 tile of 16
            bits, and is not scaled to other designs.
        latency_ns: Of one product; likewise.
        print_fn: Gets the table. None prints nothing.

    Returns:
        For each layer's name: `arrays`, `use` (the share of their cells that hold weights),
        `products`, `conversions`, `energy_nj` and `latency_ns`.

    Example:

    >>> model = keras.Sequential([keras.Input([256]), tso.puma.Dense(64, name="hidden")])
    >>> _ = tso.puma.summary(model)
    Layer   Arrays    Use  Products  Conversions  Energy (nJ)  Latency (ns)
    hidden      32  50.0%         2       32,768         87.9         2,304
    Total       32  50.0%         2       32,768         87.9         2,304
    For one example. Energy and latency are estimates: 43.97 nJ and 2,304 ns a product.
    """
    energy_nj = arguments.number("energy_nj", energy_nj, at_least=0)
    latency_ns = arguments.number("latency_ns", latency_ns, at_least=0)
    layers = _probe.crossbar_layers(model)
    example = _blank_example(model) if x is None else next(_probe.batches(x, 1))
    vectors: collections.Counter[Any] = collections.Counter()

    def visit(layer: Any, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        shape = layer._window.output_shape(images, kernel)
        vectors[layer] += math.prod(shape[:-1])
        return tf.ones(shape, images.dtype)

    inputs = getattr(model, "inputs", None)
    size = (inputs and inputs[0].shape[0]) or 1  # A model may fix the size of its batches.
    batch = tf.nest.map_structure(lambda part: tf.concat([part[:1]] * size, 0), example)
    _probe.run(model, [batch], visit, finite=False)
    layers = {name: layer for name, layer in layers.items() if layer.built}
    report = {
        name: _cost(layer, ceil_div(vectors[layer], size), energy_nj, latency_ns)
        for name, layer in layers.items()
    }
    if print_fn:
        total = {key: sum(row[key] for row in report.values()) for key in _COST_COLUMNS}
        cells = [
            report[n]["arrays"] * it.crossbar.rows * it.crossbar.cols for n, it in layers.items()
        ]
        total["use"] = float(np.average([row["use"] for row in report.values()], weights=cells))
        print_fn(
            f"{_table([*report.items(), ('Total', total)], _COST_COLUMNS)}\nFor one example. "
            f"Energy and latency are estimates: {energy_nj:,g} nJ and {latency_ns:,g} ns a product."
        )
    return report
