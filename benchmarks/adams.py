"""The whole step beside the Adams that write a row for each id."""

from benchmarks import timing
from benchmarks.whole_step import LAZY, WORKLOADS
from benchmarks.workloads import Peers

LABELS = {
    "keras3.adam_tensorflow": "`SparseAdam`, TensorFlow path",
    "torch.torch_adam": "PyTorch `EmbeddingBag` and `SparseAdam`",
    "addons.addons": "Addons `EmbeddingBag` and `LazyAdam`",
    "keras3.stock_adam": "Keras 3 `Embedding` and `Adam`",
}


def run() -> dict[str, str]:
    rows = []
    for name, label in LABELS.items():
        with Peers() as peers:  # One at a time: together they take 16 GB.
            each = [peers.turns(workload, [LAZY, name], 0.15) for workload in WORKLOADS.values()]
        rows.append([label, *(times[name] / times[LAZY] for times in each)])
    return {"adams": timing.table(["x the time of `SparseAdam`", *WORKLOADS], rows)}
