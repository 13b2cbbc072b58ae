"""Timing, and the Markdown tables in which results are reported."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def run(benchmark: str) -> dict[str, str]:
    """A benchmark's tables, by the names of their blocks in the docs."""
    return importlib.import_module(f"benchmarks.{benchmark}").run()


class Turns(tuple[float, ...]):
    """One contender's time in each round. Dividing by another's gives each round's ratio."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __truediv__(self, other: "Turns") -> "Turns":
        return Turns(mine / theirs for mine, theirs in zip(self, other, strict=True))

    def __sub__(self, other: "Turns") -> "Turns":
        return Turns(mine - theirs for mine, theirs in zip(self, other, strict=True))

    def __str__(self) -> str:
        low, median, high = map(cell, statistics.quantiles(self, method="inclusive"))
        return f"{median} ({low} to {high})"


def median_ms(call: Callable[[], object], seconds: float) -> float:
    """Of the calls that fit into `seconds`, at least one. One with `steps` counts as so many."""
    times, stop = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < stop or not times:
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times) / getattr(call, "steps", 1)


def medians(
    calls: Mapping[str, Callable[[], object]], seconds: float = 1.0, rounds: int = 3
) -> dict[str, float]:
    """The median milliseconds of each call, given about `seconds` each after a warm-up.

    The calls take turns, so that a slow spell of the machine spoils no ratio.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            stop = time.perf_counter() + seconds / rounds
            while (start := time.perf_counter()) < stop:
                call()
                samples[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(times) for name, times in samples.items()}


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    return str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, with floats to three significant digits."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def resident_bytes(kind: str) -> int:
    """Of this process: "VmRSS" is now, and "VmHWM" the peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(kind))


def reset_peak() -> int:
    """Makes the peak of this process what it holds now, and returns those bytes."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return resident_bytes("VmRSS")
