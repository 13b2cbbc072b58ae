// The row bodies of tf_sparse_optim/optimizers/_rules/sgd.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct Sgd {
  TSO_PARAMETERS(lr);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T lr = p.lr;
    row.template Each<0>([=](T& w, T g) { w -= lr * g; });
  }
};

template <bool kNesterov>
struct Momentum {
  TSO_PARAMETERS(lr, momentum);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T lr = p.lr, momentum = p.momentum;
    row.template Each<1>([=](T& w, T g, T& m) {
      m = momentum * m - lr * g;
      w += kNesterov ? momentum * m - lr * g : m;
    });
  }
};

}  // namespace tso::rules
