// The row body of tf_sparse_optim/optimizers/_rules/variational_sgd.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct VariationalSgd {
  TSO_PARAMETERS(cap, decay, scale);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T cap = p.cap, decay = p.decay, rest = 1 - p.decay, scale = p.scale;
    const T weight = row.touches == 1 ? 1 : rest;
    row.template Each<2>([=](T& w, T g, T& mean, T& variance) {
      const T delta = g - mean;
      mean += weight * delta;
      variance = decay * (variance + rest * (delta * delta));
      w -= Clip(scale / Clip(variance, T(1e-12), T(1e12)), T(0), cap) * g;
    });
  }
};

}  // namespace tso::rules
