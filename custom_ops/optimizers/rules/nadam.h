// The row body of tf_sparse_optim/optimizers/_rules/nadam.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct Nadam {
  TSO_PARAMETERS(of_m, of_g, debias, beta_1, beta_2, epsilon);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T of_m = p.of_m, of_g = p.of_g, debias = p.debias;
    const T rest_1 = 1 - p.beta_1, rest_2 = 1 - p.beta_2, epsilon = p.epsilon;
    row.template Each<2>([=](T& w, T g, T& m, T& v) {
      m += (g - m) * rest_1;
      v += (g * g - v) * rest_2;
      w -= (of_m * m + of_g * g) / (std::sqrt(v * debias) + epsilon);
    });
  }
};

}  // namespace tso::rules
