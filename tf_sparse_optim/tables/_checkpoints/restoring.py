"""The half of `Checkpoints` that restores."""

import contextlib
from collections.abc import Callable

from tf_sparse_optim._host.distribute.lock import closed
from tf_sparse_optim._host.keras import stock
from tf_sparse_optim._host.keras_api import Optimizer
from tf_sparse_optim._host.patches.calls import uninterrupted
from tf_sparse_optim.optimizers._base import Base
from tf_sparse_optim.tables._checkpoints import extras
from tf_sparse_optim.tables._checkpoints.chain import newest_chain
from tf_sparse_optim.tables._checkpoints.changes import Mark
from tf_sparse_optim.tables._checkpoints.files import Save
from tf_sparse_optim.tables._checkpoints.inventory import Inventory, step_of
from tf_sparse_optim.tables._checkpoints.keeper import Keeper, no_key_admitted
from tf_sparse_optim.tables._checkpoints.loading import Loading, expect_books
from tf_sparse_optim.tables._checkpoints.partial import Overlap, overlap
from tf_sparse_optim.tables._checkpoints.sources import moves_keys
from tf_sparse_optim.tables._checkpoints.storage import Damaged

_ATTEMPTS = 20  # To restore, while a trainer prunes.
Pause = Callable[[int], contextlib.AbstractContextManager[Callable[[], None]]]


def no_pause(_: int) -> contextlib.AbstractContextManager[Callable[[], None]]:
    return contextlib.nullcontext(lambda: None)


class Restoring(Keeper):
    def _restore(self, pause: Pause, partial: bool = False) -> str | None:
        """Returns why it is not the newest save that was loaded.

        The model is written within `pause(step)`, which gives what to call if traces are outdated.
        """
        inventory, optimizers = self._between_steps("restore"), self._optimizers
        if optimizers and self._quantizes(inventory):
            inventory, optimizers = Inventory(self.model, {}), {}
        for _ in range(_ATTEMPTS):
            try:
                problems = self._load_newest(inventory, optimizers, pause, partial)
            except Damaged as damage:  # A trainer has pruned the chain, and so has a newer one.
                cause = damage
                continue
            reached = f"Restored step {self._restored}, and no later one"
            return f"{reached}: {problems[0]}." if problems else None
        raise OSError(
            f"The saves in {self.directory} vanish before they can be read: {cause}. Raise the "
            "trainer's `keep` or `full_every`, and call `restore` again before you use the model."
        )

    def _load_newest(
        self, inventory: Inventory, optimizers: dict[str, Optimizer], pause: Pause, partial: bool
    ) -> list[str]:
        def check(save: Save) -> None:
            if not partial:
                self._require_own(save, inventory, bool(optimizers))

        follows = not (optimizers or inventory.books) and self._digest == inventory.digest()
        follows = follows and self._vocabularies == extras.stamp_of(self.model)
        last = self._last if follows and self._mark.is_current(inventory) else None
        chain, problems = newest_chain(self._folder, last, check, keeps=bool(optimizers))
        if not chain:
            self._last, self._restored = last, last.step if last else None
            return problems
        if len(chain[0].chain) > 1 and moves_keys(chain[0], inventory.like(chain[0].layout)):
            chain, problems = newest_chain(self._folder, None, check, keeps=False)
        first = chain[0]
        common = self._in_common(inventory, first) if partial else None
        inventory = common.inventory if common else inventory.like(first.layout)
        if optimizers:
            expect_books(first, inventory)
            self._track_changes()
            inventory = Inventory(self.model, optimizers, inventory.order)
        shadows = self._shadows
        loading = Loading(
            chain, inventory, shadows, common.names if common else first.layout["arrays"]
        )
        if any(shadows):  # They are about to be ahead of the model.
            self._digest = None
        if not optimizers:
            loading.stage()
        self._write_in(loading, chain[-1], inventory, optimizers, pause)
        self.fresh, self.unused = (common.fresh, common.unused) if common else ([], [])
        if self.fresh or self.unused:
            left = (", ".join(labels) or "nothing" for labels in (self.fresh, self.unused))
            print("Restored step {}. Left fresh: {}. Unused: {}.".format(self._restored, *left))
        if partial:  # No delta can rest on that save.
            return problems
        self._last, self._mark = chain[-1], Mark(inventory)
        if not optimizers:
            self._shadows, self._digest = loading.shadows, inventory.digest()
        return problems

    def _in_common(self, inventory: Inventory, save: Save) -> Overlap:
        common = overlap(inventory, save)
        is_foreign = not any(weight.name in common.names for weight in common.inventory.weights)
        cause = "no layer is in both" if is_foreign else extras.difference(self.model, save.notes)
        if cause:
            raise ValueError(f"{self.directory} holds the checkpoints of another model: {cause}.")
        return common

    def _write_in(
        self,
        loading: Loading,
        newest: Save,
        inventory: Inventory,
        optimizers: dict[str, Optimizer],
        pause: Pause,
    ) -> None:
        lineage, gates = self._lineage, [t.gate for t in inventory.tables if t.gate is not None]
        with (
            pause(newest.step) as outdate,
            closed(gates),
            no_key_admitted(inventory),
            uninterrupted(),
        ):
            # Until all is loaded, it is no save's model.
            self._last, self._shadows, self._digest, lineage.names = None, [], None, set()
            try:
                loading.write()
            except OSError as error:
                message = f"{error}. The model is only partly loaded: call `restore` again."
                raise type(error)(message) from error
            if extras.restore(self.model, newest.notes, loading.vectors):
                outdate()
            for optimizer in optimizers.values():
                for layer in stock.layers_of(optimizer) if step_of(optimizer) else ():
                    if isinstance(layer, Base):
                        layer._after_restoring()
            lineage.names, lineage.step = {newest.name}, newest.step
            lineage.progress, self._restored = newest.notes.get("fit"), newest.step
        self._vocabularies = extras.stamp_of(self.model)
