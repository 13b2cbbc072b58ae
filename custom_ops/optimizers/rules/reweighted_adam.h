// The row body of tf_sparse_optim/optimizers/_rules/reweighted_adam.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct ReweightedAdam {
  TSO_PARAMETERS(lr, beta_1, beta_2, gamma, epsilon);

  static double Decay(double beta, double n) {
    return beta == 1 ? (n - 1) / n : beta * (1 - std::pow(beta, n - 1)) / (1 - std::pow(beta, n));
  }

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const double decay_1 = Decay(p.beta_1, row.touches), decay_2 = Decay(p.beta_2, row.touches);
    const T keep_1 = decay_1, rest_1 = 1 - decay_1, keep_2 = decay_2, rest_2 = 1 - decay_2;
    const T lr = p.lr, gamma = p.gamma, of_m = 1 - p.gamma, epsilon = p.epsilon;
    row.template Each<2>([=](T& w, T g, T& m, T& v) {
      m = keep_1 * m + rest_1 * g;
      v = keep_2 * v + rest_2 * (g * g);
      w -= lr * (of_m * m + gamma * g) / std::sqrt(v + epsilon);
    });
  }
};

}  // namespace tso::rules
