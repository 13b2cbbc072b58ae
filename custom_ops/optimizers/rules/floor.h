#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

// The benchmarks' floor: Adam's memory traffic without its arithmetic.
struct Floor {
  TSO_PARAMETERS(lr);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters&) {
    row.template Each<2>([](T& w, T g, T& m, T& v) { w += g, m += g, v += g; });
  }
};

// The same for row-wise Adagrad.
struct RowwiseFloor {
  TSO_PARAMETERS(lr);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters&) {
    *row.slot[0] += 1;
    row.template Each<0>([](T& w, T g) { w += g; });
  }
};

}  // namespace tso::rules
