"""Lists of arrays that a save holds beside the model, and that no restore loads."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_sparse_optim._table.entry import BLOCK_BYTES
from tf_sparse_optim.tables._checkpoints.files import Progress, Save

Attachments = Mapping[str, Sequence[np.ndarray]]
_PREFIX = "attached/"


@dataclasses.dataclass(frozen=True)
class Piece:
    """A block of a flattened array."""

    name: str
    elements: np.ndarray
    offset: int

    @property
    def rows(self) -> range:
        return range(len(self.elements))

    @property
    def size(self) -> int:
        return self.elements.nbytes

    def values(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.elements)


def notes_of(attachments: Attachments) -> dict[str, list[tuple[int, ...]]]:
    return {name: [*map(np.shape, arrays)] for name, arrays in attachments.items()}


def pieces_of(attachments: Attachments) -> Iterator[Piece]:
    for name, arrays in attachments.items():
        for index, flat in enumerate(map(np.ravel, arrays)):
            count = BLOCK_BYTES // flat.itemsize
            for start in range(0, max(len(flat), 1), count):
                yield Piece(f"{_PREFIX}{name}/{index}", flat[start : start + count], start)


def read(save: Save, name: str) -> list[np.ndarray] | None:
    if (shapes := save.notes.get("attached", {}).get(name)) is None:
        return None
    arrays: list[np.ndarray] = []
    blocks = save.blocks(lambda it, _: it.startswith(f"{_PREFIX}{name}/"), Progress(0))
    for _, offset, _, values in blocks:
        if not offset:
            arrays.append(np.empty(shapes[len(arrays)], values.dtype.as_numpy_dtype))
        arrays[-1].reshape(-1)[offset : offset + len(values)] = values.numpy()
    return arrays
