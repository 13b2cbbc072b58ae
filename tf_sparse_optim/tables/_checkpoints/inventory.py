"""Names all the state of a model and its optimizer, and says whose journal follows each part."""

import dataclasses
import json
import math
import zlib
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.distribute.sharding import parts
from tf_sparse_optim._host.distribute.variables import key_of, local
from tf_sparse_optim._host.keras import stock
from tf_sparse_optim._host.keras.variables_of import (
    is_summed_on_read,
    own_state_of,
    seeds_of,
    weights_of,
)
from tf_sparse_optim._host.keras_api import Model, Optimizer, Variable, keras
from tf_sparse_optim._table.ledger import Ledger
from tf_sparse_optim._table.table import Table
from tf_sparse_optim.layers._keyed import KeyedEmbedding
from tf_sparse_optim.ops._rows import read
from tf_sparse_optim.optimizers._base import Base
from tf_sparse_optim.tables._checkpoints.entry import Entry

OPTIMIZER = "optimizer/"
MANY_ROWS = 1024  # Any other weight with fewer is saved whole each time.
_STOCK = "a stock optimizer trains it. Use one from tso.optimizers, or freeze the layer"
_ANOTHER = "its exact optimizer is not the model's. Call `model.compile(optimizer)`"


def _has_journal(layer: Any, weight: Variable) -> bool:
    """Not if its layer may write it, in a function that nobody can hear."""
    if not len(weight.shape) or is_summed_on_read(weight):
        return False
    if isinstance(layer, KeyedEmbedding | keras.layers.Embedding):
        return True
    is_table = any(Table.of(part).is_looked_up for part in parts(weight))
    return is_table or (parts(weight)[0].trainable and weight.shape[0] >= MANY_ROWS)


def journaled(model: Model) -> list[Table]:
    """The tables, shard by shard, whose changed rows are followed."""
    chosen = [weight for layer, weight in weights_of(model) if _has_journal(layer, weight)]
    return [Table.of(part) for weight in chosen for part in parts(weight)]


@dataclasses.dataclass(frozen=True)
class Books:
    """Exact mode's ledger for one shard of a table.

    Attributes:
        arrays: The names of the table and the slots that fall behind.
    """

    ledger: Ledger
    arrays: list[str]
    offset: int
    rows: int

    @property
    def name(self) -> str:
        return f"ledger/{self.arrays[0]}/{self.offset}"

    def entries(self) -> dict[str, Entry]:
        return {k: Entry(f"{self.name}/{k}", [book]) for k, book in self.ledger.state().items()}

    def description(self) -> dict[str, Any]:
        own = {"arrays": self.arrays, "offset": self.offset, "rows": self.rows}
        return {**own, "coasting": dataclasses.asdict(self.ledger.coasting)}


class Inventory:
    """The state at one moment between steps.

    Attributes:
        table_of: By the key of each shard of an entry, the table that has the same rows.
        always_whole: The tables that no delta can follow, with the cause and the cure.
    """

    def __init__(self, model: Model, optimizer: Optimizer) -> None:
        self.entries: dict[str, Entry] = {}
        self.books: dict[str, Books] = {}
        self.tables = journaled(model)
        self.table_of = {key_of(table.variable): table for table in self.tables}
        self._names: dict[str, str] = {}
        for index, (layer, weight) in enumerate(held := weights_of(model)):
            kind = (
                "Embedding" if isinstance(layer, keras.layers.Embedding) else type(layer).__name__
            )
            self._add(Entry(f"weights/{index}/{kind}", parts(weight)))
        self.weights = list(self.entries.values())
        for index, seed in enumerate(seeds_of(model)):
            self._add(Entry(f"seeds/{index}", [seed], default=math.nan))
        for depth, layer in enumerate(() if optimizer is None else stock.layers_of(optimizer)):
            prefix = f"{OPTIMIZER}{depth}/{type(layer).__name__}"
            if isinstance(layer, Base):
                self._add_slots(prefix, layer)
            own = [v for v in own_state_of(layer) if key_of(parts(v)[0]) not in self._names]
            for index, variable in enumerate({key_of(v): v for v in own}.values()):
                self._add(Entry(f"{prefix}/{index}", parts(variable)))
        self.always_whole = {
            table: _STOCK
            for layer, weight in held
            for part in parts(weight)
            if (table := self.table_of.get(key_of(part)))
            and layer.trainable
            and part.trainable
            and not _trains_with_ours(optimizer, table)
        }
        self._add_ledgers()

    def _add(self, entry: Entry) -> None:
        self.entries[entry.name] = entry
        self._names.update((key_of(part), entry.name) for part in entry.parts)

    def _add_slots(self, prefix: str, optimizer: Base) -> None:
        for slot in optimizer._layout():
            name, default = f"{prefix}/{slot.name}", slot.fill if slot.is_shortcut else None
            if slot.per == "optimizer" and (own := optimizer._state.find(slot.name)) is not None:
                self._add(Entry(name, [own]))
            for weight in self.weights if slot.per != "optimizer" else ():
                held = [optimizer._state.find(slot.name, part) for part in weight.parts]
                if any(part is None for part in held):
                    continue
                if not slot.has_rows:
                    for index, part in enumerate(held):
                        self._add(Entry(f"{name}/{weight.name}/{index}", [part], default))
                    continue
                self._add(Entry(f"{name}/{weight.name}", held, default))
                for part, of_weight in zip(held, weight.parts):
                    if table := self.table_of.get(key_of(of_weight)):
                        self.table_of[key_of(part)] = table

    def _add_ledgers(self) -> None:
        for weight in self.weights:
            for offset, part in weight.shards():
                if (ledger := Table.of(part).ledger) is None:
                    continue
                slots = [self._names.get(key_of(slot), "") for slot in ledger.slots]
                if not all(slots):
                    ledger.settle()
                    self.always_whole[Table.of(part)] = _ANOTHER
                    continue
                books = Books(ledger, [weight.name, *slots], offset, int(part.shape[0]))
                self.books[books.name] = books
                self.table_of[key_of(ledger.state()["stamps"])] = Table.of(part)

    def digest(self) -> list[int]:
        """Of the weights that no journal follows."""
        small = (
            p for weight in self.weights for p in weight.parts if key_of(p) not in self.table_of
        )
        return [zlib.crc32(read(local(part)).numpy().tobytes()) for part in small]

    def layout(self) -> dict[str, Any]:
        """As it comes back from a manifest. A delta has the layout of its parent."""
        arrays = {name: entry.description() for name, entry in self.entries.items()}
        ledgers = {name: books.description() for name, books in self.books.items()}
        return json.loads(json.dumps({"arrays": arrays, "ledgers": ledgers}))

    def difference(self, saved: dict[str, Any], with_optimizer: bool) -> str | None:
        """Why a save with this layout is not of this model, or None if it is."""
        ours, theirs = self.layout()["arrays"], saved["arrays"]
        for name in {**ours, **theirs}:
            here, there = ours.get(name), theirs.get(name)
            is_optional = (here or there)[2] and not (here and there)
            if here != there and not is_optional and (with_optimizer or OPTIMIZER not in name):
                shown = (f"{each[1]} {each[0]}" if each else "absent" for each in (there, here))
                return "`{}` is {} there, and {} here".format(name, *shown)
        return None


def _trains_with_ours(optimizer: Optimizer, table: Table) -> bool:
    if optimizer is None:
        return table.companions.has_our_rule
    outer = any(isinstance(layer, Base) for layer in stock.layers_of(optimizer))
    is_shared_out = any(hasattr(type(layer), "optimizers") for layer in stock.layers_of(optimizer))
    return isinstance(stock.worker_for(optimizer, table.variable), Base) if is_shared_out else outer


def step_of(optimizer: Optimizer) -> int:
    return 0 if optimizer is None else int(tf.convert_to_tensor(optimizer.iterations))
