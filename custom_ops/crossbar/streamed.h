// The long way: every cycle of every column goes through the ADC.
#pragma once

#include "custom_ops/crossbar/crossbar.h"
#include "custom_ops/crossbar/panel.h"
#include "custom_ops/crossbar/shuffled.h"

namespace tso::crossbar {

// The inputs of a tile, cut into bits.
struct Patterns {
  int group_rows;  // The rows whose bits make one index into a table.
  int64_t groups;
  int passes;
  int width;                // pass_bits(), rounded up.
  const uint16_t* indices;  // [vector][pass][group][width], each times 8.
  const float* deviations;  // [vector][pass][width]: each cycle's read noise, or null.
};

class StreamedProduct {
 public:
  StreamedProduct(const Crossbar& crossbar, Isa isa)
      : crossbar_(crossbar), isa_(isa), shuffled_(crossbar, isa) {}

  void SetInputs(const Inputs& inputs) {
    inputs_ = inputs;
    patterns_.indices = nullptr;
    shuffled_.SetInputs(inputs);
  }

  // totals[vector][column] += inputs x the planes of the panel that have a bit in `planes`.
  // Where sums are unrounded, what is under a level goes to `fractions`, laid out alike.
  void Add(const Panel& panel, uint64_t planes, Total* totals, Total* fractions);

 private:
  void CutInputs();

  const Crossbar& crossbar_;
  Isa isa_;
  ShuffledProduct shuffled_;
  Inputs inputs_{};
  Patterns patterns_{};
  Buffer indices_, deviations_, cells_, table_;
};

}  // namespace tso::crossbar
