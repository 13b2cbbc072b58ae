// Random numbers for one task, so that no result depends on the threads.
#pragma once

#include <cstdint>

#include "custom_ops/analog/tile.h"
#include "custom_ops/crossbar/cells.h"

namespace tso::analog {

class Stream {
 public:
  Stream(uint64_t seed, uint64_t task) : state_(Scrambled(Scrambled(seed) + task)) {}

  // The bits of the slots, up to 32, in which a line fires.
  uint32_t Fire(float chance, int slots) {
    const uint32_t key = Next();
    const int32_t limit = static_cast<int32_t>((chance < 1 ? chance : 1) * 0x1p30f);
    uint32_t fired = 0;
#pragma GCC unroll 1
    for (uint32_t slot = 0; slot < 32; ++slot) {
      const uint32_t draw = crossbar::Mix(key + slot * 0x9e3779b9u) >> 2;
      fired |= static_cast<uint32_t>(static_cast<int32_t>(draw) < limit) << slot;
    }
    return fired & UINT32_MAX >> (32 - slots);
  }

  float Normal(const int16_t* normals) { return normals[Next() >> 16] * (1 / kNormalUnit); }

 private:
  // SplitMix64's finalizer, and Knuth's congruential generator, of which the top bits are good.
  static uint64_t Scrambled(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
  }
  uint32_t Next() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return static_cast<uint32_t>(state_ >> 32);
  }

  uint64_t state_;
};

}  // namespace tso::analog
