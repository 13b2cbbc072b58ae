"""The files of one save.

It is a folder of tensor bundles, which have checksums: `part-<n>` holds blocks of rows, and
`manifest` holds JSON that lists them and names the saves before it. Each bundle also holds the
folder's name. Each worker writes its share of any split tables beside those, in bundles of the same
kinds that begin with `worker-<n>-`. Format 2 added those, the notes, the layout's aliases, and
vocabularies.
"""

import dataclasses
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.keras_api import T, keras
from tf_sparse_optim._table.entry import BLOCK_BYTES, as_ids
from tf_sparse_optim.tables._checkpoints import storage

# All that writing a save can leave in its folder.
FILE = re.compile(
    r"(worker-\d+-)?(manifest|part-\d+)\.(index|data-00000-of-00001)(\.tempstate\d+)?"
)
SPLIT = "split"  # In a layout: the number of workers, and the names of the arrays in their shares.
BUNDLE_BYTES = 2**26
_FORMAT = 2
_QUIET_SECONDS = 2.0


class Writable(Protocol):
    """Some `rows` of an array, counted from `offset`. They take `size` bytes."""

    @property
    def name(self) -> str: ...
    @property
    def offset(self) -> int: ...
    @property
    def rows(self) -> range | np.ndarray: ...
    @property
    def size(self) -> int: ...
    def values(self) -> tf.Tensor: ...


class Progress:
    """A bar, once the work has taken some seconds."""

    def __init__(self, total: int) -> None:
        self._bar = keras.utils.Progbar(
            max(math.ceil(total / 1e6), 1), interval=0.5, unit_name="MB"
        )
        self._done, self._start = 0, time.monotonic()

    def add(self, size: int) -> None:
        self._done += size
        if time.monotonic() - self._start > _QUIET_SECONDS:
            self._bar.update(math.ceil(self._done / 1e6))


@dataclasses.dataclass(frozen=True)
class Save:
    """What a manifest says.

    Attributes:
        chain: The names of the whole save on which it rests, of the deltas since, and its own.
        notes: What a delta need not have in common with its parent.
        parts: For each bundle its blocks: name, offset, dtype, bytes, and a range or None.
        kept: By number, the bundles that are in memory.
        prefix: Of the bundles of a worker's share.
    """

    path: str
    chain: list[str]
    step: int
    layout: dict[str, Any]
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    parts: list[list[list[Any]]] = dataclasses.field(default_factory=list)
    kept: dict[int, dict[str, tf.Tensor]] = dataclasses.field(default_factory=dict)
    prefix: str = ""

    @classmethod
    def open(cls, path: str, prefix: str = "") -> "Save":
        manifest = json.loads(_read(path, f"{prefix}manifest", {"json": "string"})["json"].numpy())
        if (found := manifest.pop("format")) > _FORMAT:
            raise ValueError(f"{path} has format {found}. Upgrade tf_sparse_optim to read it.")
        return cls(path, **manifest, prefix=prefix)

    def share(self, worker: int) -> "Save":
        return Save.open(self.path, f"worker-{worker}-")

    def new_share(self, worker: int) -> "Save":
        return Save(self.path, self.chain, self.step, self.layout, prefix=f"worker-{worker}-")

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def size(self) -> int:
        return sum(block[3] for part in self.parts for block in part)

    def _tensors(
        self, number: int, wanted: list[int]
    ) -> Iterator[tuple[int, dict[str, tf.Tensor]]]:
        """Of each of these blocks of a bundle. Small ones are read together."""
        part, kept = self.parts[number], self.kept.pop(number, None)
        for group in _groups(wanted, lambda at: part[at][3], BLOCK_BYTES):
            dtypes = {f"{at}/values": part[at][2] for at in group}
            dtypes.update((f"{at}/rows", "int64") for at in group if not part[at][4])
            tensors = kept or _read(self.path, f"{self.prefix}part-{number}", dtypes)
            yield from ((at, tensors) for at in group)

    def read_through(self, keeps: bool) -> None:
        progress = Progress(self.size)
        for number, part in enumerate(self.parts):
            kept = {}
            for at, tensors in self._tensors(number, [*range(len(part))]):
                kept.update(tensors if keeps else {})
                progress.add(part[at][3])
            self.kept[number] = kept
        for worker in range(0 if self.prefix else self.layout.get(SPLIT, [0])[0]):
            self.share(worker).read_through(keeps=False)

    def blocks(
        self, is_wanted: Callable[[str, int], bool], progress: Progress
    ) -> Iterator[tuple[str, int, np.ndarray, tf.Tensor]]:
        """For each block the array's name, the shard's first row, rows of the shard, and values."""
        for number, part in enumerate(self.parts):
            wanted = [at for at, block in enumerate(part) if is_wanted(*block[:2])]
            for at, tensors in self._tensors(number, wanted):
                name, offset, _, _, span = part[at]
                rows = as_ids(range(*span)) if span else tensors[f"{at}/rows"].numpy()
                yield name, offset, rows, tensors[f"{at}/values"]
            progress.add(sum(block[3] for block in part))

    def write(self, blocks: Sequence[Writable]) -> None:
        progress = Progress(sum(block.size for block in blocks))
        for number, group in enumerate(_groups(blocks, lambda block: block.size, BUNDLE_BYTES)):
            tensors, listed = {}, []
            for at, block in enumerate(group):
                values = tensors[f"{at}/values"] = block.values()
                rows = block.rows
                span = [rows.start, rows.stop] if isinstance(rows, range) else None
                if span is None:
                    tensors[f"{at}/rows"] = rows
                listed.append([block.name, block.offset, values.dtype.name, block.size, span])
            self._write(f"part-{number}", tensors)
            self.parts.append(listed)
            progress.add(sum(block.size for block in group))
        manifest = {
            key: value for key, value in vars(self).items() if key not in ("path", "kept", "prefix")
        }
        self._write("manifest", {"json": json.dumps({"format": _FORMAT, **manifest})})

    def _write(self, bundle: str, tensors: dict[str, Any]) -> None:
        prefix = os.path.join(self.path, self.prefix + bundle)
        storage.write_bundle(prefix, {"save": self.name, **tensors})
        for suffix in (".index", ".data-00000-of-00001") if self.prefix else ():
            storage.sync(prefix + suffix)  # The chief cannot do that from its machine.


def _groups(items: Sequence[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Neighbours, of at most that size together unless one is larger."""
    groups: list[list[T]] = []
    size = 0
    for item in items:
        if not groups or (size and size + size_of(item) > limit):
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += size_of(item)
    return groups


def _read(folder: str, bundle: str, dtypes: dict[str, Any]) -> dict[str, tf.Tensor]:
    names, prefix = {"save": "string", **dtypes}, os.path.join(folder, bundle)
    tensors = storage.read_bundle(prefix, names)
    if tensors[0].numpy().decode() != os.path.basename(folder):
        raise storage.Damaged(f"{prefix} belongs to another save")
    return dict(zip(names, tensors))
