// The row body of tf_sparse_optim/optimizers/_rules/proximal_adagrad.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct ProximalAdagrad {
  TSO_PARAMETERS(lr, l1, l2);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T lr = p.lr, l1 = p.l1, l2 = p.l2;
    row.template Each<1>([=](T& w, T g, T& sum) {
      sum += g * g;
      const T rate = sum == 0 ? 0 : lr / std::sqrt(sum);
      w = Shrunk(w - rate * g, rate * l1, rate * l2);
    });
  }
};

}  // namespace tso::rules
