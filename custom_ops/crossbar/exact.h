// The short way: one exact integer product, for the cells whose sums the ADC cannot change.
#pragma once

#include "custom_ops/crossbar/crossbar.h"
#include "custom_ops/crossbar/panel.h"

namespace tso::crossbar {

class ExactProduct {
 public:
  ExactProduct(const Crossbar& crossbar, Isa isa)
      : isa_(isa),
        narrow_(crossbar.weight_bits + crossbar.weight_shift <= 16 && crossbar.input_bits <= 16) {}

  void SetInputs(const Inputs& inputs) { inputs_ = inputs, packed_ = false; }

  // totals[vector][column] += inputs x panel.
  void Add(const Panel& panel, Total* totals);

 private:
  Isa isa_;
  bool narrow_;
  Inputs inputs_{};
  bool packed_ = false;
  Buffer input_pairs_, weight_pairs_;
};

}  // namespace tso::crossbar
