"""Whole saves, and deltas between them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tf_sparse_optim._host.arguments import flag
from tf_sparse_optim._host.keras.variables_of import is_summed_on_read
from tf_sparse_optim._table.entry import Block
from tf_sparse_optim.tables._checkpoints import attachments, extras
from tf_sparse_optim.tables._checkpoints.attachments import Attachments
from tf_sparse_optim.tables._checkpoints.changes import Mark, blocks_of
from tf_sparse_optim.tables._checkpoints.files import Save
from tf_sparse_optim.tables._checkpoints.inventory import Inventory
from tf_sparse_optim.tables._checkpoints.keeper import BETWEEN_STEPS, no_key_admitted
from tf_sparse_optim.tables._checkpoints.restoring import Restoring, no_pause

Attach = Callable[[bool], Attachments]  # It is told whether the save is a delta.


def _join_the_chief_s_reads(blocks: Sequence[Block]) -> None:
    for block in blocks:
        if is_summed_on_read(block.part):
            block.values()


class Checkpoints(Restoring):
    """Saves a model and its optimizer at the cost of the changed rows, and resumes bit for bit.

    Most saves are deltas, after Check-N-Run (Eisenman et al., NSDI 2022): the rows, slots and keys
    that changed since the save before, and all small variables. A save appears whole or not at all,
    and changes nothing in the run. Create this before the first call of a step that you trace
    yourself: from then on, each step notes its rows.

    Args:
        model: Its `optimizer` is saved too, so in a custom loop call `model.compile(optimizer)`.
        directory: Any path that `tf.io.gfile` takes. Only the model that wrote or restored the
            newest intact save there may save.
        full_every: One save in so many is whole.
        keep: How many whole saves stay, with their deltas.
        weights_only: Leaves the optimizer out, of saves and of restores. Without it, saving a
            model that is not compiled is refused.

    >>> import tempfile
    >>> table = tso.layers.KeyedEmbedding(1000, 1)
    >>> model = keras.Sequential([keras.Input([], dtype="int64"), table])
    >>> model.compile(tso.optimizers.SparseAdam(), "mse")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     checkpoints = tso.tables.Checkpoints(model, directory)
    ...     _ = model.train_on_batch(np.array([7, 2**40]), np.ones(2))
    ...     _ = checkpoints.save()
    ...     checkpoints.restore()
    1
    """

    def save(self) -> str | None:
        """Writes a save, and returns its path.

        With several workers, all call it. Each writes its share of any split tables, and the chief
        the rest. The others get None.
        """
        return self._save(progress=None)

    def _save(self, progress: dict[str, Any] | None, attach: Attach = lambda _: {}) -> str | None:
        """`progress` is that of a `fit` which has not finished."""
        with no_key_admitted(inventory := self._between_steps("save")):
            if not (self._optimizers or self.weights_only) and self.model.trainable_weights:
                raise ValueError(
                    "The model is not compiled, so the save would lack the state of whatever "
                    "optimizer trains it. Call `model.compile(optimizer)`, which needs no loss; or "
                    "give Checkpoints `weights_only=True`."
                )
            for table in inventory.tables:
                table.faults.check()
            if self._is_chief or inventory.workers:
                with self._naming_the_directory():
                    save = self._write(inventory, progress, attach)
            else:
                _join_the_chief_s_reads(blocks_of(inventory))
            self._lineage.step, self._lineage.progress = self._step(), progress
        if not self._is_chief:
            return None
        with self._naming_the_directory():
            outdated = self._folder.outdated(save, self.keep)
        try:
            self._folder.prune(outdated)
        except OSError as error:
            self._warn(f"Old saves still take up room in {self.directory}: {error}.")
        return save.path

    @contextlib.contextmanager
    def _naming_the_directory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise type(error)(
                f"Could not save to {self.directory}: {error}. The earlier saves are whole, and "
                "the next one will hold these changes too."
            ) from error

    def _write(self, inventory: Inventory, progress: dict[str, Any] | None, attach: Attach) -> Save:
        step, layout, stamp = self._step(), inventory.layout(), extras.stamp_of(self.model)
        notes = {**extras.notes_of(self.model), "labels": inventory.labels(), "fit": progress}
        workers, mark, stack = inventory.workers, Mark(inventory), contextlib.ExitStack()
        together = workers.together if workers else lambda work: [work()]

        def begin() -> tuple[str, list[str]] | None:
            if not self._is_chief:
                return None
            if self._quantizes(inventory):
                raise ValueError(
                    f"{self.directory} has float rows, which the saves of this quantized model "
                    "would hide and then prune. Use another directory."
                )
            parent = self._parent(layout, notes) if stamp == self._vocabularies else None
            return stack.enter_context(
                self._folder.writing(parent, lambda: self._require_newest(inventory))
            )

        def write() -> None:
            is_delta = len(save.chain) > 1
            blocks = self._mark.delta(inventory, self._warn) if is_delta else blocks_of(inventory)
            common = [block for block in blocks if block.name not in inventory.own]
            if self._is_chief:
                notes["attached"] = attachments.notes_of(attached := attach(is_delta))
                vectors = () if is_delta else extras.vectors_of(self.model)
                save.write([*common, *vectors, *attachments.pieces_of(attached)])
            else:
                _join_the_chief_s_reads(common)
            if workers:
                save.new_share(workers.index).write([b for b in blocks if b.name in inventory.own])
            if step != self._step() or not mark.is_current(inventory):
                raise RuntimeError(BETWEEN_STEPS.format("save"))

        with stack:
            path, chain = together(begin)[0]
            save = Save(path, chain, step, layout, notes)
            together(write)
            self._lineage.names.add(save.name)  # It may appear even if an error follows.
            together(stack.close)
        self._last, self._mark, self._vocabularies = save, mark, stamp
        self._shadows, self._digest = [], None
        return save

    def _attached(self, name: str) -> list[np.ndarray] | None:
        """As the newest save has it, or else the latest of those on which that rests."""
        newest = self._last or self._folder.newer_than(())
        for each in reversed(newest.chain if newest else ()):
            if (arrays := attachments.read(self._folder.open(each), name)) is not None:
                return arrays
        return None

    def _parent(self, layout: dict[str, Any], notes: dict[str, Any]) -> Save | None:
        """The save on which the next one can rest, if it need not be whole."""
        if (last := self._last) is None or len(last.chain) >= self.full_every:
            return None
        is_alike = last.layout == layout and last.notes.get("adapted") == notes["adapted"]
        return last if is_alike and self._folder.is_untouched(last.chain) else None

    def restore(self, partial: bool = False) -> int | None:
        """Loads the newest state, and returns `optimizer.iterations` at that save, or None if there
        is no save.

        A torn, missing or foreign save ends the chain there, with a warning. Another model's
        directory is an error, and so is a file that cannot be read. A model that is not compiled,
        or that quantizes the saved rows, gets the weights alone, caught up, and on later calls
        reads only the new deltas. Other threads may predict meanwhile.

        Args:
            partial: Loads the layers and the optimizer's state that both sides have. It prints what
                it left out, and keeps that in `fresh` and `unused`.
        """
        if problem := self._restore(no_pause, flag("partial", partial)):
            self._warn(problem)
        return self._restored
