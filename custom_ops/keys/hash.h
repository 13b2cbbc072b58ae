// The hashes of tf_sparse_optim/_table/keyed/hashing.py. Saved maps depend on them.
#pragma once

#include <cstdint>

namespace tso::keys {

// The finalizer of SplitMix64 (Steele, Lea and Flood, 2014), with David Stafford's constants.
inline uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// One of `count` places, by the high half of a hash.
inline int64_t Place(uint64_t hash, int64_t count) { return (hash >> 32) * count >> 32; }

inline int BitLength(uint64_t x) { return x == 0 ? 0 : 64 - __builtin_clzll(x); }

}  // namespace tso::keys
