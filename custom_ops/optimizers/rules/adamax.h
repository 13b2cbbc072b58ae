// The row body of tf_sparse_optim/optimizers/_rules/adamax.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct Adamax {
  TSO_PARAMETERS(alpha, beta_1, beta_2, epsilon, multiplier, margin);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T alpha = p.alpha / Debias(p.beta_1, row.touches), rest_1 = 1 - p.beta_1,
            beta_2 = p.beta_2;
    const T epsilon = p.epsilon, multiplier = p.multiplier, margin = p.margin;
    row.template Each<2>([=](T& w, T g, T& m, T& u) {
      const T limit = multiplier * u + margin;
      g = Clip(g, -limit, limit);
      m += (g - m) * rest_1;
      u = Max(beta_2 * u, std::abs(g));
      w -= alpha * m / (u + epsilon);
    });
  }
};

}  // namespace tso::rules
