"""The optimizers' workloads, in NumPy alone, so that every peer gets the same ids."""

import dataclasses
import gc
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import environments, timing


def _draw(draw: str, rows: int, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if draw == "zipf":
        shares = np.arange(1, rows + 1) ** -1.05
        return rng.choice(rng.permutation(rows), shape, p=shares / shares.sum())
    ids = rng.integers(0, rows, shape)
    return np.where(rng.random(shape) < 0.5, 7, ids) if draw == "hot" else ids


@dataclasses.dataclass(frozen=True)
class Workload:
    """`variables` float32 variables of `rows` x `width`. The default is the table workload."""

    rows: int = 2_000_000
    width: int = 64
    ids: int = 16_384  # For each variable in each step. 0 makes the gradients dense.
    draw: str = "uniform"  # Or "zipf", or "hot", which puts half of all ids on one row.
    variables: int = 1

    def batches(self) -> np.ndarray:
        """[steps, variables, ids], with too many rows for any cache to hold."""
        shape = (max(2**22 // (self.ids * self.variables), 4), self.variables, self.ids)
        return _draw(self.draw, self.rows, shape)

    def gradient(self) -> np.ndarray:
        shape = (self.ids or self.rows, self.width)
        return np.random.default_rng(1).standard_normal(shape, np.float32)


@dataclasses.dataclass(frozen=True)
class Pooled:
    """A table of `rows` x `width` for each bag size. The default is the bags workload."""

    rows: int = 2_000_000
    width: int = 64
    sizes: Sequence[int] = (32,)
    batch: int = 2048
    draw: str = "uniform"

    def batches(self) -> list[list[np.ndarray]]:
        """For each step and table, [batch, bag size] ids."""
        steps = max(2**22 // (self.batch * sum(self.sizes)), 4)
        shapes = enumerate((steps, self.batch, size) for size in self.sizes)
        return [*map(list, zip(*(_draw(self.draw, self.rows, shape, i) for i, shape in shapes)))]

    def gradient(self) -> np.ndarray:
        """For the pooled rows, side by side."""
        shape = (self.batch, self.width * len(self.sizes))
        return np.random.default_rng(1).standard_normal(shape, np.float32)


Job = tuple[Workload | Pooled, Sequence[str]]


def measure(environment: str, jobs: Sequence[Job]) -> list[dict[str, float]]:
    """Median milliseconds a step, from a new process. The contenders of a job take turns."""
    module = "torch_steps" if environment == "torch" else "tensorflow_steps"
    question = [(dataclasses.asdict(workload), names) for workload, names in jobs]
    results = environments.ask(environment, f"benchmarks.{module}", question)
    for (workload, _), times in zip(jobs, results):
        print(environment, workload, {name: round(ms, 3) for name, ms in times.items()}, flush=True)
    return results


def answer(make_step: Callable[[str, Any], Callable[[], object]]) -> None:
    """The other end of `measure`."""
    results = []
    for fields, names in json.loads(sys.argv[1]):
        workload = (Pooled if "sizes" in fields else Workload)(**fields)
        results.append(timing.medians({name: make_step(name, workload) for name in names}))
        gc.collect()
    print(json.dumps(results))
