// Counts of the keys that have no row, as in tf_sparse_optim/_table/keyed/waiting.py.
#pragma once

#include <algorithm>
#include <cstdint>

#include "custom_ops/keys/hash.h"

namespace tso::keys {

class Waiting {
 public:
  static constexpr int kWords = 3;
  struct Block {
    uint64_t generation, recent[kWords], older[kWords];
  };
  struct Count {
    int64_t recent, older;
  };

  Waiting(Block* blocks, int64_t count, int bits, uint64_t generation)
      : blocks_(blocks), count_(count), bits_(bits), generation_(generation) {}

  int64_t BlockOf(int64_t key) const { return Place(Hash(key), count_); }

  Count Read(int64_t key) const {
    const Block block = Aged(blocks_[BlockOf(key)]);
    Count count{INT64_MAX, INT64_MAX};
    for (int word = 0; word < kWords; ++word) {
      count.recent = std::min(count.recent, Field(block.recent[word], Shift(key, word)));
      count.older = std::min(count.older, Field(block.older[word], Shift(key, word)));
    }
    return count;
  }

  void RaiseTo(int64_t key, int64_t count) const {
    Block& block = blocks_[BlockOf(key)];
    block = Aged(block);
    for (int word = 0; word < kWords; ++word) {
      const int shift = Shift(key, word);
      const uint64_t rise = std::max<int64_t>(count - Field(block.recent[word], shift), 0);
      block.recent[word] += rise << shift;
    }
  }

 private:
  static uint64_t Hash(int64_t key) { return Mix(Mix(key)); }
  int Shift(int64_t key, int word) const {
    return ((Hash(key) >> 10 * word & 1023) * (64 / bits_) >> 10) * bits_;
  }
  int64_t Field(uint64_t word, int shift) const { return word >> shift & ((1u << bits_) - 1); }

  Block Aged(const Block& block) const {
    if (block.generation == generation_) return block;
    Block aged{generation_, {}, {}};
    if (block.generation + 1 == generation_) std::copy_n(block.recent, kWords, aged.older);
    return aged;
  }

  Block* blocks_;
  int64_t count_;
  int bits_;
  uint64_t generation_;
};

}  // namespace tso::keys
