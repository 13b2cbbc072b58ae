// The row body of tf_sparse_optim/optimizers/_rules/yogi.py.
#pragma once

#include "custom_ops/optimizers/row.h"

namespace tso::rules {

template <bool kTanh>
struct Yogi {
  TSO_PARAMETERS(alpha, beta1, beta2, epsilon, l1, l2);

  template <class T>
  static void Apply(const Row<T>& row, const Parameters& p) {
    const T alpha = p.alpha, rest_1 = 1 - p.beta1, rest_2 = 1 - p.beta2, epsilon = p.epsilon;
    const T l1 = p.l1, l2 = p.l2;
    row.template Each<2>([=](T& w, T g, T& v, T& m) {
      const T square = g * g;
      const T direction = kTanh ? std::tanh(10 * (square - v)) : T(square > v) - T(square < v);
      v += rest_2 * direction * square;
      m += (g - m) * rest_1;
      const T rate = alpha / (std::sqrt(v) + epsilon);
      w = Shrunk(w - rate * m, rate * l1, rate * l2);
    });
  }
};

}  // namespace tso::rules
