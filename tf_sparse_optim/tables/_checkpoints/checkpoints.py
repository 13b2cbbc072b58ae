"""Whole saves, and deltas between them."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_sparse_optim._host.arguments import integer
from tf_sparse_optim._host.distribute.lock import locked
from tf_sparse_optim._host.distribute.servers import wait_for_workers
from tf_sparse_optim._host.keras import stock
from tf_sparse_optim._host.keras.cloning import finalize_states
from tf_sparse_optim._host.keras.variables_of import is_summed_on_read
from tf_sparse_optim._host.keras_api import Model, Optimizer, keras
from tf_sparse_optim._host.patches.calls import uninterrupted
from tf_sparse_optim._host.patches.fit import is_fitted_elsewhere, trace_anew
from tf_sparse_optim._host.sessions import refuse_sessions
from tf_sparse_optim.optimizers._base import Base
from tf_sparse_optim.tables._checkpoints.changes import Mark, blocks_of
from tf_sparse_optim.tables._checkpoints.files import Damaged, Folder, Save
from tf_sparse_optim.tables._checkpoints.inventory import (
    Inventory,
    journaled,
    step_of,
)
from tf_sparse_optim.tables._checkpoints.loading import expect_ledgers, load, newest_chain
from tf_sparse_optim.tables._checkpoints.shadow import Shadow

_BETWEEN_STEPS = "Another thread is training this model. Call `{}` between steps, from that thread."


class Checkpoints:
    """Saves a model and its optimizer at the cost of the changed rows, and resumes bit for bit.

    Most saves are deltas, after Check-N-Run (Eisenman et al., NSDI 2022): the rows, slots and keys
    that changed since the save before, and all small variables. A save appears whole or not at all,
    and changes nothing in the run. Create this before the first call of a step that you trace
    yourself: from then on, each step notes its rows.

    Args:
        model: Its `optimizer` is saved too, so in a custom loop call `model.compile(optimizer)`.
        directory: Any path that `tf.io.gfile` takes. One run writes to it.
        full_every: One save in so many is whole.
        keep: How many whole saves stay, with their deltas.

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

    def __init__(
        self,
        model: Model,
        directory: str | os.PathLike[str],
        *,
        full_every: int = 20,
        keep: int = 2,
    ) -> None:
        refuse_sessions("Checkpoints")
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be a Keras model, got {model!r}.")
        self.model, self.directory = model, os.fspath(directory)
        self.full_every = integer("full_every", full_every, at_least=1)
        self.keep = integer("keep", keep, at_least=1)
        self._folder, self._said = Folder(self.directory), set[str]()
        self._last: Save | None = None  # What the model was at the mark.
        self._mark: Any = None
        # What a model without an optimizer needs to go on from the last restore.
        self._shadows: list[Shadow] = []
        self._digest: list[int] | None = None
        if model.built:
            self._start_journals()

    @property
    def _optimizer(self) -> Optimizer:
        return getattr(self.model, "optimizer", None)

    def _start_journals(self) -> None:
        if new := [table for table in journaled(self.model) if table.companions.journal is None]:
            for table in new:
                table.journal()
            trace_anew(self.model)

    @contextlib.contextmanager
    def _between_steps(self, method: str) -> Iterator[Inventory]:
        model, optimizer = self.model, self._optimizer
        if not tf.executing_eagerly():
            raise RuntimeError(f"Call `{method}` between steps, outside any traced function.")
        if not (model.built and model.weights):
            raise ValueError(
                f"Build the model before `{method}`: give it an `Input`, or call it on a batch."
            )
        if is_fitted_elsewhere(model):
            raise RuntimeError(_BETWEEN_STEPS.format(method))
        wait_for_workers(model.distribute_strategy)
        if optimizer is not None and not stock.is_built(optimizer):
            is_outside = not tf.distribute.has_strategy()
            with model.distribute_strategy.scope() if is_outside else contextlib.nullcontext():
                stock.build(optimizer, model.trainable_variables)
        self._start_journals()
        inventory = Inventory(model, optimizer)
        with locked(inventory.weights[0].parts[0]):  # A key map changes under this lock.
            yield inventory

    def _require_own(self, save: Save, inventory: Inventory, with_optimizer: bool) -> None:
        if difference := inventory.difference(save.layout, with_optimizer):
            raise ValueError(
                f"{self.directory} holds the checkpoints of another model or optimizer: "
                f"{difference}. Use another directory, or to load only the weights, a model that "
                "is not compiled."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=3)

    # Saving.

    def save(self) -> str | None:
        """Writes a save, and returns its path.

        Under `MultiWorkerMirroredStrategy` all workers call it. Only the chief writes, and the
        others get None.
        """
        with self._between_steps("save") as inventory:
            if not self.model.distribute_strategy.extended.should_checkpoint:
                for block in blocks_of(inventory):
                    if is_summed_on_read(block.part):
                        block.values()  # The chief's read waits for this one.
                return None
            step, layout = step_of(self._optimizer), inventory.layout()
            parent = self._parent(inventory)
            mark = Mark(inventory)
            blocks = self._mark.delta(inventory, self._warn) if parent else blocks_of(inventory)
            with self._folder.writing(parent, step, layout, blocks) as save:
                if step != step_of(self._optimizer) or not mark.is_current(inventory):
                    raise RuntimeError(_BETWEEN_STEPS.format("save"))
            self._last, self._mark, self._shadows, self._digest = save, mark, [], None
        self._folder.prune(self.keep)
        return save.path

    def _parent(self, inventory: Inventory) -> Save | None:
        """The save on which the next one can rest, if it need not be whole."""
        last, names = self._last, self._folder.names()
        if last is None:
            for name in [name for name in names if "-whole-" in name][-1:]:
                with contextlib.suppress(Damaged):  # Its saves would be pruned.
                    self._require_own(self._folder.open(name), inventory, with_optimizer=False)
            return None
        is_current = last.layout == inventory.layout() and {*last.chain} <= {*names}
        return last if is_current and len(last.chain) < self.full_every else None

    # Restoring.

    def restore(self) -> int | None:
        """Loads the newest state, and returns `optimizer.iterations` at that save, or None if there
        is no save.

        A torn, missing or foreign save ends the chain there, with a warning. Another model's
        directory is an error, and nothing is loaded. A model that is not compiled gets the weights
        alone, caught up, and on later calls reads only the new deltas.
        """
        with self._between_steps("restore") as inventory:
            try:
                problems = self._restore(inventory)
            except Damaged:  # The trainer has pruned the chain, and so has a newer one.
                problems = self._restore(inventory)
        if problems and self._last:
            self._warn(f"Restored step {self._last.step}, and no later one: {problems[0]}.")
        return None if self._last is None else self._last.step

    def _restore(self, inventory: Inventory) -> list[str]:
        optimizer = self._optimizer
        follows = optimizer is None and not inventory.books and self._digest == inventory.digest()
        last = self._last if follows and self._mark.is_current(inventory) else None
        chain, problems = newest_chain(
            self._folder,
            last,
            lambda save: self._require_own(save, inventory, optimizer is not None),
        )
        if not chain:
            self._last = last
            return problems
        if optimizer is not None:
            expect_ledgers(chain[0], inventory)
            self._start_journals()
            inventory = Inventory(self.model, optimizer)
        shadows = self._shadows if len(chain[0].chain) > 1 else None
        self._last, self._shadows = None, []
        with uninterrupted():
            shadows = load(chain, inventory, shadows)
            finalize_states(self.model)
            for layer in stock.layers_of(optimizer) if chain[-1].step else ():
                if isinstance(layer, Base):
                    layer._after_restoring()
            self._last, self._mark = chain[-1], Mark(inventory)
        if optimizer is None:
            self._shadows, self._digest = shadows, inventory.digest()
        return problems
