// The row body of tf_sparse_optim/optimizers/_rules/adadelta.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

struct Adadelta {
  TSO_PARAMETERS(lr, rho, epsilon);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T lr = p.lr, rho = p.rho, rest = 1 - p.rho, epsilon = p.epsilon;
    row.template Each<2>([=](T& w, T g, T& gradients, T& steps) {
      gradients = rho * gradients + rest * (g * g);
      const T step = std::sqrt(steps + epsilon) * g / std::sqrt(gradients + epsilon);
      steps = rho * steps + rest * (step * step);
      w -= lr * step;
    });
  }
};

}  // namespace tso::rules
