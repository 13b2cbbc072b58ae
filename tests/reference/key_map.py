"""What a keyed table promises, as a dict. Where it may choose, this checks the choice."""

import collections
import dataclasses


@dataclasses.dataclass
class Held:
    stamp: int
    uses: int
    value: float = 0.0


class DictMap:
    def __init__(self, capacity, min_count=1, evict="lru", ttl=None):
        self.capacity, self.min_count, self.evict, self.ttl = capacity, min_count, evict, ttl
        self.held, self.clock, self.waits = {}, 0, []
        self.admitted = self.evicted = self.lookups = self.fallbacks = 0

    def _worth(self, key):
        held = self.held[key]
        return (held.uses, held.stamp) if self.evict == "lfu" else (held.stamp, held.uses)

    def _waited(self, key):
        """The occurrences that must be remembered, and those that may be."""
        least, others = 0, set()
        for counts in reversed(self.waits):
            others |= set(counts)
            least += counts[key] if len(others) <= self.capacity else 0
        return least, sum(counts[key] for counts in self.waits)

    def _make_room(self, new, spared, after, fading=frozenset()):
        """Checks that the keys which are gone from `after` were the ones to go.

        `fading` expire with this call, so nobody can tell whether they were evicted first.
        """
        gone = set(self.held) - after
        assert fading <= gone and not gone & spared
        needed, victims = max(len(self.held) + len(new) - self.capacity, 0), gone - fading
        assert len(victims) <= needed <= len(gone) and (self.evict or not needed)
        stay = set(self.held) - gone - spared
        if victims and stay:
            assert max(map(self._worth, victims)) <= min(map(self._worth, stay))
        for key in gone:
            del self.held[key]
        self.admitted, self.evicted = self.admitted + len(new), self.evicted + len(gone)

    def call(self, keys, after):
        """A training call, after which the table has the keys `after`."""
        counts, self.clock = collections.Counter(keys), self.clock + 1
        strangers = [key for key in counts if key not in self.held]
        new = [key for key in strangers if key in after]
        must_stay = set(self.held) & set(counts) if self.evict else self.held
        for key in strangers:
            least, most = (counts[key] + waited for waited in self._waited(key))
            if key in after:
                assert most >= self.min_count
            else:
                assert least < self.min_count or len(must_stay) + len(new) == self.capacity
        fading = {k for k, h in self.held.items() if self.ttl and h.stamp + self.ttl <= self.clock}
        self._make_room(new, set(counts), after, fading - set(counts))
        for key in set(counts) & after:
            held = self.held.setdefault(key, Held(0, 0))
            held.stamp, held.uses = self.clock, held.uses + counts[key]
        self.waits.append(collections.Counter({k: counts[k] for k in strangers if k not in after}))
        self.lookups, self.fallbacks = (
            self.lookups + len(keys),
            self.fallbacks + self.waits[-1].total(),
        )

    def has_room_for(self, keys):
        return len(set(keys) | set(() if self.evict else self.held)) <= self.capacity

    def assign(self, values, after):
        self._make_room([key for key in values if key not in self.held], set(values), after)
        for key, value in values.items():
            held = self.held.setdefault(key, Held(0, 0))
            held.stamp, held.uses, held.value = self.clock, held.uses + 1, value

    def remove(self, keys):
        for key in keys:
            self.held.pop(key, None)
