"""What a converted model loses, and what it costs."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host import arguments
from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.puma._analog.config import AnalogTile
from tf_sparse_optim.puma._crossbar.config import Crossbar, Format, ceil_div
from tf_sparse_optim.puma._layers.base import Operands, Site
from tf_sparse_optim.puma._layers.dense import TiedHeadKind
from tf_sparse_optim.puma._tools import probe as _probe
from tf_sparse_optim.puma._tools.cost import Cost
from tf_sparse_optim.puma._tools.sample import Sample
from tf_sparse_optim.puma._tools.shares import Report, Tally, table

_ERROR_COLUMNS = {
    "error": ("Error", ".3%"),
    "clipped": ("Clipped", ".3%"),
    "clipped_inputs": ("Clipped inputs", ".3%"),
}
_COST_COLUMNS = {
    "arrays": ("Arrays", ","),
    "use": ("Use", ".1%"),
    "products": ("Products", ","),
    "conversions": ("Conversions", ","),
    "energy_nj": ("Energy (nJ)", ",.1f"),
    "latency_ns": ("Latency (ns)", ",.0f"),
}
_AREA_COLUMN = {"area_mm2": ("Area (mm2)", ",.4f")}
_ENERGY_NJ, _LATENCY_NS = 43.97, 2304.0
_UNPRICED = "For an analog tile, pass the `energy_nj` and `latency_ns` of one product."
_PRICED_FIELDS = ("rows", "cols", "weight_bits", "input_bits", "cell_bits", "dac_bits", "adc_bits")


def _clipped_share(sample: Sample, site: Site) -> float:
    crossbar = site.in_use.crossbar
    if not len(sample.x):
        return 0.0
    if isinstance(crossbar, AnalogTile):
        bound = crossbar.output_bound
        return float(np.mean(sample.sums(crossbar) > bound)) if bound else 0.0
    if not sample.may_clip(crossbar):
        return 0.0
    top = Format(crossbar).adc_top
    return float(np.mean([np.mean(part > top) for part in sample.levels(crossbar)]))


def validate(
    model: Any,
    x: Any,
    *,
    batch_size: int = 256,
    print_fn: Callable[[str], object] | None = print,
) -> Report:
    """Measures how far each product on the chip is from float, and what is left digital.

    `error` is the root mean square of the difference from the float product, over that of the
    float product. Both get the inputs that the layer gets in this model, so it is the layer's own
    error. `clipped` is the share of ADC conversions that were above the top level, counted on a
    random sample of 32 to 1,024 input vectors, fewer for larger layers. `clipped_inputs` is the
    share of the nonzero inputs that were beyond `input_range`.

    Args:
        model: A model with crossbar layers.
        x: Examples, as the model's inputs or as a batched `tf.data.Dataset`.
        batch_size: Examples run at once, unless `x` is a dataset.
        print_fn: Gets the tables. None prints nothing.

    Returns:
        `{name: {"error": ..., "clipped": ..., "clipped_inputs": ...}}`, all as fractions, with the
        attributes of `summary`'s result for a mean example.

    Example:

    >>> model = keras.Sequential([keras.Input([8]), tso.puma.Dense(4, name="hidden")])
    >>> report = tso.puma.validate(model, np.ones((2, 8)), print_fn=None)
    >>> report["hidden"]["error"] < 1e-3, report["hidden"]["clipped"], report.digital_share
    (True, 0.0, 0.0)
    """
    sites, tally, sizes = _probe.sites_in(model), Tally(model), []
    samples: dict[Site, Sample] = {}
    sums: dict[Site, np.ndarray] = collections.defaultdict(lambda: np.zeros(4))

    def visit(site: Site, operands: Operands) -> tf.Tensor:
        outputs, exact = site.multiply(operands), operands.in_float()
        squares = [np.square(it, dtype=np.float64).sum() for it in (outputs - exact, exact)]
        magnitudes, limit = np.abs(operands.x), site.in_use.crossbar.input_range or np.inf
        sums[site] += [*squares, *map(np.count_nonzero, (magnitudes > limit, magnitudes))]
        if site not in samples:
            samples[site] = Sample(operands, site.crossbar)
        samples[site].add(operands)
        return outputs

    def measured(batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            sizes.append(tf.nest.flatten(batch)[0].shape[0])
            yield batch

    batches = measured(_probe.batches(x, batch_size))
    with tally.listening():
        _probe.run(model, batches, tally.counting(visit))
    rows = {}
    for site, name in sites.items():
        if site in samples:
            wrong, right, beyond, nonzero = sums[site].tolist()
            rows[name] = {
                "error": math.sqrt(wrong / right) if right else math.inf if wrong else 0.0,
                "clipped": _clipped_share(samples[site], site),
                "clipped_inputs": beyond / max(nonzero, 1),
            }
    report = tally.report(rows, max(sum(sizes), 1))
    if print_fn:
        print_fn(f"{table(rows.items(), _ERROR_COLUMNS)}\n{report._digital_part()}")
    return report


def _blank_example(model: Any) -> Any:
    inputs = getattr(model, "inputs", None)
    if not inputs or any(size is None for part in inputs for size in part.shape[1:]):
        raise ValueError("The cost depends on the input's shape, which is not fixed. Pass `x`.")
    structure = (
        inputs[0] if isinstance(model, keras.Sequential) and len(inputs) == 1 else model.input
    )
    return tf.nest.map_structure(lambda part: tf.zeros([1, *part.shape[1:]], part.dtype), structure)


def _batch_size(model: Any) -> int:
    """A model may fix it, as a stateful one does."""
    shapes = [
        it.shape for it in [*(getattr(model, "inputs", None) or ()), *_probe.states_of(model)]
    ]
    return next((shape[0] for shape in shapes if shape[0]), 1)


def _analog_row(
    site: Site, tile: AnalogTile, vectors: int, fixed: tuple[float, float]
) -> dict[str, float]:
    """PUMA's figures do not describe it, so it has only those that the user gives."""
    groups, rows, columns = site.matrices
    read, row_tiles = columns + (tile.mapping == "unit_column"), ceil_div(rows, tile.rows)
    tiles = groups * row_tiles * ceil_div(read, tile.cols)
    return {
        "arrays": tiles * (2 if tile.mapping == "differential" else 1),
        "use": groups * rows * columns / (tiles * tile.rows * tile.cols),
        "products": vectors * tiles,
        "conversions": vectors * row_tiles * groups * read,
        **({} if fixed[0] == _ENERGY_NJ else {"energy_nj": vectors * tiles * fixed[0]}),
        **({} if fixed[1] == _LATENCY_NS else {"latency_ns": vectors * fixed[1]}),
    }


def _row(
    site: Site, vectors: int, cost: Cost | None, fixed: tuple[float, float]
) -> dict[str, float]:
    crossbar, (groups, rows, columns) = site.crossbar, site.matrices
    if isinstance(crossbar, AnalogTile):
        return _analog_row(site, crossbar, vectors, fixed)
    form, row_tiles = Format(crossbar), ceil_div(rows, crossbar.rows)
    tiles = groups * row_tiles * ceil_div(columns, crossbar.cols)
    arrays = cost._arrays(crossbar) if cost else form.planes
    energy_nj, latency_ns = (cost.energy_nj(crossbar), cost.latency_ns(crossbar)) if cost else fixed
    return {
        "arrays": tiles * arrays,
        "use": groups * rows * columns / (tiles * crossbar.rows * crossbar.cols),
        "products": vectors * tiles,
        "conversions": vectors * row_tiles * groups * columns * arrays * form.cycles,
        "energy_nj": vectors * tiles * energy_nj,
        "latency_ns": vectors * latency_ns,
        **({"area_mm2": tiles * cost.area_mm2(crossbar)} if cost else {}),
    }


def _caveat(sites: Iterable[Site], fixed: tuple[float, float]) -> str:
    """Empty unless one of PUMA's figures stands for another design."""
    differences = {
        f"{name}={value}": None
        for site in sites
        if isinstance(site.crossbar, Crossbar)
        for name in _PRICED_FIELDS
        if (value := getattr(site.crossbar, name)) != getattr(Crossbar, name)
    }
    if not differences or (fixed[0] != _ENERGY_NJ and fixed[1] != _LATENCY_NS):
        return ""
    return (
        f"The default energy and latency describe PUMA's design, not this one "
        f"({', '.join(differences)}). Pass `cost=tso.puma.Cost()` for figures that follow it."
    )


def summary(
    model: Any,
    x: Any = None,
    *,
    energy_nj: float = _ENERGY_NJ,
    latency_ns: float = _LATENCY_NS,
    cost: Cost | None = None,
    print_fn: Callable[[str], object] | None = print,
) -> Report:
    """Counts what one example costs on the crossbars, and what is left digital.

    A product is one input vector through one tile of `rows` x `cols` weights, with all its slices
    and cycles. A kernel's tiles work side by side; its vectors, and the kernels, take turns. Energy
    and latency are estimates, and leave out the digital layers and all movement of data. An
    `AnalogTile` has them only from your own `energy_nj` and `latency_ns`.

    Args:
        model: A model with crossbar layers.
        x: Inputs, of which only the shape matters. Needed if the model does not fix it.
        energy_nj: Of one product. The default is the figure quoted for PUMA's 128 x 128 tile of 16
            bits. It is not scaled to other designs, and the report then says so.
        latency_ns: Of one product; likewise.
        cost: A `Cost`, in place of those two, for figures that follow each kernel's design.
        print_fn: Gets the tables. None prints nothing.

    Returns:
        A dict with, for each kernel's name: `arrays`, `use` (the share of their cells that hold
        weights), `products`, `conversions`, `energy_nj`, `latency_ns` and, with `cost`, `area_mm2`.
        Its attribute `multiply_adds` has, for each name, `chip`, `digital_weights` and
        `digital_activations`. `digital_share` is the share of them all that is left digital, and
        `digital_weight_share` that of those with a weight. `uncounted` names the layers that run
        compiled functions, whose products cannot be seen.

    Example:

    >>> model = keras.Sequential([keras.Input([256]), tso.puma.Dense(64, name="hidden")])
    >>> _ = tso.puma.summary(model)
    Layer   Arrays    Use  Products  Conversions  Energy (nJ)  Latency (ns)
    hidden      32  50.0%         2       32,768         87.9         2,304
    Total       32  50.0%         2       32,768         87.9         2,304
    For one example. Energy and latency are estimates: 43.97 nJ and 2,304 ns a product.
    Left digital: 0.00% of all multiply-adds, and 0.00% of those with a weight.
    """
    fixed = (
        arguments.number("energy_nj", energy_nj, at_least=0),
        arguments.number("latency_ns", latency_ns, at_least=0),
    )
    if not isinstance(cost, Cost | None):
        raise TypeError(f"`cost` must be a tso.puma.Cost or None, got {cost!r}.")
    if cost and fixed != (_ENERGY_NJ, _LATENCY_NS):
        raise ValueError("Pass either `cost`, or `energy_nj` and `latency_ns`.")
    sites, tally, size = _probe.sites_in(model), Tally(model), _batch_size(model)
    example = _blank_example(model) if x is None else next(_probe.batches(x, 1))
    vectors: collections.Counter[Site] = collections.Counter()

    def visit(site: Site, operands: Operands) -> tf.Tensor:
        vectors[site] += math.prod(operands.output_shape[:-1])
        return tf.ones(operands.output_shape, operands.x.dtype)

    batch = tf.nest.map_structure(lambda part: tf.concat([part[:1]] * size, 0), example)
    with tally.listening():
        _probe.run(model, [batch], tally.counting(visit), finite=False)
    sites = {
        site: name
        for site, name in sites.items()  # A table that is only looked up needs no arrays.
        if vectors[site] or (site.layer.built and not isinstance(site.layer, TiedHeadKind))
    }
    rows = {name: _row(it, ceil_div(vectors[it], size), cost, fixed) for it, name in sites.items()}
    report, caveat = tally.report(rows, size), "" if cost else _caveat(sites, fixed)
    if print_fn:
        columns = {**_COST_COLUMNS, **(_AREA_COLUMN if cost else {})}
        complete = [key for key in columns if all(key in row for row in rows.values())]
        total = {key: sum(row[key] for row in rows.values()) for key in complete}
        cells = {
            n: rows[n]["arrays"] * it.crossbar.rows * it.crossbar.cols for it, n in sites.items()
        }
        total["use"] = sum(rows[n]["use"] * cells[n] for n in rows) / max(sum(cells.values()), 1)
        basis = (
            "from each design's parts" if cost else "{:,g} nJ and {:,g} ns a product".format(*fixed)
        )
        is_sliced = any(isinstance(it.crossbar, Crossbar) for it in sites)
        is_priced = is_sliced or complete == list(columns)
        lines = [
            table([*rows.items(), ("Total", total)], columns),
            f"For one example. Energy and latency are estimates: {basis}." if is_priced else "",
            "" if complete == list(columns) else _UNPRICED,
            caveat,
            report._digital_part(),
        ]
        print_fn("\n".join(filter(None, lines)))
    elif caveat:
        warnings.warn(caveat, stacklevel=2)
    return report
