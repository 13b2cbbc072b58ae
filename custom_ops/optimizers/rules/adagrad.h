// The row body of tf_sparse_optim/optimizers/_rules/adagrad.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

template <bool kRowwise>
struct Adagrad {
  TSO_PARAMETERS(lr, epsilon);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T lr = p.lr, epsilon = p.epsilon;
    if constexpr (kRowwise) {
      const T rate = lr / std::sqrt((*row.slot[0] += row.MeanSquare()) + epsilon);
      row.template Each<0>([=](T& w, T g) { w -= rate * g; });
    } else {
      row.template Each<1>([=](T& w, T g, T& sum) {
        sum += g * g;
        w -= lr / std::sqrt(sum + epsilon) * g;
      });
    }
  }
};

}  // namespace tso::rules
