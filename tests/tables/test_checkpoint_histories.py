"""Random histories of a directory, against a list of what was acknowledged.

After every event, the newest acknowledged save that was not damaged restores, or a later one that
was written whole but not acknowledged. Damage to a save also damages the deltas already on it.
"""

import contextlib
import dataclasses
import errno
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.support import assert_same
from tests.tables.test_checkpoint_directory import step, trainer
from tests.tables.test_checkpoints import Checkpoints, everything
from tf_sparse_optim.tables._checkpoints import storage
from tf_sparse_optim.tables._checkpoints.files import Save

pytestmark = pytest.mark.filterwarnings("ignore:(Restored step|Old saves)")
OPERATIONS = [
    *("listing", "fingerprint", "sync", "make_folder", "touch", "rename", "remove"),
    *("remove_empty_folder", "write_bundle", "read_bundle"),
]


class PowerCut(BaseException):
    pass


class Disk:
    """Fails one operation, or loses power there and with it all that was not synced."""

    def __init__(self, monkeypatch):
        self.count, self.fails_at, self.cuts = 0, None, False
        self.unsynced, self.unpublished, self.failed = set(), set(), set()
        for name in OPERATIONS:
            monkeypatch.setattr(storage, name, self._watched(name, getattr(storage, name)))

    def _watched(self, name, usual):
        def operation(path, *more):
            self.count += 1
            if self.fails_at is not None and self.cuts and self.count >= self.fails_at:
                raise PowerCut
            if self.count == self.fails_at:
                self.failed.add(name)
                raise OSError(errno.EIO, "Input/output error")
            result = usual(path, *more)
            if name == "write_bundle":
                self.unsynced |= {*map(str, Path(path).parent.glob(f"{Path(path).name}.*"))}
            elif name == "remove" and path.endswith(".unfinished"):
                self.unpublished.add(path)
            elif name == "sync":
                self.unsynced.discard(path)
                self.unpublished -= {p for p in self.unpublished if os.path.dirname(p) == path}
            return result

        return operation

    @contextlib.contextmanager
    def failing(self, at, cuts):
        self.count, self.fails_at, self.cuts = 0, at, cuts
        self.unsynced, self.unpublished = set(), set()
        try:
            yield
        except PowerCut:
            for path in filter(os.path.exists, self.unsynced):
                os.truncate(path, 0)
            for path in self.unpublished:
                Path(path).touch()
        except OSError:
            assert at is not None and self.count >= at
        finally:
            self.was_hit, self.fails_at = at is not None and self.count >= at, None


@dataclasses.dataclass
class Written:
    name: str
    chain: list
    state: list
    is_damaged: bool = False


class World:
    def __init__(self, folder, disk, **options):
        self.folder, self.disk, self.options = folder, disk, options
        self.saves, self.reader = [], trainer()
        self.writers, self.holds = [self.process(), self.process()], [None, None]

    def process(self):
        return Checkpoints(trainer(), self.folder, **self.options)

    def newest(self):
        return next((save for save in reversed(self.saves) if not save.is_damaged), None)

    def save(self, who, row, at=None, cuts=False):
        writer, newest, path = self.writers[who], self.newest(), None
        step(writer.model, row)
        before, is_stale = {*os.listdir(self.folder)}, newest and self.holds[who] != newest.name
        with self.disk.failing(at, cuts):
            try:
                path = writer.save()
            except RuntimeError:
                assert is_stale
        assert path or is_stale or self.disk.was_hit
        # One that failed late may have appeared all the same, and then must be as good as any.
        for name in {*writer._folder.names()} - before | ({Path(path).name} if path else set()):
            assert not is_stale or self.has_written(who, newest)
            chain = Save.open(str(self.folder / name)).chain
            self.saves.append(Written(name, chain, everything(writer.model)))
            self.holds[who] = name
        if cuts and self.disk.was_hit:
            self.restart(who)

    def has_written(self, who, save):
        """Whether its own later saves are all that was damaged."""
        held = next((it for it in self.saves if it.name == self.holds[who]), None)
        return (
            held is not None and held.is_damaged and self.saves.index(held) > self.saves.index(save)
        )

    def restart(self, who):
        self.writers[who], self.holds[who] = self.process(), None

    def restore(self, who, at=None):
        writer, is_done = self.writers[who], False
        if self.newest() is None:
            return
        writer.model.optimizer.build(writer.model.trainable_weights)
        before = everything(writer.model)
        with self.disk.failing(at, cuts=False):
            is_done = writer.restore() is not None
        assert is_done or self.disk.was_hit
        assert_same(everything(writer.model), self.newest().state if is_done else before)
        self.holds[who] = self.newest().name if is_done else self.holds[who]

    def damage(self, rng):
        """Never all of them: those that `keep` has let go are not owed."""
        there = [it for it in self.saves if not it.is_damaged and self.is_there(it)]
        victims = [it for it in there if any(it.name not in other.chain for other in there)]
        if victims:
            folder = self.folder / (victim := rng.choice(victims[-3:])).name
            file = rng.choice(sorted(folder.iterdir()))
            rng.choice([lambda: os.truncate(file, 3), file.unlink, lambda: shutil.rmtree(folder)])()
            for save in self.saves:
                save.is_damaged |= victim.name in save.chain

    def is_there(self, save):
        return {*save.chain} <= {*self.writers[0]._folder.names()}

    def check(self):
        if newest := self.newest():
            assert Checkpoints(self.reader, self.folder).restore() is not None
            assert_same(everything(self.reader), newest.state)


@pytest.mark.slow(but=["0", "1", "2"])
@pytest.mark.parametrize("seed", range(20))
def test_the_newest_acknowledged_save_always_restores(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    world = World(tmp_path, Disk(monkeypatch), full_every=1 + seed % 3, keep=1 + (seed + 1) % 2)
    for _ in range(70):
        who, row, at = int(rng.random() < 0.25), rng.randrange(30), rng.randrange(1, 40)
        event = rng.choices(
            ["save", "error", "cut", "restore", "restart", "damage"], [9, 3, 1, 4, 1, 2]
        )[0]
        if event in ("save", "error", "cut"):
            world.save(who, row, None if event == "save" else at, event == "cut")
        elif event == "restore":
            world.restore(who, rng.choice([None, None, at]))
        elif event == "restart":
            world.restart(who)
        else:
            world.damage(rng)
        world.check()
    assert len(world.saves) > 5


@pytest.mark.medium
@pytest.mark.parametrize("cuts", [False, True], ids=["error", "power cut"])
def test_each_file_operation_fails_in_turn(tmp_path, monkeypatch, cuts):
    """Of a delta, a whole save that prunes and clears up after a dead writer, and a restore."""
    world = World(tmp_path, disk := Disk(monkeypatch), full_every=2, keep=1)
    world.save(0, 0)
    for length in (1, 2):
        for at in itertools.count(1):
            world.restore(0)
            while len(world.newest().chain) != length:
                world.save(0, at % 30)
            (tmp_path / "00000000-whole-0123456789ab.unfinished").touch()
            world.save(0, at % 30, at, cuts)
            was_hit = disk.was_hit
            world.check()
            if not was_hit:
                break
    for at in itertools.count(1):
        step(world.writers[0].model), world.restore(0, at)
        if not disk.was_hit:
            break
    assert cuts or disk.failed == {*OPERATIONS}
    world.save(0, 0), world.save(0, 1)
    assert len(os.listdir(tmp_path)) <= 2
