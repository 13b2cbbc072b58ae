// The row body of tf_sparse_optim/optimizers/_rules/power_adam.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct PowerAdam {
  TSO_PARAMETERS(alpha, beta_1, beta_2, epsilon, power, sparse_regularization,
                 dense_regularization);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T alpha = p.alpha, rest_1 = 1 - p.beta_1, rest_2 = 1 - p.beta_2, epsilon = p.epsilon;
    const T power = p.power, shrink = row.sparse ? p.sparse_regularization : p.dense_regularization;
    row.template Each<2>([=](T& w, T g, T& m, T& v) {
      m += (g - m) * rest_1;
      v += (g * g - v) * rest_2;
      w -= m * alpha / (std::pow(v, power) + epsilon);
      w -= shrink * w;
    });
  }
};

}  // namespace tso::rules
