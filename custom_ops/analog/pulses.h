// Rank-1 updates by coinciding pulses. puma/_training/pulses.py has the formulas.
#pragma once

#include <cstdint>

namespace tso::analog {

// For a pulse up (0) and down (1): its signed step, and the bound that it moves towards.
struct Cell {
  struct {
    float step, bound;
  } way[2];
};

struct Pulses {
  int64_t groups, examples, rows, columns, slots;
  int64_t version;  // Of Tiki-Taka. With 0, the pulses go to the weights.
  int64_t every;
  int64_t done;  // Updates before these.
  bool is_soft;
  float step, pulse_noise, learning_rate, fast_rate;
  uint64_t seed;
  const int16_t* normals;
};

// `arrays` is [1 + version, groups, rows, columns]: the weights, the fast array and the buffer.
// `cells` has those of the first one or two. `x` and `error` are [groups, examples, lines].
void AddOuter(const Pulses& pulses, const Cell* cells, const float* x, const float* error,
              float* arrays, int threads);

}  // namespace tso::analog
