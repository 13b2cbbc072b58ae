"""The files. This is format 1.

A save is a folder, `<number>-<whole or delta>-<random>`, of tensor bundles, which have checksums:
`part-<n>` holds blocks of rows, and `manifest` holds JSON that lists them and names the saves
before it. Each bundle also holds the folder's name. While a folder is being written or deleted, an
empty file `<folder>.unfinished` hides it. Object stores could not rename it in one step.
"""

import contextlib
import dataclasses
import json
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse_optim._host.keras_api import keras
from tf_sparse_optim.tables._checkpoints.entry import BLOCK_BYTES, Block, as_ids

_FORMAT = 1
_NAME, _UNFINISHED = re.compile(r"(\d{8,})-(whole|delta)-[0-9a-f]{12}"), ".unfinished"
_QUIET_SECONDS = 2.0


class Damaged(Exception):
    """A save that cannot be used."""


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


def _write(path: str, owner: str, tensors: dict[str, Any]) -> None:
    tensors = {"save": owner, **tensors}
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=path,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(map(tf.convert_to_tensor, tensors.values())),
        )


def _read(path: str, dtypes: dict[str, Any]) -> dict[str, tf.Tensor]:
    names = {"save": "string", **dtypes}
    try:
        with tf.device("CPU:0"):
            tensors = tf.raw_ops.RestoreV2(
                prefix=path,
                tensor_names=list(names),
                shape_and_slices=[""] * len(names),
                dtypes=list(map(tf.as_dtype, names.values())),
            )
    except tf.errors.OpError as error:
        raise Damaged(f"{path} is missing or torn ({type(error).__name__})") from None
    if tensors[0].numpy().decode() != os.path.basename(os.path.dirname(path)):
        raise Damaged(f"{path} belongs to another save")
    return dict(zip(names, tensors))


@dataclasses.dataclass(frozen=True)
class Save:
    """What a manifest says.

    Attributes:
        chain: The names of the whole save on which it rests, of the deltas since, and its own.
        parts: For each bundle its blocks: name, offset, dtype, bytes, and a range or None.
    """

    path: str
    chain: list[str]
    step: int
    layout: dict[str, Any]
    parts: list[list[list[Any]]]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def size(self) -> int:
        return sum(block[3] for part in self.parts for block in part)

    def blocks(
        self, is_wanted: Callable[[str, int], bool], progress: Progress
    ) -> Iterator[tuple[str, int, np.ndarray, tf.Tensor]]:
        """For each block the array's name, the shard's first row, rows of the shard, and values."""
        for number, part in enumerate(self.parts):
            wanted = {at: block for at, block in enumerate(part) if is_wanted(*block[:2])}
            dtypes = {f"{at}/values": block[2] for at, block in wanted.items()}
            dtypes.update((f"{at}/rows", "int64") for at, block in wanted.items() if not block[4])
            tensors = _read(os.path.join(self.path, f"part-{number}"), dtypes)
            for at, (name, offset, _, _, span) in wanted.items():
                rows = as_ids(range(*span)) if span else tensors[f"{at}/rows"].numpy()
                yield name, offset, rows, tensors[f"{at}/values"]
            progress.add(sum(block[3] for block in part))


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path

    def _listing(self) -> list[str]:
        if not tf.io.gfile.exists(self.path):
            return []
        if not tf.io.gfile.isdir(self.path):
            raise NotADirectoryError(f"`directory` must be a directory, and {self.path} is a file.")
        return [name.rstrip("/") for name in tf.io.gfile.listdir(self.path)]

    def names(self) -> list[str]:
        """Of the saves, the oldest first."""
        listing = set(self._listing())
        finished = (name for name in listing if name + _UNFINISHED not in listing)
        found = filter(None, map(_NAME.fullmatch, finished))
        return [name for _, name in sorted((int(match[1]), match[0]) for match in found)]

    def open(self, name: str) -> Save:
        path = os.path.join(self.path, name)
        held = _read(os.path.join(path, "manifest"), {"json": "string"})
        manifest = json.loads(held["json"].numpy())
        if (found := manifest.pop("format")) > _FORMAT:
            raise ValueError(f"{path} has format {found}. Upgrade tf_sparse_optim to read it.")
        return Save(path, **manifest)

    @contextlib.contextmanager
    def writing(
        self, parent: Save | None, step: int, layout: dict[str, Any], blocks: Sequence[Block]
    ) -> Iterator[Save]:
        """The save appears when the context ends, unless that is by an error."""
        number = int(names[-1].partition("-")[0]) + 1 if (names := self.names()) else 1
        name = f"{number:08}-{'delta' if parent else 'whole'}-{uuid.uuid4().hex[:12]}"
        chain = [*parent.chain, name] if parent else [name]
        save = Save(os.path.join(self.path, name), chain, step, layout, [])
        try:
            self._delete_unfinished()
            if not tf.io.gfile.exists(self.path):
                tf.io.gfile.makedirs(self.path)
            self._hide(name)
            tf.io.gfile.mkdir(save.path)
            self._fill(save, blocks)
            yield save
            tf.io.gfile.remove(save.path + _UNFINISHED)
        except tf.errors.OpError as error:
            raise OSError(
                f"Could not save to {self.path}: {error.message}. The earlier saves are whole, and "
                "the next one will hold these changes too."
            ) from None
        finally:
            self._delete_unfinished()

    def _fill(self, save: Save, blocks: Sequence[Block]) -> None:
        groups: list[list[Block]] = [[]]
        size = 0
        for block in blocks:
            if size and size + block.size > BLOCK_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(block)
            size += block.size
        progress = Progress(sum(block.size for block in blocks))
        for number, group in enumerate(groups):
            tensors, listed = {}, []
            for at, block in enumerate(group):
                values = tensors[f"{at}/values"] = block.values()
                span = (
                    [block.rows.start, block.rows.stop] if isinstance(block.rows, range) else None
                )
                if span is None:
                    tensors[f"{at}/rows"] = block.rows
                listed.append([block.name, block.offset, values.dtype.name, block.size, span])
            _write(os.path.join(save.path, f"part-{number}"), save.name, tensors)
            save.parts.append(listed)
            progress.add(sum(block.size for block in group))
        manifest = {key: value for key, value in vars(save).items() if key != "path"}
        text = json.dumps({"format": _FORMAT, **manifest})
        _write(os.path.join(save.path, "manifest"), save.name, {"json": text})

    def prune(self, keep: int) -> None:
        """Leaves so many whole saves, and all that came after the first of them."""
        names = self.names()
        wholes = [at for at, name in enumerate(names) if "-whole-" in name]
        with contextlib.suppress(tf.errors.OpError):  # The next save tries again.
            for name in reversed(names[: wholes[-keep]]) if len(wholes) > keep else ():
                self._hide(name)
        self._delete_unfinished()

    def _hide(self, name: str) -> None:
        with tf.io.gfile.GFile(os.path.join(self.path, name + _UNFINISHED), "w") as file:
            file.write("")

    def _delete_unfinished(self) -> None:
        listing = self._listing()
        for name in (n.removesuffix(_UNFINISHED) for n in listing if n.endswith(_UNFINISHED)):
            if _NAME.fullmatch(name):
                with contextlib.suppress(tf.errors.OpError):
                    if name in listing:
                        tf.io.gfile.rmtree(os.path.join(self.path, name))
                    tf.io.gfile.remove(os.path.join(self.path, name + _UNFINISHED))
