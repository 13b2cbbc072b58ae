// The row body of tf_sparse_optim/optimizers/_rules/debiased_nesterov.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct DebiasedNesterov {
  TSO_PARAMETERS(lr, momentum, power);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const double mu = p.momentum, power = row.touches > 0 ? std::pow(mu, row.touches) : p.power;
    const T keep = mu, rest = 1 - mu;
    const T of_m = p.lr * mu / (1 - mu * power), of_g = p.lr * (1 - mu) / (1 - power);
    row.template Each<1>([=](T& w, T g, T& m) {
      m = keep * m + rest * g;
      w -= of_m * m + of_g * g;
    });
  }
};

}  // namespace tso::rules
