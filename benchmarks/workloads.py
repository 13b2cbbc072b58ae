"""The optimizers' workloads, in NumPy alone, so that every peer gets the same ids."""

import contextlib
import dataclasses
import gc
import json
import subprocess
import sys
import time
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

    def dense_and_labels(self) -> tuple[np.ndarray, np.ndarray]:
        """A DLRM's other inputs."""
        rng = np.random.default_rng(2)
        return rng.random((self.batch, 13), np.float32), np.float32(
            rng.random((self.batch, 1)) < 0.3
        )

    def gradient(self) -> np.ndarray:
        """For the pooled rows, side by side."""
        shape = (self.batch, self.width * len(self.sizes))
        return np.random.default_rng(1).standard_normal(shape, np.float32)


TOWER = (512, 256)  # A DLRM's hidden layers.
_KEPT_BYTES = 5e9  # A process that holds more is started anew, as oneDNN's allocator never frees.


class Peers(contextlib.ExitStack):
    """A process for each environment, kept alive so that all contenders can take turns.

    A contender is named "environment.name", such as "torch.fbgemm_rowwise".
    """

    def __init__(self) -> None:
        super().__init__()
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def _ask(self, environment: str, *question: Any) -> Any:
        if environment not in self._processes:
            module = "torch_steps" if environment == "torch" else "tensorflow_steps"
            command = [environments.python(environment), "-m", f"benchmarks.{module}"]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            settings = {"cwd": environments.ROOT, "env": environments.settings(environment)}
            process = subprocess.Popen(command, text=True, **pipes, **settings)
            self._processes[environment] = self.enter_context(process)
        process = self._processes[environment]
        print(json.dumps(question), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"The {environment} environment failed on {question}.")
        return json.loads(answer)

    def turns(
        self, workload: Workload | Pooled, contenders: Sequence[str], seconds: float = 0.25
    ) -> dict[str, timing.Turns]:
        """Milliseconds a step in each of seven rounds, in which each gets about `seconds`."""
        named = {contender: contender.rpartition(".")[::2] for contender in contenders}
        for environment, name in named.values():
            self._ask(environment, "make", name, dataclasses.asdict(workload))
        rounds = [
            [self._ask(environment, "time", name, seconds) for environment, name in named.values()]
            for _ in range(7)
        ]
        for environment in list(self._processes):
            if self._ask(environment, "forget") > _KEPT_BYTES:
                self._processes.pop(environment).communicate()
        found = dict(zip(named, map(timing.Turns, zip(*rounds))))
        print(workload, {name: round(turns.median, 3) for name, turns in found.items()}, flush=True)
        return found


def serve(make_step: Callable[[str, Any], Callable[[], object]]) -> None:
    """The other end of `Peers`."""
    steps: dict[str, Callable[[], object]] = {}
    answers, sys.stdout = sys.stdout, sys.stderr
    for kind, *arguments in map(json.loads, sys.stdin):
        answer = None
        if kind == "make":
            name, fields = arguments
            steps[name] = make_step(name, (Pooled if "sizes" in fields else Workload)(**fields))
            steps[name](), steps[name]()
        elif kind == "time":
            answer = timing.median_ms(steps[arguments[0]], arguments[1])
            time.sleep(0.03)  # Until its threads stop spinning.
        else:
            steps.clear(), gc.collect()
            answer = timing.resident_bytes("VmRSS")
        print(json.dumps(answer), file=answers, flush=True)
